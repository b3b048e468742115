"""Describes a pass as the resource's status."""

from collections.abc import Sequence

from weightsync.contract import UpdateReport
from weightsync.errors import Problem
from weightsync.operator.conditions import conditions_for
from weightsync.operator.gates import is_stuck
from weightsync.operator.plan import Plan
from weightsync.operator.resource import (
    ForkLease,
    GroupLease,
    JobLease,
    Lagging,
    PastUpdate,
    Phase,
    RelayLease,
    Status,
)
from weightsync.operator.snapshot import Helper, Replica, Snapshot
from weightsync.operator.versions import refusal_of

_MAX_LAGGING, _MAX_HISTORY = 20, 10
_SILENT_SECONDS = 30  # a busy engine may miss one probe


def next_status(
    snapshot: Snapshot,
    plan: Plan,
    attempt: int,
    job: JobLease | None,
    groups: list[GroupLease],
    forks: Sequence[ForkLease] = (),
    relays: Sequence[RelayLease] = (),
) -> Status:
    before, replicas = snapshot.resource.status, snapshot.replicas
    updated = sum(_is_updated(snapshot, plan, replica) for replica in replicas)
    lagging = [entry for replica in replicas if (entry := _lagging(snapshot, plan, replica))]
    lagging.sort(key=lambda entry: (entry.reason in (None, "EngineStarting"), entry.pod))
    reports = {each.order.attempt: _past_update(each) for each in snapshot.reports}
    reports |= {each.attempt: each for each in before.history}
    return Status(
        observed_generation=snapshot.resource.metadata.generation,
        target=plan.versions.target,
        current=plan.versions.target if replicas and updated == len(replicas) else before.current,
        replicas=len(replicas),
        updated_replicas=updated,
        lagging=lagging[:_MAX_LAGGING],
        history=[reports[key] for key in sorted(reports)[-_MAX_HISTORY:]],
        attempt=attempt,
        job=job,
        groups=groups,
        relays=list(relays),
        forks=list(forks),
        conditions=conditions_for(snapshot, plan.versions, updated, lagging),
    )


def _is_updated(snapshot: Snapshot, plan: Plan, replica: Replica) -> bool:
    # After a rollback in mid-update, the record names the target while the engine loads another.
    changing = snapshot.is_updating(replica)
    since = replica.probe.silent_since
    silent = since is not None and snapshot.now - since >= _SILENT_SECONDS
    return replica.serves(plan.versions.target) and not (
        changing or silent or replica.asleep or is_stuck(snapshot, replica)
    )


def _lagging(snapshot: Snapshot, plan: Plan, replica: Replica) -> Lagging | None:
    behind = not _is_updated(snapshot, plan, replica) and (plan.versions.target or replica.record)
    helper = snapshot.helpers.get(replica.key, Helper()) if behind else Helper()
    problem = replica.probe.problem or helper.problem or replica.notes.problem
    if not behind and not problem:
        return None
    group, refusal = (
        snapshot.group_of.get(replica.key),
        refusal_of(plan.versions, replica, plan.versions.offered),
    )
    fork = snapshot.forks.get(replica.pod.uid)
    phase: Phase = "Waiting"
    if snapshot.is_updating(replica) or replica.key in plan.ordered:
        phase = "Updating"
    elif replica.record and replica.record.failed:
        phase = "Failed"
    elif refusal and plan.versions.target:
        phase, problem = (
            "Refused",
            Problem(refusal.reason, f"{plan.versions.target.name}: {refusal.message}"),
        )
    elif group and group.phase in ("Starting", "Listening"):
        phase = "Joining"
    elif fork and fork.phase != "Abandoned":
        phase = "Forking"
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
        evidence=min(evidence, key=["Acknowledged", "Labelled", "Checksummed", None].index),
        bytes=report.bytes,
        seconds=round(report.seconds, 3),
        longest_pause=round(max(each.pause_seconds for each in outcomes), 3),
    )
