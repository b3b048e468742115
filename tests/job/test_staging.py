"""An adapter's way into the job beside an engine."""

import dataclasses
import json
from pathlib import Path

import pytest

from tests.models import same_bytes, save_adapter, tensors_in, version_of
from weightsync.errors import SyncError
from weightsync.torchjobs import headroom, staging


def test_the_path_keeps_the_last_adapter_until_the_next_is_committed(job, adapters):
    x, y = (version_of(adapters / name) for name in "xy")
    staging.stage(job.address, x, 30)
    path = Path(staging.commit(job.address, x, 30))
    staging.stage(job.address, y, 30)
    assert same_bytes(tensors_in(path), tensors_in(adapters / "x"))
    with pytest.raises(SyncError, match="not staged"):
        staging.commit(job.address, x, 30)
    assert staging.commit(job.address, y, 30) == str(path)
    assert same_bytes(tensors_in(path), tensors_in(adapters / "y"))
    assert json.loads((path / "adapter_config.json").read_text())["r"] == 16
    assert len([*path.parent.iterdir()]) == 2  # the link, and one folder


def test_other_bytes_than_were_announced_are_not_staged(job, models, adapters, tmp_path):
    x, other = version_of(adapters / "x"), version_of(save_adapter(tmp_path / "z", models / "a", 9))
    swapped = dataclasses.replace(x, checkpoint=other.checkpoint)
    with pytest.raises(SyncError, match="not the adapter's"):
        staging.stage(job.address, swapped, 30)
    with pytest.raises(SyncError, match="not staged"):
        staging.commit(job.address, x, 30)


def test_nothing_is_staged_without_the_memory_for_it(job, adapters, monkeypatch):
    monkeypatch.setattr(headroom, "headroom", lambda: 1000)
    with pytest.raises(SyncError, match="memory limit") as caught:
        staging.stage(job.address, version_of(adapters / "x"), 30)
    assert caught.value.problem.reason == "InsufficientMemory"
