"""Decides which Relay pods are ordered to get which version, and from whom."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from weightsync import units
from weightsync.contract import JobAddress, RelayOrder, RelayState, Route, UpdateOrder, VersionInfo
from weightsync.operator.fanout import Rank, Site, fan_out
from weightsync.operator.groups import Want, Wants, member_of
from weightsync.operator.snapshot import Helper, Replica, Snapshot
from weightsync.operator.versions import Versions, needed_by_stragglers

_SOURCE = Site("source")
_GATHER_SECONDS = 3.0  # for jobs that are starting, so that whole copies share one tree


@dataclass(frozen=True)
class Wave:
    """Pods that have the same bytes and need the same, so that each can pass on what it gets."""

    want: Want
    members: list[Replica]
    routes: dict[str, list[Route]]


def plan_waves(snapshot: Snapshot, wants: Wants, held_back: Collection[str]) -> list[Wave]:
    cohorts: dict[tuple[Want, VersionInfo | None], list[Replica]] = defaultdict(list)
    starting = False
    for replica in snapshot.replicas:
        want, state = wants[replica.key], snapshot.relay_of(replica.key)
        if not (replica.rollout.relays and want) or replica.key in held_back:
            continue
        starting |= not (state or snapshot.helpers.get(replica.key, Helper()).problem)
        if state and not state.getting and replica.key not in snapshot.group_of:
            cohorts[want, _start_of(state, want.version)].append(replica)
    waves: list[Wave] = []
    # Pods that need only a delta go first, and so can feed those that need everything.
    for (want, start), members in sorted(cohorts.items(), key=lambda item: item[0][1] is None):
        waited = max(snapshot.now - (each.notes.waiting_since or snapshot.now) for each in members)
        if start or not starting or waited >= _GATHER_SECONDS:
            waves.append(Wave(want, members, _routes(snapshot, want, start, members, waves)))
    return waves


def _start_of(state: RelayState, version: VersionInfo) -> VersionInfo | None:
    alike = [each for each in state.held if each.adapter == version.adapter]
    return version if version in alike else next(reversed(alike), None)


def _routes(
    snapshot: Snapshot,
    want: Want,
    start: VersionInfo | None,
    members: list[Replica],
    earlier: list[Wave],
) -> dict[str, list[Route]]:
    def rank(held: Collection[VersionInfo], order: int) -> Rank:
        """`order` is 0 for a peer that has the version, and above that the lower the better."""
        return want.base not in (None, *held), start not in (None, *held), order

    taking = {each.key for each in members}
    just_ordered = {each.key: wave.want for wave in earlier for each in wave.members}
    addresses = {key: each.address for key, each in snapshot.helpers.items() if each.address}
    feeders: dict[Site, Rank] = {}
    for replica in snapshot.replicas:
        if replica.key in taking or not (state := snapshot.relay_of(replica.key)):
            continue
        coming = just_ordered.get(replica.key) or state.getting
        if want.version in state.held:
            feeders[_site(snapshot, replica)] = rank(state.held, 0)
        elif coming and coming.version == want.version:
            # The last to be ordered is the least likely to have children already.
            age = snapshot.resource.status.attempt - state.getting.attempt if state.getting else 0
            held = [*state.held, *filter(None, [coming.base])]
            feeders[_site(snapshot, replica)] = rank(held, 1 + max(0, age))
    if (source := snapshot.source) and snapshot.job.address and want.version in source.held:
        feeders[_SOURCE], addresses[_SOURCE.key] = rank(source.held, 1 << 30), snapshot.job.address
    sites = [_site(snapshot, each) for each in members]
    paths = fan_out(sites, feeders, [_SOURCE.key] if _SOURCE in feeders else [])
    for_peers: dict[str, JobAddress] = {key: each.for_peers() for key, each in addresses.items()}
    return {
        key: [Route([for_peers[parent] for parent in path.parents], path.depth) for path in own]
        for key, own in paths.items()
    }


def _site(snapshot: Snapshot, replica: Replica) -> Site:
    return Site(replica.key, replica.pod.node, snapshot.zones.get(replica.pod.node, ""))


def orders_for(
    snapshot: Snapshot, versions: Versions, wave: Wave, update: UpdateOrder
) -> list[RelayOrder]:
    """`update` is what the wave's pods have in common."""
    keep = [each.stamp for each in needed_by_stragglers(snapshot)]
    beneath = versions.wholes.get(versions.bases.get(wave.want.version.stamp, ""))
    orders = []
    for replica in wave.members:
        rollout, own = replica.rollout, snapshot.helpers[replica.key].address
        stagers = {replica.key: own} if own and replica.loads_adapters_from_path else {}
        orders.append(
            RelayOrder(
                update=replace(update, in_flight=rollout.in_flight, stagers=stagers),
                engine=rollout.engine,
                member=member_of(replica),
                routes=wave.routes[replica.key],
                retain=snapshot.resource.spec.source.retain,
                bucket_bytes=units.bucket_bytes(rollout.transfer.bucket_size),
                keep=keep,
                beneath=beneath,
                load=wave.want.load,
                staging_dir=rollout.transfer.staging_dir or None,
            )
        )
    return orders
