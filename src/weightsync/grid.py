"""A rank's place among a trainer's ranks, and whether some ranks make up the whole grid."""

import itertools
import math
from collections.abc import Iterator, Sequence

Place = dict[str, list[int]]  # by axis, a rank and a size
AXES = ("tensor", "pipeline", "data", "context")
# These divide up the same ranks once more, within each pipeline stage.
EXPERT_AXES = ("expert", "expert_tensor")
MAX_RANKS = 16384


def size_of(place: Place, axes: Sequence[str] = AXES) -> int:
    return math.prod(place[axis][1] for axis in axes if axis in place)


def fault_of(place: Place) -> str | None:
    for axis, pair in place.items():
        if axis not in AXES + EXPERT_AXES:
            return f"{axis!r} is not one of {', '.join(AXES + EXPERT_AXES)}"
        if len(pair) != 2 or not 0 <= pair[0] < pair[1]:
            return f"{axis} is {tuple(pair)}, but must be (rank, size) with 0 <= rank < size"
    if max(size_of(place), size_of(place, ("pipeline", *EXPERT_AXES))) > MAX_RANKS:
        return f"the grid has over {MAX_RANKS} ranks"
    return None


def sizes_of(place: Place) -> dict[str, int]:
    return {axis: size for axis, (_, size) in sorted(place.items()) if size > 1}


def in_words(place: Place) -> str:
    words = [f"{axis} rank {rank} of {size}" for axis, (rank, size) in place.items() if size > 1]
    return " with ".join(words) or "the only rank"


def missing_from(places: Sequence[Place], axes: Sequence[str] = AXES) -> list[str]:
    """The places must agree in their sizes."""
    sizes = sizes_of(places[0])

    def absent(among: Sequence[str]) -> Iterator[str]:
        used = [axis for axis in among if axis in sizes]
        present = {tuple(place[axis][0] for axis in used) for place in places}
        for ranks in itertools.product(*(range(sizes[axis]) for axis in used)):
            if ranks not in present:
                yield in_words({a: [r, sizes[a]] for a, r in zip(used, ranks, strict=True)})

    return [*absent(axes)] or [*absent(("pipeline", *EXPERT_AXES))]
