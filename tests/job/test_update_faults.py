"""Updates of test doubles that fail in every way that an engine, a sender or a file can."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.models import altered, copied, holds, save_llama, version_of
from weightsync.engines.base import HALF_LOADED
from weightsync.errors import SyncError
from weightsync.torchjobs import headroom
from weightsync.torchjobs.push import Push

pytestmark = pytest.mark.slow


@pytest.fixture
def group():
    def form(*engines, timeout=30, bucket_bytes=20_000):
        push = Push([engine.url for engine in engines], "vllm", bucket_bytes, timeout)
        return stack.enter_context(contextlib.closing(push))

    with contextlib.ExitStack() as stack:
        yield form


def results(report):
    return [outcome.result for outcome in report.outcomes.values()]


def sender_of(push):
    return push._groups[0].sender._process


def test_one_warm_group_updates_three_engines_with_one_request_each(group, start_double, models):
    engines = [start_double() for _ in range(3)]
    push = group(*engines)
    for name in "aba":
        report = push.update(version_of(models / name))
        assert [outcome.evidence for outcome in report.outcomes.values()] == ["Checksummed"] * 3
        assert all(holds(engine, models / name) and not engine.paused for engine in engines)
    assert engines[0].calls.count("init_weight_transfer_engine") == 1
    assert engines[0].calls.count("update_weights") == 3
    steps = [
        "pause",
        "update_weights",
        "finish_weight_update",
        "weight_checker",
        "reset_prefix_cache",
        "resume",
    ]
    assert [call for call in engines[0].calls if call in steps][-6:] == steps


@pytest.mark.parametrize("releases", [["0.34.0"], ["0.34.0", "0.35.0"], ["0.99.0"]])
def test_other_releases_get_a_layout_that_they_read(group, start_double, models, releases):
    engines = [start_double(release=release) for release in releases]
    group(*engines).update(version_of(models / "a"))
    assert all(holds(engine, models / "a") for engine in engines)


def test_ipv6(group, start_double, models):
    engine = start_double(host="::1")
    group(engine).update(version_of(models / "a"))
    assert holds(engine, models / "a")


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        ({"update_weights": "ignore"}, "ChecksumMismatch"),
        ({"update_weights": "corrupt"}, "ChecksumMismatch"),
        ({"finish_weight_update": "error"}, "EngineError"),
        ({"reset_prefix_cache": "decline"}, "EngineError"),
    ],
)
def test_an_engine_that_fails_alone_stays_paused_until_loaded_whole(
    group, start_double, models, faults, reason
):
    healthy, faulty = start_double(), start_double()
    push, faulty.faults = group(healthy, faulty), faults
    report = push.update(version_of(models / "a"))
    assert results(report) == ["Updated", "Failed"]
    assert report.outcomes[faulty.url].problem.reason == reason
    assert (faulty.paused, faulty.label, healthy.paused) == (True, HALF_LOADED, False)
    faulty.faults = {}
    assert results(push.update(version_of(models / "b"))) == ["Updated"] * 2
    assert holds(faulty, models / "b")
    assert not faulty.paused


@pytest.mark.parametrize("fault", ["break", "freeze"])
def test_a_transfer_that_stops_at_the_third_bucket_resumes_nobody(
    group, start_double, models, fault
):
    first, second = start_double(), start_double()
    push, first.faults = group(first, second, timeout=8), {"update_weights": fault}
    report = push.update(version_of(models / "a"))
    assert results(report) == ["Failed"] * 2
    assert "resume" not in first.calls + second.calls
    assert sender_of(push).poll() is not None
    first.faults = {}
    first.thaw.set()
    assert results(push.update(version_of(models / "a"))) == ["Updated"] * 2
    assert holds(first, models / "a")
    assert holds(second, models / "a")


def test_a_pause_that_fails_leaves_the_whole_group_serving(group, start_double, models):
    healthy, faulty = start_double(), start_double()
    faulty.faults = {"pause": "error"}
    assert results(group(healthy, faulty).update(version_of(models / "a"))) == ["Untouched"] * 2
    assert all(holds(engine, models / "boot") and not engine.paused for engine in (healthy, faulty))


def test_backing_out_does_not_resume_an_engine_that_was_half_loaded(group, start_double, models):
    torn, faulty = start_double(), start_double()
    torn.paused, torn.label, faulty.faults = True, HALF_LOADED, {"pause": "error"}
    group(torn, faulty).update(version_of(models / "a"))
    assert torn.paused


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Too big for socket buffers, so that a test can act while it is in flight."""
    root = tmp_path_factory.mktemp("large")
    return [save_llama(root / f"v{seed}", seed, vocab_size=200_000) for seed in range(3)]


def once(action):
    pending = [action]
    return lambda *_: pending and pending.pop()()


def test_a_sender_killed_halfway_is_followed_by_a_whole_version(group, start_double, large):
    engine = start_double(large[0])
    push = group(engine)
    kill = once(lambda: os.kill(sender_of(push).pid, signal.SIGKILL))
    assert results(push.update(version_of(large[1]), progress=kill)) == ["Failed"]
    assert (engine.paused, engine.label) == (True, HALF_LOADED)
    assert results(group(engine).update(version_of(large[2]))) == ["Updated"]
    assert holds(engine, large[2])


def test_a_checkpoint_deleted_in_flight_still_arrives_whole(group, start_double, large, tmp_path):
    engine, folder = start_double(large[0]), copied(large[1], tmp_path / "step-1")
    version = version_of(folder)
    shutil.rmtree(folder)
    assert results(group(engine).update(version)) == ["Updated"]
    assert holds(engine, large[1])


def test_a_checkpoint_overwritten_in_flight_is_never_served(group, start_double, large, tmp_path):
    engine, folder = start_double(large[0]), copied(large[1], tmp_path / "step-1")

    def overwrite():
        with (folder / "model.safetensors").open("r+b") as file:
            file.write((large[2] / "model.safetensors").read_bytes())

    push = group(engine)
    assert results(push.update(version_of(folder), progress=once(overwrite))) == ["Failed"]
    assert engine.paused


def test_the_senders_memory_follows_the_bucket_and_not_the_model(
    group, start_double, large, models
):
    def peak_bytes(boot, folder):
        push = group(start_double(boot), bucket_bytes=1 << 20)
        assert results(push.update(version_of(folder))) == ["Updated"]
        status = Path(f"/proc/{sender_of(push).pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    growth = peak_bytes(large[0], large[1]) - peak_bytes(models / "boot", models / "a")
    assert growth < version_of(large[1]).manifest.nbytes / 8


def test_a_float32_buffer_in_a_bfloat16_model_arrives_bit_for_bit(
    group, start_double, models, tmp_path
):
    def with_bias(seed):
        bias = torch.randn(3, generator=torch.Generator().manual_seed(seed))
        return altered(
            models / "a", tmp_path / f"v{seed}", lambda t: t.update({"router.bias": bias})
        )

    engine, newer = start_double(with_bias(0)), with_bias(1)
    assert results(group(engine).update(version_of(newer))) == ["Updated"]
    assert holds(engine, newer)


def test_fp8_is_finalised_once_for_each_version_and_plain_weights_are_refused(
    group, start_double, models, tmp_path
):
    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("down_proj.weight")]:
            tensors[f"{name}_scale"] = scale = tensors[name].float().abs().max().view(1) / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)

    boot, a, b = (altered(models / name, tmp_path / name, quantise) for name in ("boot", "a", "b"))
    push = group(engine := start_double(boot))
    for count, folder in enumerate((a, b, a), 1):
        assert results(push.update(version_of(folder))) == ["Updated"]
        assert holds(engine, folder)
        assert engine.calls.count("finish_weight_update") == count
    assert results(push.update(version_of(models / "b"))) == ["Refused"]
    assert engine.calls.count("pause") == 3


def test_an_engine_that_never_joins_is_named_and_nobody_is_paused(group, start_double, models):
    healthy, silent = start_double(), start_double()
    silent.faults = {"init_weight_transfer_engine": "hang"}
    with pytest.raises(SyncError, match="did not join the group at 127.0.0.1 port"):
        group(healthy, silent, timeout=5).update(version_of(models / "a"))
    assert results(group(healthy).update(version_of(models / "a"))) == ["Updated"]
    assert "pause" not in silent.calls


@pytest.mark.parametrize(
    ("options", "faults", "message"),
    [
        ({}, {"get_world_size": "absent"}, "VLLM_SERVER_DEV_MODE=1"),
        ({"backend": None}, {}, "--weight-transfer-config"),
        ({"backend": "ipc"}, {}, "backend is 'ipc'"),
        ({"backend": None}, {"server_info": "error"}, "--weight-transfer-config"),
    ],
)
def test_a_missing_flag_is_named(group, start_double, models, options, faults, message):
    engine = start_double(**options)
    engine.faults = faults
    with pytest.raises(SyncError, match=message):
        group(engine).update(version_of(models / "a"))
    assert "pause" not in engine.calls


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("WEIGHTSYNC_DEVICE", "cuda:0", "needs a GPU"),
        ("WEIGHTSYNC_NCCL_LIBRARY", "/no/such.so", "cannot load NCCL"),
    ],
)
def test_a_sender_that_cannot_start_asks_no_engine_to_join(
    group, start_double, models, monkeypatch, variable, value, message
):
    engine = start_double()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv(variable, value)
    with pytest.raises(SyncError, match=message):
        group(engine).update(version_of(models / "a"))
    assert "init_weight_transfer_engine" not in engine.calls


def test_one_server_under_two_names_is_refused(start_double):
    url = start_double().url
    with pytest.raises(SyncError, match="the same server"):
        Push([url, url.replace("127.0.0.1", "localhost")], "vllm", 4096, 30)


def test_no_sender_starts_without_the_memory_for_it(group, start_double, models, monkeypatch):
    monkeypatch.setattr(headroom, "headroom", lambda: 100 << 20)
    with pytest.raises(SyncError, match="memory limit leaves 100 MiB"):
        group(start_double()).update(version_of(models / "a"))
