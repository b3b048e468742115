"""Opens a torch distributed checkpoint, whose chunks know their places."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsync.boxes import Index
from weightsync.errors import SyncError
from weightsync.files import PinnedFile
from weightsync.manifest import EMBEDDING, TensorSpec
from weightsync.store import Shard
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts import naming, pickles, torch_file
from weightsync.torchjobs.layouts.merging import Merger, described, invalid

METADATA, FILES = ".metadata", "*.distcp"
_TRAINING_STATE = re.compile(r"(chained_\d+\.)?(optimizer|optim|rng_state|rerun_state\w*)[./]")


def read(folder: Path, config: Mapping[str, Any], merger: Merger) -> dict[str, StoredTensor]:
    path = folder / METADATA
    if not path.exists() or not (size := path.stat().st_size):
        raise SyncError("CheckpointUnfinished", f"{folder} has no {METADATA}, which is saved last")
    if size > pickles.MAX_BYTES:
        raise invalid(f"{path} is over {pickles.MAX_BYTES >> 20} MiB")
    metadata = pickles.load(path.read_bytes(), path).fields
    entries = {
        key: entry.fields
        for key, entry in metadata["state_dict_metadata"].items()
        if entry.kind == "TensorStorageMetadata"
    }
    stored = {
        (index.fields["fqn"], tuple(index.fields.get("offset") or ())): place.fields
        for index, place in metadata["storage_data"].items()
    }

    @functools.cache
    def opened(name: str) -> PinnedFile:
        if "/" in name or name in ("", ".", ".."):
            raise invalid(f"{path} names {name!r}, which is not in its folder")
        if not (folder / name).exists():
            message = f"{folder} is missing {name}, which {METADATA} lists"
            raise SyncError("CheckpointUnfinished", message)
        return PinnedFile(folder / name)

    tensors = {}
    paths = metadata.get("planner_data")
    for key, name in _model_of(
        folder, [*entries], paths if isinstance(paths, dict) else {}
    ).items():
        dtype = pickles.dtype_of(entries[key]["properties"].state[0])
        spec = TensorSpec(name, dtype, tuple(entries[key]["size"]))
        placed = [*_chunks(spec, entries[key]["chunks"], lambda at, k=key: stored[k, at], opened)]
        if not placed and spec.nbytes:
            raise invalid(f"{path} lists no chunk of {name}")
        tensors[name] = merger.tiled(spec.shape, placed) if placed else StoredTensor(spec, ())
    return tensors


def _chunks(
    spec: TensorSpec,
    chunks: Sequence[pickles.Record],
    place_of: Callable[..., Mapping[str, Any]],
    opened: Callable[[str], PinnedFile],
) -> Iterator[tuple[Index, Shard]]:
    for chunk in chunks:
        starts, sizes = tuple(chunk.fields["offsets"]), tuple(chunk.fields["sizes"])
        if 0 in sizes:
            continue
        file = opened((place := place_of(starts))["relative_path"])
        if place.get("transform_descriptors"):
            raise invalid(f"{file.path} is compressed or transformed, which is not read")
        tensor = torch_file.load(file, place["offset"], place["length"]).named(spec.name)
        if (tensor.spec.dtype, tensor.spec.shape) != (spec.dtype, sizes):
            raise invalid(
                f"{file.path} has a chunk of {spec.name} as {described(tensor)}, but {METADATA}"
                f" says {spec.dtype} {list(sizes)}: they are from different saves"
            )
        yield starts, Shard(file.path.name, tensor)


def _model_of(folder: Path, keys: list[str], paths: Mapping[str, Any]) -> dict[str, str]:
    """The keys of the model's state dict, and their names in it. `paths` unflattens the keys."""
    dicts: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        *outer, name = map(str, paths.get(key) or [key])
        if not _TRAINING_STATE.match(key) and "_extra_state" not in key:
            dicts[".".join(outer)][key] = name
    models = [
        outer
        for outer, names in dicts.items()
        if any(name.endswith("weight") for name in names.values())
    ]
    names = dicts[naming.the_model_among(folder, models)]
    # A trainer may have flattened its state dict itself.
    for prefix in (f"{key}." for key in naming.MODEL_KEYS):
        if prefix + EMBEDDING in names.values():
            return {k: v.removeprefix(prefix) for k, v in names.items() if v.startswith(prefix)}
    return names
