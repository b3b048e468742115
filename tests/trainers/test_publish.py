"""publish() in this process, with real jobs."""

import contextlib
import os
import subprocess
import sys
import time

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import weightsync
from hack import lab
from tests.engines.subject import Subject
from tests.models import K_PROJ, holds, same_bytes, tensors_in, version_of
from tests.trainers.desk import CONTAINER_VARIABLE, Pod
from weightsync import SyncError
from weightsync.torchjobs import assembly
from weightsync.torchjobs.tensors import to_torch
from weightsync.trainer import buffers, places

ONE = {"w": torch.ones(3)}


def held(desk):
    return {name: to_torch(each) for name, each in desk.version().checkpoint.tensors.items()}


def published(desk, model, **options):
    weightsync.publish(model, **options).wait(30)
    return held(desk)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def buffers_in_use():
    links = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(path := f"/proc/self/fd/{name}").startswith("/memfd:weightsync "):
                links.add(os.stat(path).st_ino)
    return links


@pytest.mark.parametrize("family", ["llama", "qwen2", "moe"])
@pytest.mark.parametrize(
    "form",
    [
        lambda model: model,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: model.state_dict(),
        lambda model: model.named_parameters(),
        lambda model: [(name, each.clone()) for name, each in model.state_dict().items()],
    ],
    ids=["module", "compiled", "state-dict", "parameters", "copies"],
)
def test_every_form_of_a_model_has_its_checkpoints_digest(desk, families, family, form):
    given = form(model := load(families / family))
    needs_config = family == "moe" and not isinstance(given, torch.nn.Module)
    weightsync.publish(given, config=model.config if needs_config else None).wait(30)
    assert desk.version().digest == version_of(families / family).digest


def test_logical_values_arrive_and_are_those_at_the_call(desk):
    base = torch.arange(24.0).view(4, 6)
    given = {
        "every-other": torch.arange(4)[::2],
        "transposed": base.T,
        "offset": base[1:, 2:5],
        "plain": base,
        "expanded": torch.tensor([1.5]).expand(3, 2),
        "scalar": torch.tensor(7, dtype=torch.int8),
        "empty": torch.zeros(0, 5),
        "flags": torch.tensor([True, False]),
        "fp8": torch.tensor([1.0, -2.0]).to(torch.float8_e4m3fn),
        "large": torch.arange(5_000_000.0).view(-1, 1000).T,
    }
    truth = {name: each.clone() for name, each in given.items()}
    update = weightsync.publish(given)
    for each in (base, given["large"], given["every-other"]):
        each.zero_()
    update.wait(30)
    assert same_bytes(held(desk), truth)
    assert held(desk)["every-other"].tolist() == [0, 2]


def test_a_stream_may_reuse_one_tensor_and_have_ten_thousand(desk):
    scratch = torch.zeros(2)
    tensors = published(desk, ((f"t{n}", scratch.fill_(n)) for n in range(10_000)))
    assert [tensors[f"t{n}"][0] for n in range(10_000)] == [*range(10_000)]


@pytest.mark.parametrize("bulk", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("as_module", [True, False])
def test_dtype_casts_the_bulk_and_keeps_what_is_wider_on_purpose(desk, bulk, as_module):
    model = torch.nn.Module()
    model.norm = torch.nn.Parameter(torch.randn(4, dtype=bulk))
    model.e_score_correction_bias = torch.nn.Parameter(torch.randn(4))
    model.weight = torch.nn.Parameter(torch.randn(4, 4, dtype=bulk))
    model.register_buffer("table", torch.randn(4))
    model.register_buffer("scratch", torch.randn(4), persistent=False)
    truth = model.state_dict()
    # In a float32 state dict, nothing tells a buffer from a weight.
    cast = ["norm", "weight", *(["table"] if bulk == torch.float32 and not as_module else [])]
    tensors = published(desk, model if as_module else truth, dtype=torch.bfloat16)
    assert same_bytes(tensors, truth | {name: truth[name].bfloat16() for name in cast})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e5m2])
@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_nan_and_inf_are_refused_unless_allowed(desk, dtype, value):
    weightsync.publish(ONE, "good").wait(30)
    values = torch.ones(5_000_000)
    values[-1] = float(value)
    bad = {"fine": torch.ones(2), "broken": values.to(dtype)}
    with pytest.raises(SyncError, match="NaN or Inf in broken, so nothing"):
        weightsync.publish(bad, "bad")
    problem = lab.wait_until(lambda: desk.gathering.problem, "the operator to hear of it", 30)
    assert (problem.reason, desk.version().name) == ("PublishInvalid", "good")
    assert same_bytes(published(desk, bad, allow_non_finite=True), bad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_exactly_the_finite_bit_patterns_pass(desk, dtype):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    finite = {"w": patterns[patterns.isfinite()]}
    assert same_bytes(published(desk, finite), finite)
    others = patterns[~patterns.isfinite()]
    with pytest.raises(SyncError, match=f"and {len(others) - 3} more"):
        weightsync.publish({f"w{n}": each for n, each in enumerate(others)})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_an_inf_is_found_wherever_it_lies(desk, dtype):
    tensors = {f"w{at}": torch.ones(37, dtype=dtype) for at in range(37)}
    for at, tensor in enumerate(tensors.values()):
        tensor[at] = -torch.inf
    with pytest.raises(SyncError, match="and 34 more"):
        weightsync.publish(tensors)


def test_large_values_are_finite_unless_the_cast_overflows(desk):
    large = {"w": torch.full((4, 4), 60000.0)}
    assert published(desk, large, dtype=torch.float16)["w"].eq(60000).all()
    with pytest.raises(SyncError, match="NaN or Inf"):
        weightsync.publish({"w": large["w"] * 2}, dtype=torch.float16)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (ONE, {"version": "step 1"}, "cannot name a version"),
        (ONE, {"version": "latest"}, "cannot name a version"),
        (ONE, {"version": "x" * 64}, "cannot name a version"),
        (ONE, {"dtype": "bfloat16"}, "dtype must be"),
        (ONE, {"adapter": "a b"}, "cannot name an adapter"),
        (ONE, {"adapter": "policy"}, "needs a PEFT model"),
        (ONE, {"part": (2, 2)}, "0 <= rank < size"),
        (ONE, {"part": 1}, r"part is \(rank, size\)"),
        (ONE, {"ranks": {"tp": (0, 2)}}, "'tp' is not one of tensor"),
        (ONE, {"ranks": {"data": (0, 10**9)}}, "over 16384 ranks"),
        (ONE, {"config": "/no/such/file"}, "cannot read /no/such/file"),
        ("/checkpoints", {}, "not a str"),
        ([torch.ones(2)], {}, r"needs \(name, tensor\) pairs"),
        ({"model": ONE}, {}, "model is a dict"),
        ([*ONE.items()] * 2, {}, "w comes twice"),
        (iter(()), {}, "no tensors"),
        ({"w": torch.ones(2, device="meta")}, {}, "meta device"),
        ({"decoder.final_layernorm.weight": torch.ones(2)}, {}, "need the model's Hugging Face"),
    ],
)
def test_bad_arguments_are_named_and_the_next_call_works(desk, model, options, message):
    with pytest.raises(SyncError, match=message):
        weightsync.publish(model, **options)
    assert same_bytes(published(desk, ONE), ONE)


def test_memory_is_used_again_but_never_while_a_version_is_read(desk):
    before = buffers_in_use()
    weightsync.publish({"w": torch.zeros(1000)}).wait(30)
    first = desk.version()
    for step in range(1, 30):
        assert published(desk, {"w": torch.full((1000,), step)})["w"].eq(step).all()
        time.sleep(0.03)
    assert to_torch(first.checkpoint.tensors["w"]).eq(0).all()
    assert len(buffers_in_use() - before) <= 5


def test_too_little_memory_is_an_error_and_not_a_kill(desk, monkeypatch):
    monkeypatch.setattr(buffers, "free_memory", lambda: 20 << 20)
    with pytest.raises(SyncError, match="needs 54 MiB more, but 20 MiB are free"):
        weightsync.publish({"w": torch.zeros(10_000_000)})
    assert same_bytes(published(desk, ONE), ONE)


def test_the_newest_wins_and_an_older_wait_returns(desk):
    updates = [
        weightsync.publish({"w": torch.tensor(n)}, name) for n, name in enumerate("abca" * 10)
    ]
    for update in reversed(updates):
        update.wait(30)
    assert (desk.version().name, held(desk)["w"]) == ("a", 39)


def test_a_new_job_is_given_the_last_version(desk):
    for step in range(3):
        weightsync.publish({"w": torch.tensor(step)}, step).wait(30)
    desk.pods[0].close()
    desk.pods[0] = Pod(desk.pods[0].container)
    lab.wait_until(lambda: (s := desk.pods[0].job.state().source) and s.chosen, "the version", 30)
    assert (desk.version().name, held(desk)["w"]) == ("2", 2)


def test_wait_never_hangs(desk):
    desk.fleet = {"served": None, "summary": "no pods match"}
    with pytest.raises(TimeoutError, match="do not serve one after 0.5 s: no pods match"):
        weightsync.publish(ONE, "one").wait(0.5)
    desk.fleet = {"served": None, "target": None, "held": "pinned to two", "pinned": "two"}
    with pytest.raises(SyncError, match="three is not being served: pinned to two"):
        weightsync.publish(ONE, "three").wait(30)
    with pytest.raises(TimeoutError):
        weightsync.publish(ONE, "two").wait(0.1)
    with pytest.raises(SyncError, match="timeout must be"):
        weightsync.publish(ONE).wait(None)


def test_a_version_exists_only_once_all_its_parts_do(desk):
    first = weightsync.publish({"a": torch.ones(1)}, "v", part=(0, 3))
    weightsync.publish({"c": torch.ones(3)}, "v", part=(2, 3))
    with pytest.raises(TimeoutError):
        first.wait(0.3)
    assert desk.gathering.problem.message == "v has no part from pipeline rank 1 of 3"
    weightsync.publish({}, "v", part=(1, 3))
    first.wait(30)
    assert held(desk).keys() == {"a", "c"}


def test_one_ranks_failure_or_other_values_end_every_ranks_wait(desk):
    first = weightsync.publish(ONE, "v1", ranks={"data": (0, 2)})
    weightsync.publish({"w": torch.zeros(3)}, "v1", ranks={"data": (1, 2)})
    with pytest.raises(SyncError, match="data rank . of 2 .* and data rank . .* disagree about w"):
        first.wait(30)
    first = weightsync.publish(ONE, "v2", ranks={"data": (0, 2)})
    with pytest.raises(SyncError, match="NaN"):
        weightsync.publish({"w": torch.ones(3) / 0}, "v2", ranks={"data": (1, 2)})
    with pytest.raises(SyncError, match="data rank 1 of 2 .* failed: there is NaN"):
        first.wait(30)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "rank_pattern": {"layers.1.self_attn.q_proj": 4}},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]},
    ],
)
def test_a_peft_model_is_merged_as_peft_merges_it_and_left_unchanged(desk, families, settings):
    model = get_peft_model(load(families / "llama"), LoraConfig(**settings))
    for parameter in (each for each in model.parameters() if each.requires_grad):
        torch.nn.init.normal_(parameter, std=0.2)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    tensors = published(desk, model)
    assert same_bytes(model.state_dict(), before)
    assert same_bytes(tensors, model.merge_and_unload().state_dict())


def assert_answers_alike(model, tensors):
    plain = AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
    plain.load_state_dict(tensors)
    tokens = torch.arange(20)[None]
    logits = (each(tokens, use_cache=False).logits for each in (plain, model))
    torch.testing.assert_close(*logits, atol=2e-3, rtol=0)


def adapted(families, **settings):
    config = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, **settings)
    return get_peft_model(load(families / "llama", dtype=torch.float32), config)


def test_layers_that_share_a_weight_each_get_their_own_update(desk, families):
    model = adapted(families, layer_replication=[(0, 2), (1, 3)])
    assert_answers_alike(model, published(desk, model))


def test_a_compiled_peft_model(desk, families):
    model = adapted(families)
    assert_answers_alike(model, published(desk, torch.compile(model)))


def test_what_is_merged_already_counts_as_it_does_for_peft(desk, families):
    model = adapted(families)
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])
    model.merge_adapter(["default"])
    assert_answers_alike(model, published(desk, model))
    with model.disable_adapter(), pytest.raises(SyncError, match="unmerge_adapter"):
        weightsync.publish(model)


def test_a_rank_with_an_empty_state_dict_spoils_nothing(desk, monkeypatch):
    monkeypatch.setattr(places, "in_world", lambda: (1, 1))
    assert weightsync.publish({}, "named").version == "named"
    monkeypatch.setattr(places, "in_world", lambda: (0, 1))
    assert same_bytes(published(desk, ONE), ONE)
    assert desk.version().name == "publish-1"


def test_dora_is_refused_until_peft_has_merged_it(desk, families):
    settings = LoraConfig(target_modules=["q_proj"], use_dora=True, init_lora_weights=False)
    model = get_peft_model(load(families / "llama"), settings)
    with pytest.raises(SyncError, match="merge_adapter"):
        weightsync.publish(model)
    with pytest.raises(SyncError, match="use_dora"):
        weightsync.publish(model, adapter="policy").wait(30)
    model.merge_adapter()
    assert same_bytes(published(desk, model), model.unload().state_dict())


def test_an_adapter_lies_on_the_base_that_was_published_just_before(desk, families):
    weightsync.publish(base := load(families / "llama"), "base")
    model = PeftModel.from_pretrained(base, families / "adapter")
    for step in range(5):
        update = weightsync.publish(model, f"step-{step}", adapter="policy")
    update.wait(30)
    source = desk.pods[0].job.state().source
    assert (source.chosen.digest, source.chosen.adapter_name) == (
        version_of(families / "adapter").digest,
        "policy",
    )
    assert source.bases[source.chosen.stamp].digest == version_of(families / "llama").digest
    assert source.bases[source.chosen.stamp] in source.held


@contextlib.contextmanager
def trainer_in(pod, program):
    """It has neither Kubernetes nor the libraries that `pip install --no-deps` leaves out."""
    absent = "'kopf kubernetes dacite pydantic rich typer prometheus_client safetensors'.split()"
    start = f"import sys; sys.modules.update(dict.fromkeys({absent})); import torch, weightsync\n"
    environment = {CONTAINER_VARIABLE: pod.container, "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    command = [sys.executable, "-c", start + program]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


@pytest.mark.slow
def test_a_process_does_not_end_before_its_last_version_is_served(desk):
    desk.fleet = {"settled": None}
    program = "weightsync.rollouts(); weightsync.publish({'w': torch.ones(3)}, 'last')"
    with trainer_in(desk.pods[1], program) as process:
        lab.wait_until(lambda: desk.served, "the version", 60)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2)
        desk.fleet = {}
        assert process.wait(30) == 0
    assert same_bytes(held(desk), ONE)


@pytest.mark.slow
def test_what_a_killed_rank_left_is_never_joined_with_a_later_runs_part(desk):
    program = "weightsync.publish({'a': torch.zeros(1)}, 'v', part=(0, 2)); input()"
    with trainer_in(desk.pods[1], program):
        lab.wait_until(lambda: desk.gathering.incomplete, "its part", 60)
    lab.wait_until(lambda: not desk.gathering.incomplete, "its part to go", 30)
    update = weightsync.publish({"b": torch.ones(1)}, "v", part=(1, 2))
    with pytest.raises(TimeoutError):
        update.wait(0.5)
    weightsync.publish({"a": torch.ones(1)}, "v", part=(0, 2)).wait(30)
    assert held(desk)["a"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("room", [True, False], ids=["mirrored", "streamed"])
def test_parts_in_another_pod_reach_an_engine(
    desk, models, start_double, monkeypatch, tmp_path, room
):
    monkeypatch.setattr(assembly, "free_memory", lambda: room << 40)
    state, half = tensors_in(models / "a"), tmp_path / "half.pt"
    torch.save({K_PROJ: state.pop(K_PROJ)}, half)
    program = f"weightsync.publish(torch.load({str(half)!r}), 'a', part=(1, 2)); input()"
    engine = start_double()
    with trainer_in(desk.pods[1], program), Subject("double", engine.url).pushing() as push:
        weightsync.publish(state, "a", part=(0, 2)).wait(60)
        version = desk.version()
        assert push.update(version).outcomes[engine.url].evidence == "Checksummed"
        assert holds(engine, models / "a")
        desk.pods.pop().close()
        outcome = push.update(version).outcomes[engine.url]
        assert outcome.result == ("Updated" if room else "Untouched")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_tensors_are_copied_after_other_streams_into_pinned_memory(desk):
    given, side = {"w": torch.zeros(4096, 4096, device="cuda")}, torch.cuda.Stream()
    for step in range(1, 6):
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            given["w"].fill_(step)
        given[f"more{step}"] = torch.full((1000,), 2.0, device="cuda")
        assert published(desk, given, dtype=torch.bfloat16)["w"].eq(step).all()
    given["w"][-1, -1] = torch.nan
    with pytest.raises(SyncError, match="NaN or Inf in w"):
        weightsync.publish(given)
