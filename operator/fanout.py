"""Arranges the pods that need a version into trees.

There are two stripes, each with half of the bytes and a binary tree of machines. One tree is the
other reversed, so a machine has children in only one: it sends one copy in all, as the source does,
and depth grows with the logarithm of the fleet. Each stripe enters a machine or a zone once.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_ANCESTORS, _FEEDERS = 4, 3  # that a pod may fall back on, before the last feeder


@dataclass(frozen=True)
class Site:
    key: str
    node: str = ""
    zone: str = ""


@dataclass(frozen=True)
class Path:
    parents: list[str]
    depth: int


Rank = tuple[int, ...]  # of a feeder: the lowest is the best


def fan_out(
    takers: Sequence[Site], feeders: Mapping[Site, Rank], last_resort: Sequence[str] = ()
) -> dict[str, list[Path]]:
    """Each taker's path for each stripe. Feeders hold the version, or will without the takers."""
    zones: dict[str, dict[str, list[Site]]] = defaultdict(lambda: defaultdict(list))
    for site in takers:
        zones[site.zone][site.node or site.key].append(site)
    paths: dict[str, list[Path]] = defaultdict(list)
    for stripe, direction in enumerate((1, -1)):
        above: list[str] = []  # the way up from the last zone's entry
        for nodes in zones.values():
            machines = [pods[::direction] for pods in nodes.values()][::direction]
            entry = machines[0][0]
            roots = sorted(feeders, key=lambda each: _cost(each, feeders[each], entry, stripe))
            tail = [*(each.key for each in roots[:_FEEDERS]), *last_resort]
            is_fed_locally = roots and entry.zone and roots[0].zone == entry.zone
            ancestors = [[] if is_fed_locally else above]
            for place in range(1, len(machines)):
                ancestors.append([machines[place // 2][0].key, *ancestors[place // 2]])
            for (head, *others), over in zip(machines, ancestors, strict=True):
                for site, way_up in [(head, over), *((each, [head.key, *over]) for each in others)]:
                    parents = [*dict.fromkeys([*way_up[:_ANCESTORS], *tail])]
                    paths[site.key].append(Path(parents, len(way_up)))
            above = [entry.key, *ancestors[0]]
    return paths


def _cost(feeder: Site, rank: Rank, entry: Site, stripe: int) -> tuple[Rank, bool, bool, int]:
    spread = zlib.crc32(f"{entry.key} {stripe} {feeder.key}".encode())
    return rank, feeder.zone != entry.zone, feeder.node != entry.node, spread
