"""Puts one pass's decisions together: versions, groups and gates."""

from dataclasses import dataclass, replace

from weightsync.contract import GroupState, VersionInfo
from weightsync.operator.gates import must_evict, replica_marks, stray_marks
from weightsync.operator.groups import Wants, is_fit, plan_groups
from weightsync.operator.pods import Marks, Pod
from weightsync.operator.snapshot import Notes, Replica, Snapshot
from weightsync.operator.versions import Versions, choose_versions, wanted_by


@dataclass(frozen=True)
class Delivery:
    group: GroupState
    version: VersionInfo
    members: list[Replica]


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
    evict: list[Replica]


def decide(snapshot: Snapshot) -> Plan:
    versions = choose_versions(snapshot)
    wants = {each.key: wanted_by(snapshot, versions, each) for each in snapshot.replicas}
    grouping = plan_groups(snapshot, wants)
    invite, deliver = [], []
    warm = {key for key, group in snapshot.group_of.items() if group.phase == "Updating"}
    for group, members in grouping.kept:
        invitation = snapshot.invitations.get(group.order.attempt)
        if group.phase == "Listening" and invitation and not invitation.sent:
            invite.append(group)
        elif group.phase == "Ready":
            warm |= {each.key for each in members}
            needs = {wants[each.key] for each in members}
            joined = invitation is None or invitation.problems == {}
            if joined and len(needs) == 1 and (version := needs.pop()):
                deliver.append(Delivery(group, version, members))
    marks = [(pod, stray_marks(snapshot, pod, versions.target)) for pod in snapshot.strays]
    marks += [
        (each.pod, replica_marks(snapshot, versions, each, warm=each.key in warm))
        for each in snapshot.replicas
    ]
    return Plan(
        versions=versions,
        wants=wants,
        notes={each.key: _notes(snapshot, each, wants, warm) for each in snapshot.replicas},
        marks=marks,
        close=grouping.close,
        invite=invite,
        form=grouping.form,
        deliver=deliver,
        evict=[each for each in snapshot.replicas if must_evict(snapshot, each)],
    )


def _notes(snapshot: Snapshot, replica: Replica, wants: Wants, warm: set[str]) -> Notes:
    notes = replica.notes
    waiting = wants[replica.key] is not None and replica.key not in snapshot.group_of
    notes = replace(notes, waiting_since=(notes.waiting_since or snapshot.now) if waiting else None)
    healthy = replica.certain or replica.record is None
    if replica.key in warm and healthy and is_fit(replica, snapshot.now) and not wants[replica.key]:
        return replace(notes, failures=0, problem=None, alone=False)
    return notes
