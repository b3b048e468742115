"""Lists the checkpoints under a path, newest first."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from weightsync.errors import SyncError
from weightsync.manifest import version_name
from weightsync.store import Checkpoint
from weightsync.torchjobs.layouts import hf, peft

_STEP = re.compile(r"(?:step|checkpoint|global_step)[-_]?([0-9]+)")
_MODEL_FILE = re.compile(r"^(adapter_)?config\.json$|\.(safetensors|bin|distcp|gguf)")
_LAST_FINISHED = "latest_checkpointed_iteration.txt"
# Where verl and similar trainers put the adapter or the Hugging Face copy within a step.
_WITHIN_STEP = ("actor/lora_adapter", "actor/huggingface", "huggingface", "hf_model")


@dataclass(frozen=True)
class Candidate:
    name: str
    path: Path
    held_back: str | None = None  # why the trainer does not count it as finished
    is_step: bool = False

    def open(self) -> Checkpoint:
        """Raises SyncError unless the checkpoint is finished."""
        if self.held_back:
            raise SyncError("CheckpointUnfinished", self.held_back)
        checkpoint = hf.open_checkpoint(self.path)
        # A writer may give a file its full size before it has filled it.
        ours = {os.path.realpath(file.path) for file in checkpoint.files}
        if writing := next(_open_for_writing(ours), None):
            raise SyncError("CheckpointUnfinished", f"{writing} is still being written")
        return checkpoint


def list_candidates(path: Path) -> list[Candidate]:
    """Never empty: a folder with no steps is its own candidate."""
    try:
        if not path.exists():
            raise SyncError("CheckpointMissing", f"{path} does not exist")
        if path.is_file():
            name = path.resolve().parent.name if path.name == peft.WEIGHTS else path.stem
            return [Candidate(version_name(name), path)]
        if (path / "snapshots").is_dir():
            path = _hub_snapshot(path)
        steps = _steps(path)
        own = Candidate(version_name(path.resolve().name), _weights_within(path))
        if _saved_at(own.path) is None and steps:
            return steps
        if not steps and not any(_MODEL_FILE.search(entry.name) for entry in own.path.iterdir()):
            message = f"{path} has no {hf.SINGLE}, and no step-N, checkpoint-N or global_step_N"
            raise SyncError("CheckpointMissing", message)
        # Trainers save the final model beside the steps. A resumed run leaves an outdated one.
        if steps and (_saved_at(own.path) or 0) < (_saved_at(steps[0].path) or 0):
            return [*steps, own]
        return [own, *steps]
    except OSError as error:
        raise SyncError("CheckpointInvalid", f"cannot list {path}: {error.strerror}") from error


def _hub_snapshot(repository: Path) -> Path:
    main = repository / "refs" / "main"
    snapshots = sorted(entry.name for entry in (repository / "snapshots").iterdir())
    wanted = main.read_text(errors="replace").strip() if main.exists() else None
    if wanted in snapshots or len(snapshots) == 1:
        return repository / "snapshots" / (wanted if wanted in snapshots else snapshots[0])
    message = f"{repository} has no snapshot of main: name one of the folders in snapshots/"
    raise SyncError("CheckpointMissing", message)


def _steps(folder: Path) -> list[Candidate]:
    numbered = [
        (int(match[1]), entry)
        for entry in folder.iterdir()
        if (match := _STEP.fullmatch(entry.name)) and entry.is_dir()
    ]
    if len(numbered) > len({number for number, _ in numbered}):  # as step-7 and checkpoint-7
        numbered.sort(key=lambda each: _saved_at(each[1]) or 0, reverse=True)
    last_finished = None
    with contextlib.suppress(FileNotFoundError):
        text = (folder / _LAST_FINISHED).read_text(encoding="utf-8-sig", errors="replace").strip()
        if not text.isdecimal():
            message = f"{folder / _LAST_FINISHED} does not hold a step number"
            raise SyncError("CheckpointUnfinished", message)
        last_finished = int(text)
    return [
        Candidate(
            version_name(entry.name),
            _weights_within(entry),
            f"{entry} is unfinished: {_LAST_FINISHED} says {last_finished}"
            if last_finished is not None and number > last_finished
            else None,
            is_step=True,
        )
        for number, entry in sorted(numbered, key=lambda each: each[0], reverse=True)
    ]


def _weights_within(step: Path) -> Path:
    if _saved_at(step) is None:
        inner = [step / each for each in _WITHIN_STEP if (step / each).is_dir()]
        return next((each for each in inner if _saved_at(each) is not None), [*inner, step][0])
    return step


def _saved_at(folder: Path) -> int | None:
    for name in (hf.INDEX, hf.SINGLE, peft.WEIGHTS):
        with contextlib.suppress(FileNotFoundError):
            return (folder / name).stat().st_mtime_ns
    return None


def _open_for_writing(paths: set[str]) -> Iterator[str]:
    """Sees the processes of this container only."""
    for descriptors in _list(Path("/proc"), "[0-9]*"):
        for descriptor in _list(descriptors / "fd", "*"):
            with contextlib.suppress(OSError):
                target = os.readlink(descriptor)
                # The link's permissions mirror the mode in which the file was opened.
                if target in paths and descriptor.lstat().st_mode & 0o200:
                    yield target


def _list(folder: Path, pattern: str) -> list[Path]:
    try:
        return list(folder.glob(pattern))
    except OSError:  # the process ended
        return []
