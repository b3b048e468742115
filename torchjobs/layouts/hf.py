"""Opens a Hugging Face checkpoint: one file, or shards and their index."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightsync.errors import SyncError, some_of
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts import safetensors_file, torch_file
from weightsync.torchjobs.layouts.merging import Merger

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
_ONE_COPY_SECONDS = 2  # copying a folder gives its files times in any order


@dataclass(frozen=True)
class Format:
    single: str
    index: str
    shards: str
    read_file: Callable[[Path], dict[str, StoredTensor]]

    def read(self, folder: Path, _: Mapping[str, Any], __: Merger) -> dict[str, StoredTensor]:
        single, index = folder / self.single, folder / self.index
        if index.exists():
            file_of = _read_index(index)
            # Saving one file over a sharded checkpoint removes the shards but leaves their index.
            if not single.exists() or any((folder / name).exists() for name in file_of.values()):
                if self.single not in file_of.values():
                    _require_no_newer_single(single, index)
                return self._read_shards(folder, file_of)
        if not single.is_symlink() and not single.exists():
            for shard in sorted(folder.glob(self.shards)):
                message = f"{folder} has {shard.name} but no {self.index}"
                raise SyncError("CheckpointUnfinished", message)
        return self.read_file(single)

    def _read_shards(self, folder: Path, file_of: dict[str, str]) -> dict[str, StoredTensor]:
        names = sorted(set(file_of.values()))
        if missing := [name for name in names if not (folder / name).exists()]:
            message = f"{folder} is missing {some_of(missing)}, which its index lists"
            raise SyncError("CheckpointUnfinished", message)
        shards = {name: self.read_file(folder / name) for name in names}
        for tensor, name in file_of.items():
            if tensor not in shards[name]:
                message = f"{folder / name} lacks {tensor}, which the index places there"
                raise SyncError("CheckpointInvalid", message)
        return {tensor: shards[name][tensor] for tensor, name in file_of.items()}


SAFETENSORS = Format(SINGLE, INDEX, "model*-of-*.safetensors", safetensors_file.read_tensors)
PICKLED = Format(
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model*-of-*.bin",
    torch_file.read_tensors,
)


def _require_no_newer_single(single: Path, index: Path) -> None:
    """An older one is left over from an earlier save. Of a newer one, libraries disagree."""
    if single.exists() and single.stat().st_mtime - index.stat().st_mtime > _ONE_COPY_SECONDS:
        raise SyncError(
            "CheckpointInvalid",
            f"{single.parent} has shards and also a newer {single.name}:"
            " delete the one that is stale",
        )


def _read_index(path: Path) -> dict[str, str]:
    file_of = read_json(path).get("weight_map")
    if not isinstance(file_of, dict):
        raise SyncError("CheckpointInvalid", f"{path} has no weight_map")
    for name in file_of.values():
        if not isinstance(name, str) or "/" in name or "\0" in name or name in ("", ".", ".."):
            raise SyncError(
                "CheckpointInvalid", f"{path} names {name!r}, which is not in its folder"
            )
    return file_of


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SyncError("CheckpointInvalid", f"{path} is cut short or not JSON: {error}") from error
    if not isinstance(content, dict):
        raise SyncError("CheckpointInvalid", f"{path} is not a JSON object")
    return content
