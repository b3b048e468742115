"""Lists the checkpoints under a path, newest first."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from weightsync.errors import SyncError
from weightsync.manifest import version_name
from weightsync.store import Checkpoint
from weightsync.torchjobs.layouts import detect, hf, peft

_STEP = re.compile(r"(?:step|checkpoint|global_step|iter)[-_]?([0-9]+)")
_MODEL_FILE = re.compile(r"^(adapter_)?config\.json$|\.(safetensors|bin|distcp|gguf)|_states\.pt$")
_LAST_FINISHED = "latest_checkpointed_iteration.txt"
# Where verl and similar trainers put the weights within a step, the best first.
_WITHIN_STEP = tuple(
    Path(role, inner)
    for role in ("actor", "")
    for inner in (
        *("lora_adapter", "huggingface", "model/huggingface", "hf_model", ""),
        *("dist_ckpt", "model/dist_ckpt", "pytorch_model_fsdp_0"),
    )
)
_CONFIG_FOLDERS = ("", "huggingface")


@dataclass(frozen=True)
class Candidate:
    name: str
    path: Path
    held_back: str | None = None  # why the trainer does not count it as finished
    is_step: bool = False
    configs: tuple[Path, ...] = ()  # where its config.json may be

    def open(self) -> Checkpoint:
        """Raises SyncError unless the checkpoint is finished."""
        if self.held_back:
            raise SyncError("CheckpointUnfinished", self.held_back)
        checkpoint = detect.open_checkpoint(self.path, self.configs)
        # A writer may give a file its full size before it has filled it.
        ours = {os.path.realpath(file.path) for file in checkpoint.files}
        if writing := next(_open_for_writing(ours), None):
            raise SyncError("CheckpointUnfinished", f"{writing} is still being written")
        return checkpoint


def list_candidates(path: Path, config: Path | None = None) -> list[Candidate]:
    """Never empty: a folder with no steps is its own candidate."""
    if config and not os.path.isfile(config := config / hf.CONFIG if config.is_dir() else config):
        raise SyncError("CheckpointMissing", f"{config} does not exist")
    return [
        replace(each, configs=(config,) if config else _configs_near(each.path, path))
        for each in _list_candidates(path)
    ]


def _configs_near(weights: Path, root: Path) -> tuple[Path, ...]:
    """Beside the weights, or else on the way up to the folder that the user named."""
    above = [each for each in weights.parents if each == root or root in each.parents]
    folders = [weights, *above] if weights.is_dir() else []
    return tuple(each / inner / hf.CONFIG for each in folders for inner in _CONFIG_FOLDERS)


def _list_candidates(path: Path) -> list[Candidate]:
    try:
        if not path.exists():
            raise SyncError("CheckpointMissing", f"{path} does not exist")
        if path.is_file():
            name = path.resolve().parent.name if detect.adapter_file(path) else path.stem
            return [Candidate(version_name(name), path)]
        if (path / "snapshots").is_dir():
            path = _hub_snapshot(path)
        steps = _steps(path)
        own = Candidate(version_name(path.resolve().name), _weights_within(path))
        if (is_empty := detect.saved_at(own.path) is None) and steps:
            return steps
        if is_empty and not any(_MODEL_FILE.search(entry.name) for entry in own.path.iterdir()):
            message = f"{path} has no {hf.SINGLE}, and no step-N, checkpoint-N or global_step_N"
            for adapter in sorted(path.glob(f"*/{peft.WEIGHTS}"))[:1]:
                message += f"; for the adapter in {adapter.parent}, name that folder"
            raise SyncError("CheckpointMissing", message)
        # Trainers save the final model beside the steps. A resumed run leaves an outdated one.
        if steps and (detect.saved_at(own.path) or 0) < (detect.saved_at(steps[0].path) or 0):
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
        numbered.sort(key=lambda each: detect.saved_at(each[1]) or 0, reverse=True)
    last_finished = None
    with contextlib.suppress(FileNotFoundError):
        text = (folder / _LAST_FINISHED).read_text(encoding="utf-8-sig", errors="replace").strip()
        if text == "release":  # Megatron's word for a converted model
            return [Candidate(text, folder / text, is_step=True)]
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
    if detect.saved_at(step) is None:
        # Beside the steps, a folder of that name is more likely the model that the run began with.
        within = [*_WITHIN_STEP, *([Path("model")] if _STEP.fullmatch(step.name) else [])]
        inner = [step / each for each in within if (step / each).is_dir()]
        return next((each for each in inner if detect.saved_at(each) is not None), step)
    return step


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
