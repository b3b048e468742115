"""Following a folder while a trainer writes to it."""

import os
import shutil

import pytest

from tests.models import K_PROJ, copied, raw, save_llama, tensors_in, version_of
from weightsync.contract import SourceOrder
from weightsync.torchjobs.layouts.hf import INDEX
from weightsync.torchjobs.source import REPORT_AFTER_SECONDS, FolderSource


class Watcher:
    def __init__(self, path):
        self.path, self.now, self.while_settling = path, 0.0, lambda: None
        self.source = FolderSource(lambda: self.now, lambda _: self.while_settling())

    def scan(self, pinned=None, keep=None, refused=()):
        return self.source.scan(SourceOrder(str(self.path), pinned, keep or {}, [*refused]))

    def scan_later(self, **order):
        self.scan(**order)
        self.now += REPORT_AFTER_SECONDS
        return self.scan(**order)


@pytest.fixture
def watcher(tmp_path):
    return Watcher(tmp_path / "run")


def test_it_waits_for_the_folder_then_follows_the_highest_step(watcher, models):
    assert watcher.scan().problem.reason == "CheckpointMissing"
    for step, model in ((9, "a"), (10, "b")):
        copied(models / model, watcher.path / f"step-{step}")
        chosen = watcher.scan().chosen
        assert (chosen.name, chosen.digest) == (f"step-{step}", version_of(models / model).digest)


def test_an_unfinished_step_is_passed_over_and_reported_once_it_lies_still(watcher, models):
    copied(models / "b", watcher.path / "step-1")
    (copied(models / "a", watcher.path / "step-2") / INDEX).unlink()
    state = watcher.scan()
    assert (state.chosen.name, state.problem) == ("step-1", None)
    assert "step-2 has model-00001" in watcher.scan_later().problem.message
    shutil.copy(models / "a" / INDEX, watcher.path / "step-2")
    state = watcher.scan()
    assert (state.chosen.name, state.problem) == ("step-2", None)


def test_a_file_that_changes_while_it_settles_is_not_taken(watcher, models):
    folder = copied(models / "b", watcher.path / "step-1")
    watcher.while_settling = lambda: os.utime(folder / "model.safetensors", (1, 1))
    assert watcher.scan().chosen is None


def test_a_second_save_is_not_taken_until_every_shard_is_new(watcher, models, tmp_path):
    copied(models / "b", watcher.path / "step-1")
    folder = copied(models / "a", watcher.path / "step-2")
    newer = save_llama(tmp_path / "newer", seed=3, max_shard_size="100KB")
    watcher.scan()
    first, *others = sorted(newer.glob("*.safetensors"))
    first.rename(folder / first.name)
    state = watcher.scan_later()
    assert state.chosen is None  # neither the mix, nor a step back
    assert "partly overwritten" in state.problem.message
    for shard in others:
        shard.rename(folder / shard.name)
    (folder / INDEX).touch()
    assert watcher.scan().chosen.digest == version_of(save_llama(tmp_path / "again", seed=3)).digest


def test_the_middle_of_a_save_after_one_that_was_missed_is_not_taken(watcher, models):
    folder = copied(models / "a", watcher.path / "step-1")
    watcher.scan()
    first, *others = sorted(folder.glob("*.safetensors"))
    for second, path in enumerate([*others, folder / INDEX, first]):
        os.utime(path, (second, second))
    assert watcher.scan().chosen is None


def test_it_offers_the_highest_step_that_pods_have_not_refused(watcher, models):
    for step in (1, 2, 3):
        copied(models / "b", watcher.path / f"step-{step}")
    refused = [watcher.scan().chosen.stamp]
    for expected in ("step-2", "step-1"):
        state = watcher.scan(refused=refused)
        assert (state.chosen.name, state.earlier.name) == ("step-3", expected)
        refused.append(state.earlier.stamp)
    assert watcher.scan(refused=refused).earlier is None


def test_a_pin_picks_its_step_or_says_what_there_is(watcher, models):
    copied(models / "a", watcher.path / "step-1")
    copied(models / "b", watcher.path / "step-2")
    assert watcher.scan(pinned="step-1").chosen.digest == version_of(models / "a").digest
    problem = watcher.scan(pinned="step-7").problem
    assert problem.reason == "VersionUnavailable"
    assert "has no step-7; it has step-2, step-1" in problem.message


def test_a_kept_version_outlives_its_folder_and_others_are_let_go(watcher, models):
    copied(models / "a", watcher.path / "step-1")
    first = watcher.scan().chosen
    keep = {first.digest: first.name}
    for step in range(2, 7):
        copied(models / "b", watcher.path / f"step-{step}")
        shutil.rmtree(watcher.path / f"step-{step - 1}")
        state = watcher.scan(keep=keep)
    assert [info.name for info in state.held] == ["step-1", "step-5", "step-6"]
    assert watcher.scan(pinned="step-1", keep=keep).chosen == first
    stored = watcher.source.get(first).checkpoint.tensors[K_PROJ]
    assert bytes(next(stored.blocks(0, stored.spec.nbytes))) == raw(
        tensors_in(models / "a")[K_PROJ]
    )


def test_a_new_job_finds_the_version_that_pods_serve(watcher, models):
    copied(models / "a", watcher.path / "step-1")
    copied(models / "b", watcher.path / "step-2")
    state = watcher.scan(keep={version_of(models / "a").digest: "step-1"})
    assert {info.name for info in state.held} == {"step-1", "step-2"}


def test_a_version_that_is_overwritten_in_place_is_withdrawn(watcher, models):
    folder = copied(models / "b", watcher.path / "step-1")
    first = watcher.scan().chosen
    os.truncate(folder / "model.safetensors", 100)
    assert watcher.scan(keep={first.digest: first.name}).held == []
