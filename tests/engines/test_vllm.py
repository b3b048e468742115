"""What only real vLLM can show."""

import json
import subprocess
from pathlib import Path

import pytest

from hack import lab
from tests.engines.subject import PROMPT, Subject
from tests.job.test_refusals import RECORDED
from tests.models import greedy_tokens, save_llama, version_of
from weightsync import podhttp
from weightsync.engines.vllm import Vllm
from weightsync.errors import SyncError

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("on_cpu")]


def generate(url):
    return Subject("vllm", url).generate()


def pushing(url, *others):
    return Subject("vllm", url).pushing(*others)


def test_one_group_spans_servers_of_different_sizes(vllm, vllm_tp2, models):
    with pushing(vllm_tp2, vllm) as push:
        for name in "ab":
            push.update(version_of(models / name))
            assert generate(vllm) == generate(vllm_tp2) == greedy_tokens(models / name, PROMPT, 12)


def test_the_recorded_description_is_still_what_vllm_says(vllm_tp2):
    trees = lab.ask(vllm_tp2, "/collective_rpc", {"method": "get_model_inspection"})["results"]
    assert {"checksums": [*Vllm(vllm_tp2).checksums(30)], "trees": trees} == RECORDED


@pytest.mark.extended
def test_qwen2_on_two_ranks_is_updated_until_an_error_puts_them_out_of_step(start_vllm, tmp_path):
    """Qwen2 adds biases to split, and here a key head for each rank and tied embeddings."""
    settings = {"family": "qwen2", "num_key_value_heads": 2, "tie_word_embeddings": True}
    boot, newer = (save_llama(tmp_path / f"v{seed}", seed, **settings) for seed in range(2))
    with start_vllm(boot, *lab.WEIGHT_TRANSFER, "--tensor-parallel-size=2") as url:
        with pushing(url) as push:
            assert push.update(version_of(newer)).outcomes[url].evidence == "Checksummed"
        assert generate(url) == greedy_tokens(newer, PROMPT, 12)
        Subject("vllm", url).cut_short(boot)
        for _ in range(3):
            with pushing(url) as push, pytest.raises(SyncError, match="must be restarted"):
                push.update(version_of(newer))
        assert Vllm(url).pulse().paused


@pytest.mark.extended
def test_every_rank_of_two_data_parallel_replicas_is_updated(start_vllm, models):
    flags, one_node = (
        (*lab.WEIGHT_TRANSFER, "--data-parallel-size=2"),
        {"VLLM_CPU_SIM_MULTI_NUMA": "0"},
    )
    with start_vllm(models / "boot", *flags, **one_node) as url:
        Subject("vllm_tp2", url).load(models / "a")
        request = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
        for rank in "01":
            reply = lab.ask(url, "/v1/completions", request, headers={"X-data-parallel-rank": rank})
            assert reply["choices"][0]["token_ids"] == greedy_tokens(models / "a", PROMPT, 12)


@pytest.mark.parametrize("level", [1, 2])
def test_a_sleeping_engine_is_left_alone_until_it_is_woken(vllm, models, level):
    engine = Subject("vllm", vllm)
    with engine.pushing() as push:
        push.update(version_of(models / "a"))
        assert podhttp.call("POST", f"{vllm}/sleep?level={level}", 60).status == 200
        try:
            outcome = push.update(version_of(models / "b")).outcomes[vllm]
            assert engine.driver.pulse().sleep_level == level
        finally:
            assert podhttp.call("POST", f"{vllm}/wake_up", 60).status == 200
        assert (outcome.result, outcome.problem.reason) == ("Untouched", "EngineAsleep")
        assert push.update(version_of(models / "b")).outcomes[vllm].result == "Updated"
    engine.assert_serves(models / "b")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("flags", "dev_mode", "message"),
    [((), "1", "--weight-transfer-config"), (lab.WEIGHT_TRANSFER, "0", "VLLM_SERVER_DEV_MODE=1")],
)
def test_a_missing_flag_is_named_and_the_server_goes_on(
    start_vllm, models, flags, dev_mode, message
):
    with start_vllm(models / "boot", *flags, VLLM_SERVER_DEV_MODE=dev_mode) as url:
        with pytest.raises(SyncError, match=message):
            pushing(url)
        assert generate(url) == greedy_tokens(models / "boot", PROMPT, 12)


@pytest.mark.parametrize(("origin", "name"), [("from-wheel", "a"), ("from-git", "b")])
def test_an_installed_package_pushes(vllm, models, tmp_path, origin, name):
    command = [
        lab.RUNTIME / origin / "bin/weightsync",
        "push",
        models / name,
        vllm,
        "--engine=vllm",
    ]
    assert "Checksummed" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert generate(vllm) == greedy_tokens(models / name, PROMPT, 12)


@pytest.mark.parametrize(("release", "packing"), [("vllm-older", "unpadded"), ("vllm", "aligned")])
def test_each_layout_is_what_that_releases_own_code_unpacks(release, packing):
    source = next(
        (lab.RUNTIME / release).glob("**/vllm/distributed/weight_transfer/packed_tensor.py")
    )
    script = Path(__file__).with_name("unpack_with_vllm.py")
    command = [lab.RUNTIME / "vllm/bin/python", script, source, packing, lab.REPO / "src"]
    assert json.loads(subprocess.check_output(command).splitlines()[-1]) == {"equal": 200}
