"""Writes a checkpoint as a Hugging Face safetensors folder, a block at a time."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from weightsync.errors import SyncError
from weightsync.manifest import ITEM_SIZES, natural_order
from weightsync.store import Checkpoint, Progress
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts import hf, peft
from weightsync.torchjobs.layouts.safetensors_file import header_for

SHARD_BYTES = 2 << 30
_COMPANIONS = ("*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt")
_TRAINING_STATE = (
    *("trainer_state.json", "latest_checkpointed_iteration.txt", "zero_to_fp32.py"),
    *("ckpt_contents.json", "fsdp_config.json", "metadata.json"),
)


def require_empty(out: Path) -> None:
    if os.path.exists(out) and (not out.is_dir() or any(out.glob("*"))):
        raise SyncError("InvalidArgument", f"{out} exists and is not an empty folder")


def export(
    checkpoint: Checkpoint, out: Path, progress: Progress, shard_bytes: int = SHARD_BYTES
) -> None:
    """`out` appears whole or not at all, so that nothing watching it takes half."""
    try:
        out = out.resolve()
        require_empty(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            if "peft_type" in checkpoint.config:
                tensors = [
                    each.named(peft.PREFIX + name) for name, each in checkpoint.tensors.items()
                ]
                _write_file(tensors, folder / peft.WEIGHTS)
            else:
                _write_weights(checkpoint, folder, progress, shard_bytes)
            config = checkpoint.config_file
            # A config.json under another name may lie among anything.
            beside = config.parent if config and config.name == hf.CONFIG else checkpoint.folder
            for source in dict.fromkeys((beside, checkpoint.folder)):
                _copy_companions(source, folder)
            if config:
                shutil.copyfile(config, folder / hf.CONFIG)
            checkpoint.require_intact()
            folder.rename(out)
    except OSError as error:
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
        _write_file(shard, folder / name)
        file_of |= {tensor.spec.name: name for tensor in shard}
        done += sum(tensor.spec.nbytes for tensor in shard)
        progress(done, total)
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / hf.INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_file(tensors: list[StoredTensor], path: Path) -> None:
    """The safetensors library would need them all in memory. The widest go first, to be aligned."""
    tensors = sorted(tensors, key=lambda each: (-ITEM_SIZES[each.spec.dtype], each.spec.name))
    with path.open("wb") as file:
        file.write(header_for(each.spec for each in tensors))
        for each in tensors:
            file.writelines(each.blocks(0, each.spec.nbytes))


def _copy_companions(source: Path, target: Path) -> None:
    for pattern in _COMPANIONS:
        for path in source.glob(pattern):
            if (
                not path.is_dir()
                and path.name not in _TRAINING_STATE
                and ".index." not in path.name
            ):
                shutil.copyfile(path, target / path.name)
