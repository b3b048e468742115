"""Opens verl's FSDP rank files, in which each rank has pickled its DTensors."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsync.boxes import Index
from weightsync.errors import SyncError, some_of
from weightsync.files import PinnedFile
from weightsync.grid import MAX_RANKS
from weightsync.manifest import unwrapped
from weightsync.store import Shard
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts import torch_file
from weightsync.torchjobs.layouts.merging import Merger, invalid, joined
from weightsync.torchjobs.layouts.pickles import Record
from weightsync.torchjobs.layouts.shapes import Sizes

FILES = "model_world_size_[0-9]*_rank_[0-9]*.pt"


def read(folder: Path, config: Mapping[str, Any], merger: Merger) -> dict[str, StoredTensor]:
    states = {path.name: torch_file.load(PinnedFile(path)) for path in _rank_files(folder)}
    sizes, tensors = Sizes.of(config), {}
    for name in {name: None for state in states.values() for name in state}:
        if lacking := [owner for owner, state in states.items() if name not in state]:
            raise invalid(f"{folder / lacking[0]} has no {name}, which other ranks have")
        values = {owner: state[name] for owner, state in states.items()}
        if all(isinstance(each, Record) and each.kind == "DTensor" for each in values.values()):
            tensors[name] = _distributed(name, values, merger)
        elif "_extra_state" not in name:
            shards = [
                Shard(owner, torch_file.tensors_of({name: value}, folder / owner)[name])
                for owner, value in values.items()
            ]
            wanted = sizes and sizes.shape_of(unwrapped(name))
            whole = joined([each.tensor for each in shards], 0) if wanted else None
            fits = whole and whole.spec.shape == wanted
            tensors[name] = whole if whole and fits else merger.one_of(shards)
    return tensors


def _rank_files(folder: Path) -> list[Path]:
    worlds = sorted({int(re.findall(r"\d+", path.name)[0]) for path in folder.glob(FILES)})
    if len(worlds) > 1 or worlds[0] > MAX_RANKS:
        raise invalid(f"{folder} has rank files for the world sizes {worlds}: keep one save")
    paths = [folder / f"model_world_size_{worlds[0]}_rank_{n}.pt" for n in range(worlds[0])]
    if missing := [f"rank {n} ({path.name})" for n, path in enumerate(paths) if not path.exists()]:
        raise SyncError("CheckpointUnfinished", f"{folder} is missing {some_of(missing)}")
    return paths


def _distributed(name: str, records: Mapping[str, Record], merger: Merger) -> StoredTensor:
    shards, places, shapes = [], [], set()
    for owner, record in records.items():
        local, spec = record.fields["_local_tensor"], record.fields["_spec"].fields
        shards.append(Shard(owner, torch_file.tensors_of({name: local}, owner)[name]))
        coordinate = spec["mesh"].fields["_coordinate_on_dim"]
        place = defaultdict(list)  # by tensor axis, its ranks on the mesh axes that split it
        for placement, rank in zip(spec["placements"], coordinate, strict=True):
            if placement.kind == "Shard":
                place[placement.fields["dim"]].append(rank)
            elif placement.kind != "Replicate":
                message = f"{name} has a {placement.kind} placement, which is not merged"
                raise invalid(f"{message}: save with torch DCP, or use publish()")
        places.append(place)
        shapes.add(tuple(record.arguments[2]))
    if len(shapes) > 1:
        raise invalid(f"the ranks disagree about the shape of {name}")
    return merger.tiled(shapes.pop(), zip(_starts(shards, places), shards, strict=True))


def _starts(shards: Sequence[Shard], places: Sequence[Mapping[int, list[int]]]) -> list[Index]:
    """Along each axis, a shard starts where those of lower ranks end."""
    starts = [[0] * len(shard.tensor.spec.shape) for shard in shards]
    for axis in places[0]:
        keys = [tuple(place[axis]) for place in places]
        size_at = {k: s.tensor.spec.shape[axis] for k, s in zip(keys, shards, strict=True)}
        order = sorted(size_at)
        edges = itertools.accumulate((size_at[key] for key in order), initial=0)
        start_at = dict(zip(order, edges, strict=False))
        for start, key in zip(starts, keys, strict=True):
            start[axis] = start_at[key]
    return [tuple(start) for start in starts]
