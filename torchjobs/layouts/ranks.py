"""What one rank of a parallel trainer holds, whether it saved that or published it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from weightsync.grid import Place
from weightsync.store import Shard
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts.merging import Merger, invalid


@dataclass(frozen=True)
class Rank:
    owner: str
    place: Place
    tensors: Mapping[str, StoredTensor]

    def on(self, axis: str) -> list[int]:
        return self.place.get(axis, [0, 1])

    def split_of(self, name: str) -> list[int]:
        """Experts can have a tensor-parallel size of their own."""
        own = ".experts." in name and "expert_tensor" in self.place
        return self.on("expert_tensor" if own else "tensor")


def by_tensor_rank(
    held: Iterable[tuple[Rank, str, StoredTensor]], merger: Merger
) -> dict[str, list[Shard]]:
    """For each name, one copy of each tensor rank's shard."""
    found: dict[str, dict[int, list[Shard]]] = defaultdict(lambda: defaultdict(list))
    sizes = {}
    for rank, name, tensor in held:
        index, sizes[name] = rank.split_of(name)
        found[name][index].append(Shard(rank.owner, tensor.named(name)))
    for name, copies in found.items():
        if len(copies) < sizes[name]:
            missing = next(index for index in range(sizes[name]) if index not in copies)
            raise invalid(f"tensor rank {missing} of {sizes[name]} has no {name}")
    return {
        name: [Shard(each[0].owner, merger.one_of(each)) for _, each in sorted(copies.items())]
        for name, copies in found.items()
    }
