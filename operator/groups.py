"""Decides which replicas share a process group.

Forming a group blocks its engines, so a healthy group is left alone and joiners get a new one.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from weightsync import podhttp, units
from weightsync.contract import GroupOrder, GroupState, Member, VersionInfo
from weightsync.operator.snapshot import Replica, Snapshot

# How long a replica that needs weights waits for others that are starting, to share a broadcast.
GATHER_SECONDS = 10.0


@dataclass(frozen=True)
class Want:
    version: VersionInfo
    base: VersionInfo | None = None  # for an adapter, if the replica lacks it
    load: bool = True  # if not, a Relay pod serves it already, and only lacks a staged copy


Wants = Mapping[str, Want | None]  # by replica key


@dataclass(frozen=True)
class Grouping:
    close: list[GroupState]
    kept: list[tuple[GroupState, list[Replica]]]
    form: list[list[Replica]]


def is_fit(replica: Replica, now: float) -> bool:
    probe = replica.probe
    return probe.facts is not None and probe.problem is None and now >= replica.notes.retry_at


def member_of(replica: Replica) -> Member:
    assert replica.container and replica.probe.facts
    url = podhttp.base_url(replica.container.ip, replica.rollout.engine_port)
    return Member(
        replica.key, replica.pod.name, url, replica.probe.facts.world_size, replica.api_key
    )


def host_of(snapshot: Snapshot, members: list[Replica]) -> str:
    host = members[0].container if members[0].rollout.hosts_its_group else snapshot.job.trainer
    assert host
    return host.ip


def order_for(snapshot: Snapshot, members: list[Replica], attempt: int, port: int) -> GroupOrder:
    rollout, facts = members[0].rollout, members[0].probe.facts
    assert facts
    return GroupOrder(
        attempt=attempt,
        engine=rollout.engine,
        host=host_of(snapshot, members),
        port=port,
        members=[member_of(replica) for replica in members],
        packing=facts.packing,
        bucket_bytes=units.bucket_bytes(rollout.transfer.bucket_size),
        join_seconds=snapshot.resource.spec.patience,
        backend=rollout.transfer.backend,
        environment=facts.sender_environment,
    )


def plan_groups(snapshot: Snapshot, wants: Wants, held: Collection[str] = ()) -> Grouping:
    """Replicas in `held` stay in the groups that they have, and get no new one."""
    by_key = {replica.key: replica for replica in snapshot.replicas}
    close, kept = [], []
    for group in snapshot.groups:
        members = [by_key[each.key] for each in group.order.members if each.key in by_key]
        if group.phase in ("Updating", "Closing") or (
            group.phase == "Ready" and any(each.key in held for each in members)
        ):
            continue
        if _must_close(snapshot, group, members, wants):
            close.append(group)
        else:
            kept.append((group, members))
    scraps = _scraps(snapshot, kept)
    kept = [(group, members) for group, members in kept if group not in scraps]
    idle = snapshot.deleting or snapshot.job.retiring or snapshot.job.state is None
    return Grouping(
        close + scraps, kept, [] if idle else _new_groups(snapshot, wants, close + scraps, held)
    )


def _must_close(
    snapshot: Snapshot, group: GroupState, members: list[Replica], wants: Wants
) -> bool:
    invitation = snapshot.invitations.get(group.order.attempt)
    if group.phase == "Broken" or (invitation and invitation.problems):
        return True
    if invitation and invitation.sent and invitation.problems is None:
        return False  # engines are dialling the sender, and would block if it went away
    if snapshot.deleting or len(members) < len(group.order.members):
        return True
    if any(each.rollout.relays for each in members):
        return True
    if group.phase != "Ready":
        # An earlier operator may have invited the engines, and a second invitation would hang them.
        return invitation is None
    transfer = members[0].rollout.transfer
    known = [each for each in members if each.probe.facts]
    return (
        len({each.rollout.name for each in members}) > 1
        or len(members) > members[0].rollout.group_limit
        or group.order.bucket_bytes != units.bucket_bytes(transfer.bucket_size)
        or group.order.backend != transfer.backend
        or any(member_of(each) not in group.order.members for each in known)
        # A broadcast reaches every member, so those that need nothing would be paused for nothing.
        or (not any(map(_is_unheard, members)) and len({wants[each.key] for each in members}) > 1)
    )


def _is_unheard(replica: Replica) -> bool:
    return replica.probe.facts is None and replica.probe.problem is None


def _scraps(snapshot: Snapshot, kept: list[tuple[GroupState, list[Replica]]]) -> list[GroupState]:
    """Each group costs a copy of the model on the wire, so joiners' groups may not pile up."""
    alike = defaultdict(list)
    for group, members in kept:
        settled = all(not each.notes.alone and each.notes.failures == 0 for each in members)
        in_step = all(each.serves(snapshot.resource.status.target) for each in members)
        if group.phase == "Ready" and settled and (in_step or not snapshot.resource.status.target):
            limit = members[0].rollout.group_limit
            wire = group.order.packing, str(group.order.environment)
            alike[members[0].rollout.name, wire, limit].append(group)
    scraps = []
    for (_, _, limit), groups in alike.items():
        fewest = math.ceil(sum(len(group.order.members) for group in groups) / limit)
        if len(groups) > fewest + 1:
            partial = [group for group in groups if len(group.order.members) < limit]
            scraps += sorted(partial, key=lambda group: -len(group.order.members))[1:]
    return scraps


def _new_groups(
    snapshot: Snapshot, wants: Wants, closing: list[GroupState], held: Collection[str]
) -> list[list[Replica]]:
    pools = defaultdict(list)
    awaited = set()  # rollouts with a replica that will soon need a group too
    for replica in snapshot.replicas:
        group = snapshot.group_of.get(replica.key)
        if replica.rollout.relays or snapshot.is_relaying(replica):
            continue
        if replica.key in held or (group and group.phase != "Closing" and group not in closing):
            continue
        if (
            not group
            and replica.probe.facts
            and replica.probe.pulse
            and is_fit(replica, snapshot.now)
        ):
            alone = replica.key if replica.notes.alone else None
            wire = replica.probe.facts.packing, str(replica.probe.facts.sender_environment)
            pools[replica.rollout.name, wire, wants[replica.key], alone].append(replica)
        elif not replica.probe.problem or replica.probe.problem.reason == "EngineStarting":
            awaited.add(replica.rollout.name)
    groups = []
    for (rollout, _, wanted, alone), pool in pools.items():
        limit = pool[0].rollout.group_limit
        waited = max(snapshot.now - (each.notes.waiting_since or snapshot.now) for each in pool)
        overdue = wanted is not None and waited >= GATHER_SECONDS
        for start in range(0, len(pool), limit):
            members = pool[start : start + limit]
            if len(members) == limit or alone or overdue or rollout not in awaited:
                groups.append(members)
    return groups
