"""Writes a checkpoint as a Hugging Face safetensors folder, one shard in memory at a time."""

import json
import shutil
import tempfile
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from weightsync.errors import SyncError
from weightsync.manifest import natural_order
from weightsync.store import Checkpoint, Progress, StoredTensor
from weightsync.torchjobs.layouts import hf, peft
from weightsync.torchjobs.tensors import to_torch

SHARD_BYTES = 2 << 30
_COMPANIONS = ("*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt")
_TRAINING_STATE = ("trainer_state.json", "latest_checkpointed_iteration.txt", "zero_to_fp32.py")


def export(
    checkpoint: Checkpoint, out: Path, progress: Progress, shard_bytes: int = SHARD_BYTES
) -> None:
    """`out` appears whole or not at all, so that nothing watching it takes half."""
    try:
        out = out.resolve()
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise SyncError("InvalidArgument", f"{out} exists and is not an empty folder")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            if checkpoint.layout == "peft":
                tensors = {peft.PREFIX + name: each for name, each in checkpoint.tensors.items()}
                _write_file(tensors, folder / peft.WEIGHTS)
            else:
                _write_weights(checkpoint, folder, progress, shard_bytes)
            _copy_companions(checkpoint.folder, folder)
            checkpoint.require_intact()
            folder.rename(out)
    except (OSError, SafetensorError) as error:
        raise SyncError("InvalidArgument", f"cannot write {out}: {error}") from error


def _write_weights(
    checkpoint: Checkpoint, folder: Path, progress: Progress, shard_bytes: int
) -> None:
    shards: list[list[StoredTensor]] = [[]]
    total = filled = done = 0
    for name in sorted(checkpoint.tensors, key=natural_order):
        tensor = checkpoint.tensors[name]
        if filled and filled + tensor.spec.nbytes > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.spec.nbytes
        total += tensor.spec.nbytes
    file_of: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else hf.SINGLE
        _write_file({tensor.spec.name: tensor for tensor in shard}, folder / name)
        file_of |= {tensor.spec.name: name for tensor in shard}
        done += sum(tensor.spec.nbytes for tensor in shard)
        progress(done, total)
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / hf.INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_file(tensors: dict[str, StoredTensor], path: Path) -> None:
    save_file({name: to_torch(each) for name, each in tensors.items()}, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library ignores the umask


def _copy_companions(source: Path, target: Path) -> None:
    for pattern in _COMPANIONS:
        for path in source.glob(pattern):
            if (
                not path.is_dir()
                and path.name not in _TRAINING_STATE
                and ".index." not in path.name
            ):
                shutil.copyfile(path, target / path.name)
