"""A tensor whose bytes lie in chunks of files, and are put together as they are read."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from weightsync.boxes import Box, Index, boxes_of_range, strides_of
from weightsync.files import Readable
from weightsync.manifest import ITEM_SIZES, TensorSpec

BLOCK_BYTES = 4 << 20
_SMALL_READ_BYTES = 32 << 10  # below this, another call costs more than unwanted bytes do


@dataclass(frozen=True)
class Chunk:
    box: Box
    file: Readable
    offset: int  # of its first element
    strides: Index  # in bytes

    def part(self, box: Box) -> "Chunk":
        steps = zip(box.starts, self.box.starts, self.strides, strict=True)
        skipped = sum((inner - outer) * stride for inner, outer, stride in steps)
        return Chunk(box, self.file, self.offset + skipped, self.strides)

    def span(self, item_size: int) -> int:
        steps = zip(self.box.sizes, self.strides, strict=True)
        return item_size + sum((size - 1) * stride for size, stride in steps)

    def is_packed(self, item_size: int) -> bool:
        steps = zip(self.box.sizes, self.strides, strides_of(self.box.sizes), strict=True)
        return all(size == 1 or stride == packed * item_size for size, stride, packed in steps)


@dataclass(frozen=True)
class StoredTensor:
    spec: TensorSpec
    chunks: tuple[Chunk, ...]  # they tile it
    known_sha256: str | None = None

    @classmethod
    def at(
        cls, spec: TensorSpec, file: Readable, offset: int, strides: Index | None = None
    ) -> "StoredTensor":
        """`strides` count elements, as torch's do."""
        steps = tuple(ITEM_SIZES[spec.dtype] * each for each in strides or strides_of(spec.shape))
        return cls(spec, (Chunk(Box.whole(spec.shape), file, offset, steps),))

    def named(self, name: str) -> "StoredTensor":
        return replace(self, spec=replace(self.spec, name=name))

    @cached_property
    def run(self) -> Chunk | None:
        """Its one chunk, if its bytes lie there in order."""
        packed = len(self.chunks) == 1 and self.chunks[0].is_packed(ITEM_SIZES[self.spec.dtype])
        return self.chunks[0] if packed else None

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        """`start` and the buffer's size are in bytes, and hold whole elements."""
        if self.run:
            self.run.file.read_into(buffer, self.run.offset + start)
            return
        elements = np.frombuffer(buffer, f"u{ITEM_SIZES[self.spec.dtype]}")
        first = start // elements.itemsize
        for box in boxes_of_range(self.spec.shape, first, first + elements.size):
            target, elements = elements[: box.elements].reshape(box.sizes), elements[box.elements :]
            for chunk in self.chunks:
                if shared := chunk.box.overlap(box):
                    _read(chunk.part(shared), target[shared.within(box)])

    def blocks(self, start: int, stop: int, size: int = BLOCK_BYTES) -> Iterator[memoryview]:
        """Yields a range of bytes. Each block is overwritten by the next."""
        buffer = memoryview(bytearray(min(size, stop - start)))
        for position in range(start, stop, size):
            block = buffer[: min(size, stop - position)]
            self.read_into(block, position)
            yield block

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for block in () if self.known_sha256 else self.blocks(0, self.spec.nbytes):
            digest.update(block)
        return self.known_sha256 or digest.hexdigest()


def _read(chunk: Chunk, target: "np.ndarray[Any, Any]") -> None:
    span = chunk.span(target.itemsize)
    if target.flags.c_contiguous and chunk.is_packed(target.itemsize):
        chunk.file.read_into(target.data.cast("B"), chunk.offset)
    elif span <= max(_SMALL_READ_BYTES, min(BLOCK_BYTES, 4 * target.nbytes)):
        scratch = np.empty(span, np.uint8)
        chunk.file.read_into(scratch.data, chunk.offset)
        target[...] = np.ndarray(target.shape, target.dtype, scratch, strides=chunk.strides)
    else:
        box = chunk.box
        axis = max(range(target.ndim), key=lambda each: (box.sizes[each] > 1, chunk.strides[each]))
        start, size = box.starts[axis], box.sizes[axis]
        for half in (
            box.cut(axis, start, size // 2),
            box.cut(axis, start + size // 2, size - size // 2),
        ):
            _read(chunk.part(half), target[half.within(box)])
