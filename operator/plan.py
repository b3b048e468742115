"""Puts one pass's decisions together: versions, groups, gates and helpers."""

from dataclasses import dataclass, replace
from functools import cached_property

from weightsync.contract import GroupState, JobAddress, VersionInfo
from weightsync.operator.gates import must_evict, replica_marks, stray_marks
from weightsync.operator.groups import Want, Wants, is_fit, plan_groups
from weightsync.operator.pods import Container, Marks, Pod
from weightsync.operator.relay import Wave, plan_waves
from weightsync.operator.seed import flags_for, held_back, seeds_in_use
from weightsync.operator.snapshot import Helper, Notes, Replica, Snapshot
from weightsync.operator.versions import Versions, choose_versions, wanted_by

DRAIN_SECONDS = 2.0  # for Services and routers to notice that a pod is not ready


@dataclass(frozen=True)
class Delivery:
    group: GroupState
    want: Want
    members: list[Replica]
    stagers: dict[str, JobAddress]


@dataclass(frozen=True)
class Plan:
    versions: Versions
    wants: Wants
    notes: dict[str, Notes]
    marks: list[tuple[Pod, Marks]]
    close: list[GroupState]
    invite: list[GroupState]
    form: list[list[Replica]]
    deliver: list[Delivery]
    waves: list[Wave]
    evict: list[Replica]
    drained: list[int]  # the attempts of updates that may begin
    seed_flags: list[tuple[Pod, str]]
    helpers: list[Container]  # where a job must run now
    spare_helpers: set[str]  # where one that runs holds versions, an adapter's files, or parts

    @cached_property
    def ordered(self) -> dict[str, VersionInfo]:
        """What this pass has engines load, by replica key."""
        sent: list[Delivery | Wave] = [*self.deliver, *(e for e in self.waves if e.want.load)]
        return {member.key: each.want.version for each in sent for member in each.members}


def decide(snapshot: Snapshot) -> Plan:
    versions = choose_versions(snapshot)
    wants = {each.key: wanted_by(snapshot, versions, each) for each in snapshot.replicas}
    grouping = plan_groups(snapshot, wants, held := held_back(snapshot))
    staging = {each.key for each in snapshot.replicas if _stages(each, wants[each.key])}
    invite, deliver = [], []
    warm = {key for key, group in snapshot.group_of.items() if group.phase == "Updating"}
    relaying = {
        each.key
        for each in snapshot.replicas
        if (each.rollout.relays and each.probe.facts and not snapshot.deleting)
        or snapshot.is_relaying(each)
    }
    warm |= {key for key in relaying if not snapshot.helpers.get(key, Helper()).problem}
    for group, members in grouping.kept:
        invitation = snapshot.invitations.get(group.order.attempt)
        if group.phase == "Listening" and invitation and not invitation.sent:
            invite.append(group)
        elif group.phase == "Ready":
            warm |= {each.key for each in members}
            needs = {wants[each.key] for each in members}
            joined = invitation is None or invitation.problems == {}
            keys = staging.intersection(each.key for each in members)
            stagers = {k: at for k in keys if (at := snapshot.helpers.get(k, Helper()).address)}
            if joined and len(needs) == 1 and (want := needs.pop()) and len(stagers) == len(keys):
                deliver.append(Delivery(group, want, members, stagers))
    marks = [(pod, stray_marks(snapshot, pod, versions.target)) for pod in snapshot.strays]
    marks += [
        (each.pod, replica_marks(snapshot, versions, each, warm=each.key in warm))
        for each in snapshot.replicas
    ]
    notes = {each.key: _notes(snapshot, each, wants, warm) for each in snapshot.replicas}
    helped, peers = staging | relaying | seeds_in_use(snapshot), snapshot.job.peers
    return Plan(
        versions=versions,
        wants=wants,
        notes=notes,
        marks=marks,
        close=grouping.close,
        invite=invite,
        form=grouping.form,
        deliver=deliver,
        waves=plan_waves(snapshot, wants, held),
        evict=[each for each in snapshot.replicas if must_evict(snapshot, each)],
        drained=[
            group.running.attempt
            for group in snapshot.groups
            if group.running and group.drain == "Asked" and _is_drained(snapshot, group)
        ],
        seed_flags=[
            (each.pod, flags)
            for each in snapshot.replicas
            if (flags := flags_for(snapshot, each)) and flags != each.pod.seed_flags
        ],
        helpers=[
            *(e.container for e in snapshot.replicas if e.container and e.key in helped),
            # An outdated sender may still be reading from its outdated peers.
            *(
                peers
                if snapshot.job.state and not (snapshot.job.retiring or snapshot.deleting)
                else ()
            ),
        ],
        spare_helpers={each.key for each in peers}
        | {
            each.key
            for each in snapshot.replicas
            if each.rollout.relays
            or (
                each.loads_adapters_from_path
                and ((each.record and each.record.adapter) or snapshot.is_updating(each))
            )
        },
    )


def _stages(replica: Replica, want: Want | None) -> bool:
    return want is not None and want.version.adapter and replica.loads_adapters_from_path


def _is_drained(snapshot: Snapshot, group: GroupState) -> bool:
    members = [each for each in snapshot.replicas if snapshot.group_of.get(each.key) is group]
    closed = [each.notes.closed_since if not each.pod.gate else None for each in members]
    return bool(members) and all(
        since is not None and snapshot.now - since >= DRAIN_SECONDS for since in closed
    )


def _notes(snapshot: Snapshot, replica: Replica, wants: Wants, warm: set[str]) -> Notes:
    notes = replica.notes
    waiting = wants[replica.key] is not None and replica.key not in snapshot.group_of
    waiting = waiting and not snapshot.is_relaying(replica)
    notes = replace(notes, waiting_since=(notes.waiting_since or snapshot.now) if waiting else None)
    closed_since = None if replica.pod.gate else notes.closed_since or snapshot.now
    notes = replace(notes, closed_since=closed_since)
    healthy = replica.certain or replica.record is None
    if replica.key in warm and healthy and is_fit(replica, snapshot.now) and not wants[replica.key]:
        return replace(notes, failures=0, problem=None, alone=False)
    return notes
