"""Decides which version each replica gets, and whether it may take traffic."""

from dataclasses import dataclass, replace

from weightsync.contract import GroupState, SourceOrder, VersionInfo
from weightsync.errors import Problem
from weightsync.operator.groups import Wants, is_fit, plan_groups
from weightsync.operator.pods import Marks, Pod, Record
from weightsync.operator.resource import VersionRef
from weightsync.operator.snapshot import Notes, Replica, Snapshot

_STRIKES, _FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 3, 60.0, 1800.0
# An engine that cannot reach a sender blocks for five minutes, and then serves again by itself.
_DIALLING_SECONDS = 330.0


@dataclass(frozen=True)
class Delivery:
    group: GroupState
    version: VersionInfo
    members: list[Replica]


@dataclass(frozen=True)
class Plan:
    target: VersionRef | None
    offered: VersionInfo | None  # the target, if the job holds it
    withheld: Problem | None  # why the target is not being sent for now
    source: SourceOrder
    wants: Wants
    notes: dict[str, Notes]
    marks: list[tuple[Pod, Marks]]
    close: list[GroupState]
    invite: list[GroupState]
    form: list[list[Replica]]
    deliver: list[Delivery]
    evict: list[Replica]


def decide(snapshot: Snapshot) -> Plan:
    target = _target(snapshot)
    served = _last_served(snapshot)
    offered, fallback = _held(snapshot, target), _held(snapshot, served)
    spec, current = snapshot.resource.spec, snapshot.resource.status.current
    refused: set[str] = set()
    if fallback is None and spec.pinned is None:  # then an earlier step is better than none
        refused = {
            stamp for each in snapshot.replicas if not each.certain for stamp in each.notes.refusals
        }
        fallback = snapshot.source.earlier if snapshot.source else None
    keep = {each.digest: each.name for each in (current, served, target) if each}
    source = SourceOrder(spec.source.path, spec.pinned, keep, sorted(refused))
    out_of_steps = (
        fallback is None and snapshot.source is not None and snapshot.source.order == source
    )
    withheld = _withheld(snapshot, target, offered) if fallback and fallback != offered else None
    first_choice = None if withheld else offered
    wants = {
        each.key: _wanted(snapshot, each, target, first_choice, fallback)
        for each in snapshot.replicas
    }
    grouping = plan_groups(snapshot, wants)
    invite, deliver = [], []
    for group, members in grouping.kept:
        invitation = snapshot.invitations.get(group.order.attempt)
        needs = {wants[each.key] for each in members}
        if group.phase == "Listening" and invitation and not invitation.sent:
            invite.append(group)
        joined = group.phase == "Ready" and (invitation is None or invitation.problems == {})
        if joined and len(needs) == 1 and (version := needs.pop()):
            deliver.append(Delivery(group, version, members))
    warm = {
        each.key for group, members in grouping.kept if group.phase == "Ready" for each in members
    }
    warm |= {key for key, group in snapshot.group_of.items() if group.phase == "Updating"}

    marks = [(pod, _stray_marks(snapshot, pod, target)) for pod in snapshot.strays]
    for replica in snapshot.replicas:
        gate, why = _gate(snapshot, replica)
        if why == "BootWeights" and served is None:
            unfit = refusal_of(replica, offered) is not None
            nothing_to_load = target is None or (unfit and out_of_steps)
            imminent = unfit or (replica.key in warm and replica.notes.failures == 0)
            gate, why = _first_gate(
                snapshot, replica, nothing_to_load=nothing_to_load, imminent=imminent
            )
        marks.append((replica.pod, Marks(replica.record, gate, why)))
    return Plan(
        target=target,
        offered=offered,
        withheld=withheld,
        source=source,
        wants=wants,
        notes={each.key: _notes(snapshot, each, wants, warm) for each in snapshot.replicas},
        marks=marks,
        close=grouping.close,
        invite=invite,
        form=grouping.form,
        deliver=deliver,
        evict=[
            each
            for each in snapshot.replicas
            if is_stuck(snapshot, each, for_good=True)
            and each.rollout.recovery == "Evict"
            and each.pod.controlled
        ],
    )


def refusal_of(replica: Replica, version: VersionInfo | None) -> Problem | None:
    return replica.notes.refusals.get(version.stamp) if version else None


def is_stuck(snapshot: Snapshot, replica: Replica, *, for_good: bool = False) -> bool:
    """Whether an update or a group that went wrong has left the engine unable to serve."""
    failed, problem = replica.record is not None and replica.record.failed, replica.notes.problem
    if failed and problem and problem.reason == "EngineNeedsRestart":
        return True
    since = replica.probe.silent_since
    patience = _DIALLING_SECONDS if for_good and not failed else snapshot.resource.spec.patience
    return (
        (failed or replica.notes.alone) and since is not None and snapshot.now - since >= patience
    )


def _withheld(
    snapshot: Snapshot, target: VersionRef | None, offered: VersionInfo | None
) -> Problem | None:
    """A target that keeps failing everywhere is rested, so that pods can serve the last one."""
    strikes, count = snapshot.strikes, len(snapshot.strikes.attempts)
    if not (offered and offered.stamp == strikes.stamp and strikes.problem and count >= _STRIKES):
        return None
    rest = min(_LONGEST_REST_SECONDS, _FIRST_REST_SECONDS * 2 ** min(count - _STRIKES, 10))
    if snapshot.now >= strikes.last_at + rest or any(
        each.serves(target) for each in snapshot.replicas
    ):
        return None
    message = f"{offered.name} failed to load {count} times: {strikes.problem.message}"
    return Problem(strikes.problem.reason, message)


def _stray_marks(snapshot: Snapshot, pod: Pod, target: VersionRef | None) -> Marks:
    """A pod that opts in but is in no rollout gets no updates. Its gate can still close."""
    running = [each.key for each in pod.containers.values() if each]
    for key in running:
        report = snapshot.group_of[key].last if key in snapshot.group_of else None
        if report and report.outcomes[key].result == "Failed":
            return Marks(Record(key, report.order.attempt, failed=True), False, "UpdateFailed")
    if pod.record and pod.record.container in running:
        return Marks(pod.record, None)
    return Marks(
        None, False if target and pod.gate and not snapshot.deleting else None, "BootWeights"
    )


def _target(snapshot: Snapshot) -> VersionRef | None:
    target, chosen = snapshot.resource.status.target, snapshot.source and snapshot.source.chosen
    if not chosen or (target and (target.name, target.digest) == (chosen.name, chosen.digest)):
        return target
    sequence = target.sequence + 1 if target else 1
    return VersionRef(name=chosen.name, digest=chosen.digest, sequence=sequence)


def _last_served(snapshot: Snapshot) -> VersionRef | Record | None:
    records = [each.record for each in snapshot.replicas if each.record and each.certain]
    return max(records, key=lambda r: r.attempt) if records else snapshot.resource.status.current


def _held(snapshot: Snapshot, version: VersionRef | Record | None) -> VersionInfo | None:
    if not (source := snapshot.source) or not version:
        return None
    for info in [source.chosen, *reversed(source.held)]:
        if info and (info.name, info.digest) == (version.name, version.digest):
            return info
    return None


def _wanted(
    snapshot: Snapshot,
    replica: Replica,
    target: VersionRef | None,
    offered: VersionInfo | None,
    fallback: VersionInfo | None,
) -> VersionInfo | None:
    if snapshot.deleting or snapshot.job.retiring:
        return None
    if not is_fit(replica, snapshot.now) or replica.serves(target):
        return None
    # A replica with no whole version takes what the others serve, if it cannot have the target.
    choices = [offered] if replica.certain else [offered, fallback]
    return next((each for each in choices if each and not refusal_of(replica, each)), None)


def _gate(snapshot: Snapshot, replica: Replica) -> tuple[bool | None, str]:
    if replica.container is None:
        return False, "NotRunning"
    if (replica.record and replica.record.failed) or is_stuck(snapshot, replica):
        return False, "UpdateFailed"
    if replica.record and replica.record.name:
        return True, "Updated"
    if snapshot.deleting:
        return None, ""  # its record may have been cleaned up already
    return False, "BootWeights"


def _first_gate(
    snapshot: Snapshot, replica: Replica, *, nothing_to_load: bool, imminent: bool
) -> tuple[bool | None, str]:
    """While no replica has ever taken a version, boot weights may be the newest that there are."""
    # Whoever pins a version says that it exists, even if we cannot find it.
    if nothing_to_load and not snapshot.looking and snapshot.resource.spec.pinned is None:
        return True, "NoVersionYet"
    # A pod that serves them goes on until its first update pauses it, or is refused.
    if replica.pod.gate and (nothing_to_load or imminent or snapshot.looking):
        return None, ""
    return False, "BootWeights"


def _notes(snapshot: Snapshot, replica: Replica, wants: Wants, warm: set[str]) -> Notes:
    notes = replica.notes
    waiting = wants[replica.key] is not None and replica.key not in snapshot.group_of
    notes = replace(notes, waiting_since=(notes.waiting_since or snapshot.now) if waiting else None)
    healthy = replica.certain or replica.record is None
    if replica.key in warm and healthy and is_fit(replica, snapshot.now) and not wants[replica.key]:
        return replace(notes, failures=0, problem=None, alone=False)
    return notes
