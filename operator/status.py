"""Describes a pass as the resource's status."""

from typing import Literal

from weightsync.contract import UpdateReport
from weightsync.errors import Problem, some_of
from weightsync.operator.plan import Plan, is_stuck, refusal_of
from weightsync.operator.resource import (
    Condition,
    GroupLease,
    JobLease,
    Lagging,
    PastUpdate,
    Phase,
    Status,
)
from weightsync.operator.snapshot import Replica, Snapshot

_MAX_LAGGING, _MAX_HISTORY = 20, 10
_NEEDS_A_PERSON = {
    "DeploymentRejected",
    "EngineMisconfigured",
    "EngineNeedsRestart",
    "EngineUnsupported",
    "InvalidSpec",
    "JobLaunchFailed",
    "NoFreePort",
    "VersionRefused",
    "VersionUnavailable",
}
# These are often applied a moment after the resource, and GitOps tools take Stalled for a failure.
_MAY_FOLLOW, _GRACE_SECONDS = {"NoPodsMatch", "PodsNotOptedIn", "SecretUnavailable"}, 30
_STALLING_FAILURES = 3
_Verdict = tuple[Literal["Ready", "Reconciling", "Stalled"], str, str]


def next_status(
    snapshot: Snapshot, plan: Plan, attempt: int, job: JobLease | None, groups: list[GroupLease]
) -> Status:
    before, replicas = snapshot.resource.status, snapshot.replicas
    updated = sum(_is_updated(snapshot, plan, replica) for replica in replicas)
    lagging = [entry for replica in replicas if (entry := _lagging(snapshot, plan, replica))]
    lagging.sort(key=lambda entry: (entry.reason in (None, "EngineStarting"), entry.pod))
    state, reason, message = _verdict(snapshot, plan, updated, lagging)
    conditions = [
        _condition(
            snapshot, kind, kind == state, reason, message if kind in ("Ready", state) else ""
        )
        for kind in ("Ready", "Reconciling", "Stalled")
    ]
    reports = {each.attempt: each for each in before.history}
    reports |= {g.last.order.attempt: _past_update(g.last) for g in snapshot.groups if g.last}
    return Status(
        observed_generation=snapshot.resource.metadata.generation,
        target=plan.target,
        current=plan.target if replicas and updated == len(replicas) else before.current,
        replicas=len(replicas),
        updated_replicas=updated,
        lagging=lagging[:_MAX_LAGGING],
        history=[reports[key] for key in sorted(reports)[-_MAX_HISTORY:]],
        attempt=attempt,
        job=job,
        groups=groups,
        conditions=[*conditions, _source_condition(snapshot)],
    )


def _is_updated(snapshot: Snapshot, plan: Plan, replica: Replica) -> bool:
    # After a rollback in mid-update, the record names the target while the engine loads another.
    changing = snapshot.is_updating(replica)
    since = replica.probe.silent_since
    silent = since is not None and snapshot.now - since >= _GRACE_SECONDS
    return replica.serves(plan.target) and not (changing or silent or is_stuck(snapshot, replica))


def _verdict(snapshot: Snapshot, plan: Plan, updated: int, lagging: list[Lagging]) -> _Verdict:
    resource, target, total = snapshot.resource, plan.target, len(snapshot.replicas)
    if snapshot.deleting:
        return "Reconciling", "Deleting", "waiting for updates to end and groups to close"
    on_target = target is not None and resource.spec.pinned in (None, target.name)
    asked_for = sum(r.deployment.replicas or 0 for r in resource.spec.rollouts if r.deployment)
    ready = resource.status.condition("Ready")
    # An operator that has just restarted has no reason to doubt what it found before.
    was_ready = (
        ready
        and ready.status == "True"
        and ready.observed_generation == resource.metadata.generation
    )
    source_problem = _source_problem(snapshot)
    # An edit that points at nothing must not pass for a success, whatever pods serve.
    unproven = snapshot.looking or (
        source_problem and source_problem.reason in ("CheckpointMissing", "InvalidSpec")
    )
    settled = on_target and updated == total >= asked_for and (was_ready or not unproven)
    if target and settled and not snapshot.problems:
        caveat = f"; but {source_problem.message}" if source_problem else ""
        return "Ready", "Synced", f"{updated} of {total} pods serve {target.name}{caveat}"

    troubles: list[tuple[str, str, bool]] = [
        (problem.reason, problem.message, False) for problem in snapshot.problems
    ]
    if plan.withheld:
        troubles.append((plan.withheld.reason, plan.withheld.message, True))
    failures = {each.pod.name: each.notes.failures for each in snapshot.replicas}
    for entry in lagging:
        if entry.reason and entry.reason != "EngineStarting":
            pods = some_of([other.pod for other in lagging if other.message == entry.message])
            persistent = failures[entry.pod] >= _STALLING_FAILURES
            troubles.append((entry.reason, f"{pods}: {entry.message}", persistent))
    if source_problem and (unproven or snapshot.job.problem or not (on_target and plan.offered)):
        # What pods make of the old target matters less than that the one asked for is missing.
        place = len(troubles) if on_target else len(snapshot.problems)
        troubles.insert(place, (source_problem.reason, source_problem.message, False))
    elif snapshot.source and target and not plan.offered:
        message = f"{resource.spec.source.path} no longer holds {target.name}"
        troubles.append(("VersionUnavailable", message, False))
    age = snapshot.now - resource.metadata.creation_timestamp.timestamp()
    stalling = _NEEDS_A_PERSON | (_MAY_FOLLOW if age >= _GRACE_SECONDS else set())
    for reason, message, persistent in troubles:
        if persistent or reason in stalling:
            return "Stalled", reason, message
    for reason, message, _ in troubles:
        return "Reconciling", reason, message
    if not target or not on_target or snapshot.looking:
        message = f"looking for a finished checkpoint in {resource.spec.source.path}"
        return "Reconciling", "WaitingForVersion", message
    cause = next((f"; {entry.pod}: {entry.message}" for entry in lagging if entry.message), "")
    return (
        "Reconciling",
        "Updating",
        f"{updated} of {max(total, asked_for)} pods serve {target.name}{cause}",
    )


def _source_problem(snapshot: Snapshot) -> Problem | None:
    return snapshot.job.problem or (snapshot.source.problem if snapshot.source else None)


def _source_condition(snapshot: Snapshot) -> Condition:
    if problem := _source_problem(snapshot):
        return _condition(snapshot, "SourceReady", False, problem.reason, problem.message)
    path, before = (
        snapshot.resource.spec.source.path,
        snapshot.resource.status.condition("SourceReady"),
    )
    if snapshot.source:
        return _condition(snapshot, "SourceReady", True, "Watching", f"watching {path}")
    if before and before.observed_generation == snapshot.resource.metadata.generation:
        return before
    return _condition(snapshot, "SourceReady", False, "WaitingForVersion", f"reading {path}")


def _condition(snapshot: Snapshot, kind: str, holds: bool, reason: str, message: str) -> Condition:
    before = snapshot.resource.status.condition(kind)
    same = before is not None and (before.status == "True") == holds
    return Condition(
        type=kind,
        status="True" if holds else "False",
        reason=reason,
        message=message,
        last_transition_time=before.last_transition_time if before and same else snapshot.time,
        observed_generation=snapshot.resource.metadata.generation,
    )


def _lagging(snapshot: Snapshot, plan: Plan, replica: Replica) -> Lagging | None:
    behind = not _is_updated(snapshot, plan, replica) and (plan.target or replica.record)
    problem = replica.probe.problem or replica.notes.problem
    if not behind and not problem:
        return None
    group, refusal = snapshot.group_of.get(replica.key), refusal_of(replica, plan.offered)
    phase: Phase = "Waiting"
    if snapshot.is_updating(replica) or any(replica in d.members for d in plan.deliver):
        phase = "Updating"
    elif replica.record and replica.record.failed:
        phase = "Failed"
    elif refusal and plan.target:
        phase, problem = (
            "Refused",
            Problem(refusal.reason, f"{plan.target.name}: {refusal.message}"),
        )
    elif group and group.phase in ("Starting", "Listening"):
        phase = "Joining"
    elif replica.probe.facts is None:
        phase = "Starting"
    before = {entry.pod: entry for entry in snapshot.resource.status.lagging}.get(replica.pod.name)
    return Lagging(
        pod=replica.pod.name,
        phase=phase,
        since=before.since if before and before.phase == phase else snapshot.time,
        reason=problem.reason if problem else None,
        message=problem.message if problem else None,
    )


def _past_update(report: UpdateReport) -> PastUpdate:
    outcomes = report.outcomes.values()
    results, evidence = {each.result for each in outcomes}, {each.evidence for each in outcomes}
    return PastUpdate(
        attempt=report.order.attempt,
        version=report.order.version.name,
        pods=len(outcomes),
        outcome=min(results, key=["Failed", "Refused", "Untouched", "Updated"].index),
        evidence=min(evidence, key=["Labelled", "Checksummed", None].index),
        bytes=report.bytes,
        seconds=round(report.seconds, 3),
        longest_pause=round(max(each.pause_seconds for each in outcomes), 3),
    )
