"""LoRA adapters on each real engine, judged by what PEFT makes of them."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hack import lab
from tests.engines.subject import PROMPT, Subject
from tests.models import greedy_tokens, save_adapter, save_llama, version_of
from weightsync.errors import SyncError

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("on_cpu")]
NAME = "policy"


@pytest.fixture(params=["vllm_lora", "sglang_lora", "swift"])
def engine(request):
    return Subject(request.param, request.getfixturevalue(request.param))


def send(engine, push, folder, in_flight=None):
    return push.update(version_of(folder), in_flight, adapter_name=NAME).outcomes[engine.url]


def test_each_adapter_replaces_the_last_and_a_whole_version_removes_it(engine, models, adapters):
    with engine.pushing() as push:  # on ms-swift, y fits one bucket and x does not
        send(engine, push, models / "a")
        for name in "xyx":
            report = push.update(version := version_of(adapters / name), adapter_name=NAME)
            assert report.outcomes[engine.url].result == "Updated"
            assert report.bytes <= 2 * version.manifest.nbytes
            truth = greedy_tokens(models / "a", PROMPT, 12, adapters / name)
            assert engine.generate(adapter=NAME) == truth != greedy_tokens(models / "a", PROMPT, 12)
        assert send(engine, push, models / "b").result == "Updated"
    engine.assert_serves(models / "b")
    assert NAME not in engine.driver.adapter_support().loaded


def test_an_adapter_on_some_parts_of_a_fused_layer(engine, models, tmp_path):
    uneven = r".*(0.self_attn.[qv]|1.self_attn.k|1.mlp.gate)_proj"
    with engine.pushing() as push:
        send(engine, push, models / "a")
        for seed, modules in enumerate((["q_proj"], ["k_proj"], ["v_proj", "up_proj"], uneven)):
            folder = save_adapter(tmp_path / str(seed), models / "a", seed, target_modules=modules)
            assert send(engine, push, folder).result == "Updated"
            truth = greedy_tokens(models / "a", PROMPT, 12, folder)
            assert engine.generate(adapter=NAME) == truth != greedy_tokens(models / "a", PROMPT, 12)


def test_with_no_base_sglang_is_filled_in_from_the_adapter_or_refuses(
    sglang_lora, models, tmp_path
):
    engine = Subject("sglang", sglang_lora)
    engine.load(models / "a")
    with engine.pushing() as push:
        alone = save_adapter(tmp_path / "q", models / "a", 1, target_modules=["q_proj"])
        with pytest.raises(SyncError, match="add k_proj to target_modules"):
            send(engine, push, alone)
        some = save_adapter(
            tmp_path / "v", models / "a", 1, target_modules=["v_proj", "o_proj", "up_proj"]
        )
        assert send(engine, push, some).result == "Updated"
    assert engine.generate(adapter=NAME) == greedy_tokens(models / "a", PROMPT, 12, some)


@pytest.mark.extended
def test_an_adapter_that_kills_sglang_is_not_reported_as_served(start_sglang, models, tmp_path):
    wider = save_adapter(tmp_path / "lora", save_llama(tmp_path / "wider", 0, hidden_size=256), 1)
    starting = start_sglang("sglang/1.0.1", models / "boot", *lab.SGLANG_LORA)
    with starting as url, (engine := Subject("sglang", url)).pushing() as push:
        outcome = send(engine, push, wider)
    assert (outcome.result, "is it this model's?" in outcome.problem.message) == ("Failed", True)


def test_an_adapter_before_its_first_step_is_the_base_model(engine, models, adapters, tmp_path):
    with engine.pushing() as push:
        for folder in (models / "a", adapters / "x", save_adapter(tmp_path, models / "a", None)):
            assert send(engine, push, folder).result == "Updated"
    assert engine.generate(adapter=NAME) == greedy_tokens(models / "a", PROMPT, 12)


def test_an_adapter_that_cannot_load_is_never_reported_as_served(
    engine, models, adapters, tmp_path
):
    too_high = save_adapter(tmp_path / "high", models / "a", 3, r=32)
    deeper = save_llama(tmp_path / "deeper", 0, num_hidden_layers=3)
    wider = save_llama(tmp_path / "wider", 0, intermediate_size=192)
    with engine.pushing() as push:
        send(engine, push, models / "a")
        send(engine, push, adapters / "x")
        for model, message in ((deeper, "no model.layers.2."), (wider, "[192, 128]")):
            try:
                problem = send(engine, push, save_adapter(model / "lora", model, 4)).problem
            except SyncError as error:
                problem = error.problem
            assert problem.reason == "VersionRefused"
            assert message in problem.message or "[128, 192]" in problem.message
        outcome = send(engine, push, too_high)
        assert outcome.result == ("Failed" if engine.engine == "swift" else "Refused")
        assert "rank" in outcome.problem.message
        assert engine.generate(adapter=NAME) == greedy_tokens(
            models / "a", PROMPT, 12, adapters / "x"
        )
        assert send(engine, push, adapters / "y").result == "Updated"
    assert engine.generate(adapter=NAME) == greedy_tokens(models / "a", PROMPT, 12, adapters / "y")


@pytest.mark.parametrize("in_flight", ["Keep", "Abort"])
@pytest.mark.parametrize("engine", ["vllm_lora", "sglang_lora"], indirect=True)
def test_an_adapter_is_replaced_under_a_running_request(engine, models, adapters, in_flight):
    length = 400
    with engine.pushing() as push, ThreadPoolExecutor() as pool:
        send(engine, push, models / "a")
        send(engine, push, adapters / "x")
        started = time.monotonic()
        old = engine.generate(length, NAME)
        head_start = (time.monotonic() - started) / 8
        request = pool.submit(engine.generate, length, NAME)
        time.sleep(head_start)
        assert send(engine, push, adapters / "y", in_flight).result == "Updated"
        tokens = request.result()
    assert (len(tokens) == length) == (in_flight == "Keep")
    if (engine.engine, in_flight) == ("vllm", "Keep"):
        assert tokens[-5:] == greedy_tokens(models / "a", PROMPT + tokens[:-5], 5, adapters / "y")
    else:
        assert tokens == old[: len(tokens)]
    assert engine.generate(adapter=NAME) == greedy_tokens(models / "a", PROMPT, 12, adapters / "y")


@pytest.mark.parametrize("engine", ["vllm", "sglang"], indirect=True)
def test_an_engine_without_lora_names_the_flag(engine, adapters):
    with engine.pushing() as push, pytest.raises(SyncError, match="with --enable-lora"):
        send(engine, push, adapters / "x")
