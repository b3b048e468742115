"""Cuts and joins stored tensors. Only descriptions are touched, and never a byte."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from weightsync.boxes import Box, Index, tile, with_item
from weightsync.errors import SyncError
from weightsync.store import Shard
from weightsync.stored import Chunk, StoredTensor


def invalid(message: str) -> SyncError:
    return SyncError("CheckpointInvalid", message)


def rows(tensor: StoredTensor, start: int, stop: int, axis: int = 0) -> StoredTensor:
    shape = tensor.spec.shape
    wanted = Box.whole(shape).cut(axis, start, stop - start)
    parts = (each.part(shared) for each in tensor.chunks if (shared := each.box.overlap(wanted)))
    moved = (_moved(each, with_item((0,) * len(shape), axis, -start)) for each in parts)
    return StoredTensor(replace(tensor.spec, shape=wanted.sizes), tuple(moved))


def unstacked(tensor: StoredTensor) -> list[StoredTensor]:
    """Its slices along the first axis."""
    spec = replace(tensor.spec, shape=tensor.spec.shape[1:])
    slices: list[list[Chunk]] = [[] for _ in range(tensor.spec.shape[0] if spec.nbytes else 0)]
    for chunk in (each for each in tensor.chunks if each.box.elements):
        box = Box(chunk.box.starts[1:], chunk.box.sizes[1:])
        for step in range(chunk.box.sizes[0]):
            offset = chunk.offset + step * chunk.strides[0]
            slices[chunk.box.starts[0] + step].append(
                Chunk(box, chunk.file, offset, chunk.strides[1:])
            )
    return [StoredTensor(spec, tuple(chunks)) for chunks in slices]


def halves(tensor: StoredTensor) -> tuple[StoredTensor, StoredTensor]:
    half, odd = divmod(tensor.spec.shape[0], 2)
    if odd:
        raise invalid(f"{tensor.spec.name} has an odd number of rows, so it is not gate and up")
    return rows(tensor, 0, half), rows(tensor, half, 2 * half)


def joined(tensors: Sequence[StoredTensor], axis: int) -> StoredTensor:
    spec, chunks, position = tensors[0].spec, [], 0
    for each in tensors:
        if len(each.spec.shape) <= axis or _across(each, axis) != _across(tensors[0], axis):
            raise invalid(
                f"the shards of {spec.name} do not fit together: one is {described(tensors[0])}"
                f" and another is {described(each)}"
            )
        shift = with_item((0,) * len(spec.shape), axis, position)
        chunks += [_moved(chunk, shift) for chunk in each.chunks if chunk.box.elements]
        position += each.spec.shape[axis]
    return StoredTensor(replace(spec, shape=with_item(spec.shape, axis, position)), tuple(chunks))


def described(tensor: StoredTensor) -> str:
    return f"{tensor.spec.dtype} {list(tensor.spec.shape)}"


def _across(tensor: StoredTensor, axis: int) -> tuple[str, Index]:
    return tensor.spec.dtype, with_item(tensor.spec.shape, axis, 0)


def _moved(chunk: Chunk, shift: Index) -> Chunk:
    starts = tuple(map(sum, zip(chunk.box.starts, shift, strict=True)))
    return Chunk(Box(starts, chunk.box.sizes), chunk.file, chunk.offset, chunk.strides)


class Merger:
    """Takes one of each set of copies, and notes the set, for `seal` to compare."""

    def __init__(self) -> None:
        self.copies: list[Sequence[Shard]] = []

    def one_of(self, shards: Sequence[Shard]) -> StoredTensor:
        first = shards[0]
        for other in shards[1:]:
            if described(other.tensor) != described(first.tensor):
                raise invalid(
                    f"{first.owner} and {other.owner} disagree about {first.tensor.spec.name}:"
                    f" it is {described(first.tensor)} and {described(other.tensor)}"
                )
        if shards[1:]:
            self.copies.append(shards)
        return first.tensor

    def tiled(self, shape: Index, placed: Iterable[tuple[Index, Shard]]) -> StoredTensor:
        """One tensor from shards that know where they start."""
        by_box: dict[Box, list[Shard]] = defaultdict(list)
        for starts, shard in placed:
            spec = shard.tensor.spec
            if not len(starts) == len(spec.shape) == len(shape):
                raise invalid(f"{shard.owner} has {spec.name} in other dimensions than the rest")
            by_box[Box(starts, spec.shape)].append(shard)
        tensors = {box: self.one_of(shards) for box, shards in by_box.items() if box.elements}
        if len({each.spec.dtype for each in tensors.values()}) > 1:
            raise invalid(f"the shards of {spec.name} differ in dtype")
        if not tile([*tensors], shape):
            held, needed = sum(box.elements for box in tensors), Box.whole(shape).elements
            fault = f"hold {held} of its {needed} elements" if held < needed else "overlap"
            raise invalid(f"the shards of {spec.name} {fault}")
        chunks = (
            _moved(chunk, box.starts) for box, each in tensors.items() for chunk in each.chunks
        )
        spec = next(iter(tensors.values())).spec if tensors else spec
        return StoredTensor(replace(spec, shape=shape), tuple(chunks))
