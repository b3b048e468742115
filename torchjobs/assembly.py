"""Makes one checkpoint of the parts that a trainer's ranks have published."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightsync import grid
from weightsync.boxes import Index
from weightsync.contract import PartSource
from weightsync.files import Readable
from weightsync.manifest import TensorSpec
from weightsync.store import Checkpoint, Shard
from weightsync.stored import StoredTensor
from weightsync.torchjobs.headroom import free_memory
from weightsync.torchjobs.inbox import Part
from weightsync.torchjobs.layouts import megatron, naming, peft, tensor_parallel
from weightsync.torchjobs.layouts.merging import Merger, invalid
from weightsync.torchjobs.layouts.pickles import MALFORMED
from weightsync.torchjobs.layouts.ranks import Rank
from weightsync.torchjobs.remote_part import RemotePart

_PEERS_AT_ONCE = 16
_MIRROR_SHARE = 4  # of the free memory, since the trainer may need more later


@dataclass(frozen=True)
class _Opened:
    owner: str
    place: grid.Place
    file: Readable
    table: Mapping[str, Any]


def assemble(sources: Sequence[PartSource], own: Mapping[str, Part]) -> Checkpoint:
    with ThreadPoolExecutor(_PEERS_AT_ONCE) as pool:
        try:
            parts = [*pool.map(lambda source: _open(source, own), sources)]
            checkpoint = _merged(parts, adapter=bool(sources[0].part.adapter))
        except MALFORMED as error:
            raise invalid(f"the ranks' tensors do not fit together: {error!r}") from error
        copies = _hashed_where_they_lie(checkpoint.copies, pool)
        # With its own copy, the job crosses the network once, and no peer can fail an update.
        remote = {
            part.file: int(part.table["size"])
            for part in parts
            if isinstance(part.file, RemotePart) and part.file in checkpoint.files
        }
        if remote and sum(remote.values()) * _MIRROR_SHARE <= free_memory():
            list(pool.map(RemotePart.mirror, remote, remote.values()))
    return replace(checkpoint, copies=copies)


def _open(source: PartSource, own: Mapping[str, Part]) -> _Opened:
    part = source.part
    owner = f"{grid.in_words(part.place)} (in {source.pod})"
    if source.job:
        remote = RemotePart(source.job, part.id, source.pod)
        return _Opened(owner, part.place, remote, json.loads(remote.table()))
    if not (file := own[part.id].file):
        raise invalid(f"{owner} sent no bytes")
    return _Opened(owner, part.place, file, json.loads(own[part.id].table))


def _merged(parts: Sequence[_Opened], *, adapter: bool) -> Checkpoint:
    configured = [part for part in parts if part.table["config"]]
    config, merger = dict(configured[0].table["config"] if configured else {}), Merger()
    # Ranks that differ only along the data and context axes hold copies, or boxes of one tensor.
    alike = defaultdict(list)
    for part in parts:
        place = {k: v for k, v in part.place.items() if k not in ("data", "context")}
        alike[str(sorted(place.items()))].append(part)
    ranks = [Rank(each[0].owner, each[0].place, _tiled(each, merger)) for each in alike.values()]
    if megatron.is_megatron(name for rank in ranks for name in rank.tensors):
        tensors = megatron.merge(ranks, config, merger)
    else:
        tensors = tensor_parallel.merge(ranks, config, merger)
    if not tensors:
        raise invalid("it holds no tensors")
    if adapter:
        tensors, config = peft.read_adapter("this version", tensors, config)
    else:
        config.pop("peft_type", None)  # which marks a manifest as an adapter's
        tensors = naming.as_saved("it", tensors, config)
    return Checkpoint(Path(os.devnull), "published", tensors, config, copies=merger.copies)


def _tiled(parts: Sequence[_Opened], merger: Merger) -> dict[str, StoredTensor]:
    specs: dict[str, TensorSpec] = {}
    placed: dict[str, list[tuple[Index, Shard]]] = defaultdict(list)
    for part in parts:
        for name, dtype, shape, pieces in part.table["tensors"]:
            spec = TensorSpec(name, dtype, tuple(shape))
            if specs.setdefault(name, spec) != spec:
                raise invalid(
                    f"{part.owner} has {name} as {dtype} {shape}, but another rank has it as"
                    f" {specs[name].dtype} {list(specs[name].shape)}"
                )
            for starts, sizes, offset in pieces:
                piece = StoredTensor.at(replace(spec, shape=tuple(sizes)), part.file, offset)
                placed[name].append((tuple(starts), Shard(part.owner, piece)))
    for name, spec in specs.items():
        if spec.nbytes and not placed[name]:
            raise invalid(f"no rank holds any of {name}")
    return {
        name: merger.tiled(spec.shape, placed[name]) if placed[name] else StoredTensor(spec, ())
        for name, spec in specs.items()
    }


def _hashed_where_they_lie(
    copies: Sequence[Sequence[Shard]], pool: ThreadPoolExecutor
) -> list[list[Shard]]:
    """So that a copy which is only compared never crosses the network."""
    wanted: dict[RemotePart, dict[StoredTensor, list[int]]] = defaultdict(dict)
    for tensor in (shard.tensor for shards in copies for shard in shards):
        if tensor.run and isinstance(tensor.run.file, RemotePart):
            wanted[tensor.run.file][tensor] = [tensor.run.offset, tensor.spec.nbytes]
    answers = pool.map(lambda part: part.sha256([*wanted[part].values()]), wanted)
    known = {
        tensor: sha256
        for spans, hashes in zip(wanted.values(), answers, strict=True)
        for tensor, sha256 in zip(spans, hashes, strict=True)
    }
    return [
        [replace(e, tensor=replace(e.tensor, known_sha256=known.get(e.tensor))) for e in shards]
        for shards in copies
    ]
