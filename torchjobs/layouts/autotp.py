"""Opens a folder of `rank_NN_model.safetensors`: AutoTP's shards, one file for each rank."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightsync.errors import SyncError
from weightsync.manifest import natural_order, unwrapped
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts import tensor_parallel
from weightsync.torchjobs.layouts.merging import Merger, invalid
from weightsync.torchjobs.layouts.ranks import Rank
from weightsync.torchjobs.layouts.safetensors_file import read_tensors
from weightsync.torchjobs.layouts.shapes import Sizes

FILES = "rank_[0-9]*_model.safetensors"


def read(folder: Path, config: Mapping[str, Any], merger: Merger) -> dict[str, StoredTensor]:
    if not (sizes := Sizes.of(config)):
        raise invalid(
            f"{folder} holds AutoTP's shards, but its config.json does not describe a model with"
            " plain attention: publish whole tensors as a stream"
        )
    numbered = {
        int(match[1]): path
        for path in folder.glob(FILES)
        if (match := re.fullmatch(r"rank_(\d+)_model.safetensors", path.name))
    }
    if (gap := next(n for n in itertools.count() if n not in numbered)) < max(1, len(numbered)):
        raise _lacks(folder, gap)
    paths = [numbered[rank] for rank in range(len(numbered))]
    files = [{unwrapped(k): v for k, v in read_tensors(path).items()} for path in paths]
    size = _tensor_parallel_size(folder, files, sizes)
    _require_distinct(paths[:size], files[:size])
    ranks = [
        Rank(path.name, {"tensor": [number % size, size]}, tensors)
        for number, (path, tensors) in enumerate(zip(paths, files, strict=True))
    ]
    return tensor_parallel.merge(ranks, config, merger)


def _tensor_parallel_size(folder: Path, files: list[dict[str, StoredTensor]], sizes: Sizes) -> int:
    """Nothing records it, so it is the number of ranks whose shards make up all the heads."""
    names = [name for name in files[0] if name.endswith(".o_proj.weight")]
    if not names:
        raise invalid(f"{folder} has no o_proj, by which to tell its tensor-parallel size")
    name, held, wanted = min(names, key=natural_order), 0, sizes.heads * sizes.head_size
    for size, tensors in enumerate(files, 1):
        held += tensors[name].spec.shape[-1] if name in tensors else 0
        if held > wanted:
            raise invalid(
                f"the shards of {name} in {folder} do not add up to the {sizes.heads} heads of"
                f" {sizes.head_size} in config.json at any tensor-parallel size"
            )
        if held == wanted:
            # With more ranks than key heads, the last may have none.
            while size < len(files) and name in files[size] and not files[size][name].spec.nbytes:
                size += 1  # noqa: PLW2901
            if len(files) % size == 0:
                return size
            break
    raise _lacks(folder, len(files))


def _require_distinct(paths: list[Path], files: list[dict[str, StoredTensor]]) -> None:
    """A file does not say whose it is, so one rank's under another's name would pass for that."""
    name = min((each for each in files[0] if each.endswith(".o_proj.weight")), key=natural_order)
    seen: dict[bytes, Path] = {}
    for path, tensors in zip(paths, files, strict=True):
        shard = tensors.get(name)
        start = b"".join(shard.blocks(0, min(shard.spec.nbytes, 1 << 16))) if shard else b""
        if len(set(start)) > 16 and seen.setdefault(start, path) != path:  # zeros may well repeat
            raise invalid(f"{seen[start]} and {path.name} hold the same rank's shard of {name}")


def _lacks(folder: Path, rank: int) -> SyncError:
    message = f"{folder} is missing rank {rank}: there is no rank_{rank:02}_model.safetensors"
    return SyncError("CheckpointUnfinished", message)
