"""Sums a pass up as conditions, in the way that kstatus reads them."""

from typing import Literal

from weightsync.errors import Problem, some_of
from weightsync.operator.resource import Condition, Lagging
from weightsync.operator.snapshot import Snapshot
from weightsync.operator.versions import Versions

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
_NOTHING_PUBLISHED = "waiting for the trainer to call weightsync.publish()"
_Trouble = tuple[str, str, bool]  # reason, message, and whether it has gone on for too long
_Verdict = tuple[Literal["Ready", "Reconciling", "Stalled"], str, str]


def conditions_for(
    snapshot: Snapshot, versions: Versions, updated: int, lagging: list[Lagging]
) -> list[Condition]:
    state, reason, message = _verdict(snapshot, versions, updated, lagging)
    conditions = [
        _condition(
            snapshot, kind, kind == state, reason, message if kind in ("Ready", state) else ""
        )
        for kind in ("Ready", "Reconciling", "Stalled")
    ]
    return [*conditions, _source_condition(snapshot)]


def _verdict(
    snapshot: Snapshot, versions: Versions, updated: int, lagging: list[Lagging]
) -> _Verdict:
    resource, target, total = snapshot.resource, versions.target, len(snapshot.replicas)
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
        caveat += "; suspended" if resource.spec.suspend else ""
        return "Ready", "Synced", f"{updated} of {total} pods serve {target.name}{caveat}"

    troubles: list[_Trouble] = [
        (problem.reason, problem.message, False) for problem in snapshot.problems
    ]
    of_pods = _pod_troubles(snapshot, versions, lagging)
    of_source: list[_Trouble] = []
    if source_problem and (unproven or not (on_target and _is_within_reach(snapshot, versions))):
        of_source = [(source_problem.reason, source_problem.message, False)]
    elif snapshot.source and target and not _is_within_reach(snapshot, versions):
        gone = f"{resource.spec.source.path or 'the trainer'} no longer holds {target.name}"
        of_source = [("VersionUnavailable", gone, False)]
    staged, pinned = (
        [*{each.name: None for each in reversed(snapshot.staged)}],
        resource.spec.pinned,
    )
    if staged and pinned and pinned not in staged and not (on_target or snapshot.job.trainer):
        message = f"no trainer runs, and no pod holds {pinned}; they hold {some_of(staged, 8)}"
        of_source = [("VersionUnavailable", message, False)]
    # What pods make of the old target matters less than that the one asked for is missing.
    troubles += of_pods + of_source if on_target else of_source + of_pods
    age = snapshot.now - resource.metadata.creation_timestamp.timestamp()
    stalling = _NEEDS_A_PERSON | (_MAY_FOLLOW if age >= _GRACE_SECONDS else set())
    for reason, message, persistent in troubles:
        if persistent or reason in stalling:
            return "Stalled", reason, message
    for reason, message, _ in troubles:
        return "Reconciling", reason, message
    if resource.spec.suspend and not on_target:
        return "Reconciling", "Suspended", "suspend keeps the target from changing"
    if not target or not on_target or snapshot.looking:
        path = resource.spec.source.path
        message = f"looking for a finished checkpoint in {path}" if path else _NOTHING_PUBLISHED
        return "Reconciling", "WaitingForVersion", message
    cause = next((f"; {entry.pod}: {entry.message}" for entry in lagging if entry.message), "")
    return (
        "Reconciling",
        "Updating",
        f"{updated} of {max(total, asked_for)} pods serve {target.name}{cause}",
    )


def _is_within_reach(snapshot: Snapshot, versions: Versions) -> bool:
    """What only Relay pods hold is of no use to a broadcast."""
    source = snapshot.source
    if source and versions.offered and versions.offered in (source.chosen, *source.held):
        return True
    behind = [each for each in snapshot.replicas if not each.serves(versions.target)]
    return versions.offered is not None and all(each.rollout.relays for each in behind)


def _pod_troubles(snapshot: Snapshot, versions: Versions, lagging: list[Lagging]) -> list[_Trouble]:
    withheld = versions.withheld
    troubles: list[_Trouble] = [(withheld.reason, withheld.message, True)] if withheld else []
    failures = {each.pod.name: each.notes.failures for each in snapshot.replicas}
    alike: dict[tuple[str, str | None], list[str]] = {}
    for entry in lagging:
        if entry.reason and entry.reason != "EngineStarting":
            alike.setdefault((entry.reason, entry.message), []).append(entry.pod)
    for (reason, message), pods in alike.items():
        persistent = max(failures[pod] for pod in pods) >= _STALLING_FAILURES
        troubles.append((reason, f"{some_of(pods)}: {message}", persistent))
    return troubles


def _source_problem(snapshot: Snapshot) -> Problem | None:
    if (problem := snapshot.gathering.problem) and problem.reason == "PublishIncomplete":
        peers = (snapshot.helpers.get(each.key) for each in snapshot.job.peers)
        cause = next((f"; {e.problem.message}" for e in peers if e and e.problem), "")
        problem = Problem(problem.reason, problem.message + cause)
    return snapshot.job.problem or problem or (snapshot.source.problem if snapshot.source else None)


def _source_condition(snapshot: Snapshot) -> Condition:
    if problem := _source_problem(snapshot):
        return _condition(snapshot, "SourceReady", False, problem.reason, problem.message)
    path, before = (
        snapshot.resource.spec.source.path or "what the trainer publishes",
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
