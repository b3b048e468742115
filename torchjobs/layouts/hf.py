"""Opens one Hugging Face safetensors checkpoint or adapter, if it is finished."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from weightsync.errors import SyncError, some_of
from weightsync.manifest import unwrapped
from weightsync.store import Checkpoint, StoredTensor
from weightsync.torchjobs.layouts import peft
from weightsync.torchjobs.layouts.safetensors_file import read_tensors

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
SHARDS = "model*-of-*.safetensors"
_ONE_COPY_SECONDS = 2  # copying a folder gives its files times in any order
_OTHER_FORMATS = {
    "actor/model_world_size_*.pt": "verl's rank files and no hf_model",
    "adapter_model.bin": "a pickled adapter",
    "pytorch_model*.bin": "pickled weights",
    "*.distcp": "a torch distributed checkpoint",
    "*.gguf": "a GGUF file",
}


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is a checkpoint's folder, or a lone safetensors file."""
    if path.match(SHARDS):
        raise SyncError("CheckpointInvalid", f"{path} is only one shard: name its folder")
    try:
        folder = path.parent if path.is_file() else path
        if adapter := is_adapter(path):
            stored, config = read_tensors(folder / peft.WEIGHTS), _read_json(folder / peft.CONFIG)
        else:
            stored = read_tensors(path) if path.is_file() else _read_folder(path)
            config = _read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
            config.pop("peft_type", None)  # which marks a manifest as an adapter's
    except FileNotFoundError as error:
        raise SyncError("CheckpointUnfinished", f"{error.filename} is missing") from error
    except OSError as error:
        message = f"cannot read {error.filename}: {error.strerror}"
        raise SyncError("CheckpointInvalid", message) from error
    if not stored:
        raise SyncError("CheckpointInvalid", f"{path} holds no tensors")
    if not adapter:
        return Checkpoint(folder, "hf", _unwrap(path, stored), config)
    if is_whole(path):
        message = f"{folder} holds both a whole model and an adapter: give each a folder"
        raise SyncError("CheckpointInvalid", message)
    tensors, settings = peft.read_adapter(folder, _unwrap(path, stored), config)
    base = config.get("base_model_name_or_path")
    return Checkpoint(folder, "peft", tensors, settings, base if isinstance(base, str) else None)


def is_whole(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (SINGLE, INDEX))


def is_adapter(path: Path) -> bool:
    return path.name == peft.WEIGHTS or os.path.lexists(path / peft.WEIGHTS)


def _read_folder(folder: Path) -> dict[str, StoredTensor]:
    single, shards = folder / SINGLE, sorted(folder.glob(SHARDS))
    if (folder / INDEX).exists():
        file_of = _read_index(folder / INDEX)
        # Saving one file over a sharded checkpoint removes the shards but leaves their index.
        if not single.exists() or any((folder / name).exists() for name in file_of.values()):
            _require_no_newer_single(folder, file_of)
            return _read_shards(folder, file_of)
    if single.exists() or single.is_symlink():
        return read_tensors(single)
    if shards:
        raise SyncError("CheckpointUnfinished", f"{folder} has {shards[0].name} but no {INDEX}")
    for pattern, description in _OTHER_FORMATS.items():
        if any(folder.glob(pattern)):
            message = f"{folder} holds {description}; only safetensors are read"
            raise SyncError("CheckpointInvalid", message)
    raise SyncError("CheckpointUnfinished", f"{folder} has no {SINGLE} and no {INDEX}")


def _require_no_newer_single(folder: Path, file_of: dict[str, str]) -> None:
    """An older one is left over from an earlier save. Of a newer one, libraries disagree."""
    if (folder / SINGLE).exists() and SINGLE not in file_of.values():
        lead = (folder / SINGLE).stat().st_mtime - (folder / INDEX).stat().st_mtime
        if lead > _ONE_COPY_SECONDS:
            message = f"{folder} has shards and also a newer {SINGLE}: delete the one that is stale"
            raise SyncError("CheckpointInvalid", message)


def _read_index(path: Path) -> dict[str, str]:
    file_of = _read_json(path).get("weight_map")
    if not isinstance(file_of, dict):
        raise SyncError("CheckpointInvalid", f"{path} has no weight_map")
    for name in file_of.values():
        if not isinstance(name, str) or "/" in name or "\0" in name or name in ("", ".", ".."):
            raise SyncError(
                "CheckpointInvalid", f"{path} names {name!r}, which is not in its folder"
            )
    return file_of


def _read_shards(folder: Path, file_of: dict[str, str]) -> dict[str, StoredTensor]:
    names = sorted(set(file_of.values()))
    if missing := [name for name in names if not (folder / name).exists()]:
        message = f"{folder} is missing {some_of(missing)}, which its index lists"
        raise SyncError("CheckpointUnfinished", message)
    shards = {name: read_tensors(folder / name) for name in names}
    for tensor, name in file_of.items():
        if tensor not in shards[name]:
            message = f"{folder / name} lacks {tensor}, which the index places there"
            raise SyncError("CheckpointInvalid", message)
    return {tensor: shards[name][tensor] for tensor, name in file_of.items()}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SyncError("CheckpointInvalid", f"{path} is cut short or not JSON: {error}") from error
    if not isinstance(content, dict):
        raise SyncError("CheckpointInvalid", f"{path} is not a JSON object")
    return content


def _unwrap(path: Path, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    tensors = {}
    for original, tensor in stored.items():
        name = unwrapped(original)
        if name in tensors:
            message = f"{path} holds {name} twice, under different wrapper prefixes"
            raise SyncError("CheckpointInvalid", message)
        spec = dataclasses.replace(tensor.spec, name=name)
        tensors[name] = dataclasses.replace(tensor, spec=spec)
    return tensors
