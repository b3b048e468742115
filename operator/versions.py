"""Decides which version is the target, and which one each replica should load now."""

from dataclasses import dataclass

from weightsync.contract import SourceOrder, VersionInfo
from weightsync.errors import Problem
from weightsync.operator.groups import is_fit
from weightsync.operator.pods import Record
from weightsync.operator.resource import VersionRef
from weightsync.operator.snapshot import Replica, Snapshot

_STRIKES, _FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 3, 60.0, 1800.0


@dataclass(frozen=True)
class Versions:
    target: VersionRef | None
    offered: VersionInfo | None  # the target, if the job holds it
    withheld: Problem | None  # why the target is not being sent for now
    fallback: (
        VersionInfo | None
    )  # for a replica that has no whole version and cannot have the target
    ever_served: bool
    source: SourceOrder  # what the job should be looking for


def choose_versions(snapshot: Snapshot) -> Versions:
    spec, current = snapshot.resource.spec, snapshot.resource.status.current
    target, served = _target(snapshot), _last_served(snapshot)
    offered, fallback = _held(snapshot, target), _held(snapshot, served)
    refused: set[str] = set()
    if fallback is None and spec.pinned is None:  # then an earlier step is better than none
        refused = {
            stamp for each in snapshot.replicas if not each.certain for stamp in each.notes.refusals
        }
        fallback = snapshot.source.earlier if snapshot.source else None
    keep = {each.digest: each.name for each in (current, served, target) if each}
    return Versions(
        target=target,
        offered=offered,
        withheld=_withheld(snapshot, target, offered) if fallback not in (None, offered) else None,
        fallback=fallback,
        ever_served=served is not None,
        source=SourceOrder(spec.source.path, spec.pinned, keep, sorted(refused)),
    )


def wanted_by(snapshot: Snapshot, versions: Versions, replica: Replica) -> VersionInfo | None:
    if snapshot.deleting or snapshot.job.retiring:
        return None
    if not is_fit(replica, snapshot.now) or replica.serves(versions.target):
        return None
    choices = (
        None if versions.withheld else versions.offered,
        None if replica.certain else versions.fallback,
    )
    return next((each for each in choices if each and not refusal_of(replica, each)), None)


def refusal_of(replica: Replica, version: VersionInfo | None) -> Problem | None:
    return replica.notes.refusals.get(version.stamp) if version else None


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
