"""The geometry of shards: boxes within a row-major tensor."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Index = tuple[int, ...]


class Box(NamedTuple):
    starts: Index
    sizes: Index

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    @property
    def stops(self) -> Index:
        return tuple(map(sum, zip(self.starts, self.sizes, strict=True)))

    def cut(self, axis: int, start: int, size: int) -> "Box":
        return Box(with_item(self.starts, axis, start), with_item(self.sizes, axis, size))

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.starts, other.starts))
        stops = map(min, self.stops, other.stops)
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        edges = zip(self.starts, self.stops, outer.starts, strict=True)
        return tuple(slice(start - origin, stop - origin) for start, stop, origin in edges)


def with_item(index: Index, axis: int, value: int) -> Index:
    return (*index[:axis], value, *index[axis + 1 :])


def strides_of(shape: Sequence[int]) -> Index:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def boxes_of_range(shape: Index, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that make up these elements of the flattened tensor, in order."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, skipped = divmod(start, row)
        if not skipped and (rows := (stop - start) // row):
            yield Box.whole(shape).cut(0, index, rows)
            start += rows * row
        else:
            end = min(row, stop - index * row)
            for inner in boxes_of_range(shape[1:], skipped, end):
                yield Box((index, *inner.starts), (1, *inner.sizes))
            start = index * row + end


def tile(boxes: Sequence[Box], shape: Index) -> bool:
    """Whether each element lies in exactly one box, and no box reaches outside.

    That is so just if the boxes' signed corners cancel out the whole's, which takes linear time.
    """
    whole, filled = Box.whole(shape), [box for box in boxes if box.elements]
    if not (whole.elements and filled):
        return not (whole.elements or filled)
    split = [
        axis
        for axis, size in enumerate(shape)
        if any((box.starts[axis], box.sizes[axis]) != (0, size) for box in filled)
    ]
    corners: Counter[Index] = Counter()
    for box, weight in [(whole, -1), *((box, 1) for box in filled)]:
        for far in itertools.product((0, 1), repeat=len(split)):
            corner = (box.starts[a] + f * box.sizes[a] for a, f in zip(split, far, strict=True))
            corners[tuple(corner)] += weight * (-1) ** sum(far)
    return not any(corners.values())
