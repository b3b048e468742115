"""Cuts a sequence of tensors into the buckets that a receiver expects.

Both ends work the buckets out alone and nothing negotiates them, so these rules must be exact.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from weightsync.manifest import ITEM_SIZES, TensorSpec, natural_order

Packing = Literal["aligned", "unpadded", "per-tensor", "flattened"]
_ALIGNMENT = 16


@dataclass(frozen=True)
class Piece:
    """Bytes `start` to `stop` of a tensor, which lie at `offset` in their bucket."""

    tensor: str
    start: int
    stop: int
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.stop - self.start


Bucket = list[Piece]


def sending_order(tensors: Iterable[TensorSpec]) -> list[TensorSpec]:
    """Layer by layer, so that an engine can finish each layer before the next arrives.

    Odd-sized tensors go last, widest dtype first, so that all are aligned even with no padding.
    """

    def rank(tensor: TensorSpec) -> tuple[bool, int, list[str | int]]:
        odd = tensor.nbytes % _ALIGNMENT != 0
        return odd, -ITEM_SIZES[tensor.dtype] if odd else 0, natural_order(tensor.name)

    return sorted(tensors, key=rank)


def pack(tensors: Sequence[TensorSpec], packing: Packing, bucket_bytes: int) -> list[Bucket]:
    filled = [tensor for tensor in tensors if tensor.nbytes]
    if packing == "aligned":
        buckets = _aligned(filled, bucket_bytes - bucket_bytes % _ALIGNMENT)
    elif packing == "flattened":
        buckets = _flattened(filled, bucket_bytes)
    else:
        buckets = _unpadded(filled, bucket_bytes if packing == "unpadded" else 0)
    return [bucket for bucket in buckets if bucket]


def _aligned(tensors: list[TensorSpec], capacity: int) -> Iterator[Bucket]:
    """Tensors start on 16-byte boundaries, and are split where a bucket is full."""
    bucket: Bucket = []
    offset = 0
    for tensor in tensors:
        start = 0
        while start < tensor.nbytes:
            piece = Piece(tensor.name, start, min(tensor.nbytes, start + capacity - offset), offset)
            bucket.append(piece)
            start, offset = piece.stop, piece.end + -piece.end % _ALIGNMENT
            if offset == capacity:
                yield bucket
                bucket, offset = [], 0
    yield bucket


def _unpadded(tensors: list[TensorSpec], threshold: float) -> Iterator[Bucket]:
    """Whole tensors lie back to back, and the one that passes the threshold closes the bucket."""
    bucket: Bucket = []
    for tensor in tensors:
        bucket.append(Piece(tensor.name, 0, tensor.nbytes, bucket[-1].end if bucket else 0))
        if bucket[-1].end > threshold:
            yield bucket
            bucket = []
    yield bucket


def _flattened(tensors: list[TensorSpec], capacity: int) -> Iterator[Bucket]:
    """Each bucket is loaded by itself, so tensors that an engine may fuse or pair stay together."""
    blocks = defaultdict(list)
    for tensor in tensors:
        blocks[tensor.name.rsplit(".", 2)[0]].append(tensor)  # such as layers.0.self_attn
    chosen: list[list[TensorSpec]] = [[]]
    filled = 0
    for block in blocks.values():
        size = sum(tensor.nbytes for tensor in block)
        if filled and filled + size > capacity:
            chosen.append([])
            filled = 0
        chosen[-1] += block
        filled += size
    for each in chosen:
        yield from _unpadded(sending_order(each), math.inf)
