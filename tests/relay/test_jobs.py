"""Real jobs relaying to each other, with and without faults."""

import dataclasses
import io
import os

import numpy as np
import pytest
import torch

from tests.models import altered, holds, version_of
from tests.relay.crew import order, problem_of, relay
from tests.relay.weights import assorted, has_staged, steps_from
from weightsync import podhttp
from weightsync.engines.base import HALF_LOADED
from weightsync.errors import SyncError
from weightsync.torchjobs import headroom
from weightsync.torchjobs.relay import depot, fetch, stream
from weightsync.torchjobs.relay.index import index_of, parse_index
from weightsync.torchjobs.source import describe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    root = tmp_path_factory.mktemp("steps")
    return steps_from(assorted(root / "start"), root, 6)


@pytest.fixture(scope="module")
def size(steps):
    return version_of(steps[0]).manifest.nbytes


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("weightsync.torchjobs.source.SETTLE_SECONDS", 0)
    monkeypatch.setattr(depot, "_ORDER_SECONDS", 0.6)


def test_the_source_sends_one_copy_and_then_one_small_delta(hire, tap, steps, size):
    source, pods = hire(), [hire() for _ in range(7)]
    taps = [tap(each) for each in (source, *pods)]
    relay(source.take(steps[0]), pods, [source])
    assert all(has_staged(each, steps[0]) for each in pods)
    assert size < taps[0].bytes < 1.01 * size
    assert max(each.bytes for each in taps) < 1.25 * size  # the stripes are not quite equal
    reports = relay(source.take(steps[1]), pods, [source])
    assert all(has_staged(each, steps[1]) for each in pods)
    assert taps[0].bytes < 1.02 * size
    assert max(each.bytes for each in reports) < size / 100


@pytest.mark.parametrize(
    "fault",
    ["cut", "corrupt", "frozen", "slow"],
)
def test_a_parent_that_fails_in_mid_stream_is_replaced_without_starting_over(
    hire, tap, steps, size, fault
):
    source, pods = hire(), [hire() for _ in range(5)]
    from_source, from_parent = tap(source), tap(pods[1], fault, after=size // 2)
    reports = relay(source.take(steps[0]), pods, [source])
    assert all(has_staged(each, steps[0]) for each in pods)
    assert size // 2 < from_parent.bytes < size
    assert max(each.bytes for each in reports) < 1.2 * size
    assert from_source.bytes < 1.01 * size  # the grandparent took over


def test_a_parent_that_never_gets_its_order_is_gone_round(hire, steps):
    source, idle, pod = hire(), hire(), hire()
    relay(source.take(steps[0]), [pod], [idle, source])
    assert has_staged(pod, steps[0])


def test_a_source_that_is_lost_costs_only_the_rest(hire, tap, steps, size):
    source, pod = hire(), hire()
    version, address = source.take(steps[0]), source.address
    tap(source, "cut", after=size * 2 // 3)
    (report,) = relay(version, [pod], [source])
    assert (problem_of(report).reason, pod.held) == ("TransferFailed", [])
    source.address = address
    (report,) = relay(source.take(steps[1]), [pod], [source])
    assert has_staged(pod, steps[1])
    assert report.bytes < 0.75 * size


@pytest.mark.parametrize("share", [0.01, 1])
def test_retained_versions_need_no_source(hire, steps, tmp_path, share):
    folders, source, pod, late = steps_from(steps[0], tmp_path, 4, share), hire(), hire(), hire()
    versions = []
    for folder in folders:
        versions.append(source.take(folder))
        relay(versions[-1], [pod], [source], retain=3)
    assert pod.held == ["step-2", "step-3", "step-4"]
    relay(versions[1], [late], [pod])
    assert (has_staged(late, folders[1]), has_staged(pod, folders[3])) == (True, True)
    for number in (1, 3, 2, 1):
        (report,) = relay(versions[number], [pod], [], retain=3)
        assert (report.bytes, has_staged(pod, folders[number])) == (0, True)
    assert "no job holds it" in problem_of(relay(versions[0], [pod], [])[0]).message


def test_a_late_pod_catches_up_with_one_delta_however_many_versions_passed(hire, steps, size):
    source, pod, late = hire(), hire(), hire()
    relay(first := source.take(steps[0]), [pod], [source])
    for folder in steps[1:]:
        relay(last := source.take(folder), [pod], [source], keep=[first.stamp])
    relay(first, [late], [pod])
    assert has_staged(late, steps[0])
    (report,) = relay(last, [late], [pod])
    assert has_staged(late, steps[-1])
    assert report.bytes < size / 15
    relay(last, [pod], [])
    assert pod.held == ["step-5", "step-6"]


def test_history_stays_within_a_copy_for_each_version_kept(hire, steps, size, tmp_path):
    source, pod = hire(), hire()
    relay(first := source.take(steps[0]), [pod], [source])
    for folder in steps_from(steps[0], tmp_path, 7, 0.2):
        relay(source.take(folder), [pod], [source], retain=1, keep=[first.stamp])
        (copy,) = pod.job.holder._copies.values()
        assert 0 < sum(len(step.patch) for each in copy._undo for step in each) < 1.01 * size
    relay(first, [pod], [])
    assert has_staged(pod, steps[0])


def test_a_version_of_another_shape_gets_a_file_of_its_own(hire, steps, tmp_path):
    other = altered(steps[0], tmp_path / "other", lambda each: each.update(w0=torch.ones(5)))
    source, pod = hire(), hire()
    for folder in (steps[0], other):
        relay(source.take(folder), [pod], [source], retain=1)
        assert has_staged(pod, folder)
    assert len(pod.job.holder._copies) == 1


def test_a_base_that_was_overwritten_in_place_is_not_used(hire, steps, tmp_path):
    source, pod, base = hire(), hire(), altered(steps[0], tmp_path / "base")
    relay(source.take(base), [pod], [source])
    stat = (path := base / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(stat.st_size // 2)
        file.write(bytes(1000))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    relay(source.take(steps[1]), [pod], [source])
    assert has_staged(pod, steps[1])


@pytest.mark.parametrize("step", [0, 1])
def test_a_staged_chunk_that_has_rotted_is_fetched_again(hire, steps, size, step):
    source, pod = hire(), hire()
    relay(source.take(steps[0]), [pod], [source])
    (copy,) = pod.job.holder._copies.values()
    with (copy.path / "model.safetensors").open("r+b") as file:
        file.seek(size // 2)
        file.write(b"rot")
    (report,) = relay(source.take(steps[step]), [pod], [source])
    assert (has_staged(pod, steps[step]), pod.held) == (True, [steps[step].name])
    assert report.bytes < size / 4


def test_peers_need_the_token_and_it_opens_nothing_else(hire, steps):
    source = hire()
    route, own = f"/relay/{source.take(steps[0]).stamp}/1", source.client.address

    def status(method, path, address):
        return podhttp.call(method, own.url + path, 5, headers=address.headers).status

    assert status("POST", route, source.address) == 200
    assert status("POST", route, dataclasses.replace(source.address, token="other")) == 401
    assert status("POST", route, dataclasses.replace(source.address, owner="other")) == 401
    assert status("GET", "/state?after=-1&wait=0", source.address) == 401


def test_a_mangled_stream_leaves_each_chunk_old_or_new(hire, steps):
    source, (old, new) = hire(), (index_of(version_of(each)) for each in steps[:2])
    infos, random = [source.take(each) for each in steps[:2]], np.random.default_rng(0)
    store = depot.Depot()

    def streamed(info, index):
        numbers = store.begin(info, index, None)
        request = stream.request_for(index, store.needs(numbers))
        return numbers, b"".join(stream.answer(source.job.holder, info.stamp, 1, request))

    def take(numbers, data):
        frames = stream.Frames(io.BytesIO(data).readinto)
        for number in numbers:
            store.put(number, frames.patch())

    take(*streamed(infos[0], old))
    store.finish()
    numbers, good = streamed(infos[1], new)
    (copy,), refused = store._copies.values(), 0
    for _ in range(120):
        data, place = bytearray(good), random.integers(len(good) if random.random() < 0.7 else 5)
        data[place : place + random.choice([1, 1, 4, len(good)])] = random.bytes(random.integers(5))
        try:
            take(numbers, data)
        except (ValueError, stream.GoneError):
            refused += 1
        assert all(each in pair for each, *pair in zip(copy.sums, old.sums, new.sums, strict=True))
        assert (
            index_of(
                dataclasses.replace(version_of(steps[0]), checkpoint=copy.checkpoint(old))
            ).sums
            == copy.sums
        )
        assert store.begin(infos[0], old, None) == []
        store.begin(infos[1], new, None)
    assert refused > 100


def test_an_oversized_frame_is_refused_before_it_is_read():
    for read in (stream.Frames.patch, stream.Frames.index):
        with pytest.raises(ValueError, match="too large"):
            read(stream.Frames(io.BytesIO(b"d\xff\xff\xff\x7f").readinto))


def test_an_index_must_be_whole_and_of_the_version_asked_for(steps):
    version, random = version_of(steps[0]), np.random.default_rng(0)
    index, info = index_of(version), describe(version)
    assert parse_index(index.encoded, info).manifest == version.manifest
    spoiled = [index_of(version_of(steps[1])).encoded, index.encoded + b"0"]
    for place in random.integers(2, len(index.encoded) - 6, 200):
        spoiled += [index.encoded[:place], (flipped := bytearray(index.encoded))]
        flipped[place] ^= 0x55
    for each in spoiled:
        with pytest.raises(ValueError, match="the index is not valid"):
            parse_index(bytes(each), info)


def test_stripes_get_equal_shares():
    sizes = [1 << 20, 1000] * 50
    shares = fetch.stripes_of(sizes, 2)
    assert (
        abs(sum(size * (1 - 2 * share) for size, share in zip(sizes, shares, strict=True)))
        <= 1 << 20
    )


def test_too_little_memory_is_refused_before_any_byte_moves(
    hire, start_double, models, monkeypatch, tmp_path
):
    engine, source = start_double(), hire()
    pod, version = hire("vllm", engine.url), source.take(models / "a")
    monkeypatch.setattr(headroom, "headroom", lambda: 80 << 20)
    (report,) = relay(version, [pod], [source])
    assert (problem_of(report).reason, engine.calls) == ("InsufficientMemory", [])
    assert report.bytes < 5000
    (report,) = relay(version, [pod], [source], staging_dir="/dev/shm")
    assert problem_of(report).reason == "InsufficientMemory"
    (report,) = relay(version, [pod], [source], staging_dir=str(tmp_path / "absent"))
    assert problem_of(report).reason == "StagingFailed"
    monkeypatch.setattr(depot, "_is_in_memory", lambda directory: False)
    relay(version, [pod], [source], staging_dir=str(tmp_path))
    assert holds(engine, models / "a")
    assert [*tmp_path.iterdir()] == []  # so nothing is left if the job is killed


def test_memory_that_runs_out_in_mid_stream_is_given_back(hire, steps, monkeypatch):
    source, pod, answers = hire(), hire(), iter([1 << 40])
    monkeypatch.setattr(depot, "_LOOK_EVERY_BYTES", 1 << 20)
    monkeypatch.setattr(headroom, "headroom", lambda: next(answers, 0))
    (report,) = relay(source.take(steps[0]), [pod], [source])
    assert (problem_of(report).reason, pod.job.holder._copies) == ("InsufficientMemory", {})


def test_when_memory_runs_short_history_goes_first(hire, steps, monkeypatch):
    source, pod = hire(), hire()
    relay(source.take(steps[0]), [pod], [source])
    monkeypatch.setattr(headroom, "headroom", lambda: 70 << 20)
    relay(source.take(steps[1]), [pod], [source])
    assert (pod.held, has_staged(pod, steps[1])) == (["step-2"], True)


@pytest.mark.parametrize(
    ("fault", "reason"), [("break", "EngineError"), ("ignore", "ChecksumMismatch")]
)
def test_a_failed_load_stays_paused_and_is_repeated_from_the_staged_copy(
    hire, start_double, models, fault, reason
):
    engine, source = start_double(), hire()
    pod, version, engine.faults = (
        hire("vllm", engine.url),
        source.take(models / "a"),
        {"reload_weights": fault},
    )
    assert problem_of(relay(version, [pod], [source])[0]).reason == reason
    assert (engine.paused, engine.label) == (True, HALF_LOADED)
    engine.faults = {}
    relay(version, [pod], [])
    assert (holds(engine, models / "a"), engine.paused, engine.label) == (True, False, "a")


def test_refused_versions_take_the_place_of_no_good_one(hire, start_double, models, tmp_path):
    engine, source = start_double(), hire()
    pod = hire("vllm", engine.url)
    for name in "ba":
        relay(source.take(models / name), [pod], [source])
    for number in range(3):
        bad = altered(models / "b", tmp_path / f"bad-{number}", rms_norm_eps=number + 1.0)
        assert problem_of(relay(source.take(bad), [pod], [source])[0]).reason == "VersionRefused"
    assert (pod.held, engine.calls.count("pause")) == (["b", "a", "bad-2"], 2)


def test_a_job_does_not_stop_or_take_an_order_in_mid_load(hire, start_double, models):
    engine, source = start_double(), hire()
    pod, version, engine.faults = (
        hire("vllm", engine.url),
        source.take(models / "a"),
        {"pause": 30.0},
    )
    attempt = order(version, [pod], [source])
    pod.wait_for(lambda state: state.relay.loading)
    for command in (pod.client.stop, lambda: order(version, [pod], [source])):
        with pytest.raises(SyncError, match="an update is running"):
            command()
    engine.thaw.set()
    assert problem_of(pod.report(attempt)) is None
