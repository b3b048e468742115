"""Decides which version is the target, and which one each replica should load now."""

from dataclasses import dataclass, field

from weightsync.contract import SourceOrder, VersionInfo
from weightsync.errors import Problem
from weightsync.operator.groups import Want, is_fit
from weightsync.operator.pods import BOOT_WEIGHTS, Record
from weightsync.operator.resource import BaseRef, VersionRef
from weightsync.operator.snapshot import Replica, Snapshot

_STRAGGLERS_VERSIONS = 4
_STRIKES, _FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 3, 60.0, 1800.0


@dataclass(frozen=True)
class Versions:
    target: VersionRef | None
    offered: VersionInfo | None  # the target, if some job holds it
    withheld: Problem | None  # why the target is not being sent for now
    fallback: (
        VersionInfo | None
    )  # for a replica that has no whole version and cannot have the target
    ever_served: bool
    source: SourceOrder  # what the job should be looking for
    bases: dict[str, str] = field(default_factory=dict)  # the digest beneath each adapter, by stamp
    wholes: dict[str, VersionInfo] = field(default_factory=dict)  # that some job holds, by digest


def choose_versions(snapshot: Snapshot) -> Versions:
    spec, current = snapshot.resource.spec, snapshot.resource.status.current
    target, served = choose_target(snapshot), _last_served(snapshot)
    offered, fallback = _held(snapshot, target), _held(snapshot, served)
    source = snapshot.source
    bases = {stamp: base.digest for stamp, base in _known_bases(snapshot).items()}
    for info, version in ((fallback, served), (offered, target)):
        if info and version:
            bases[info.stamp] = _base_of(version)
    refused: set[str] = set()
    if fallback is None and spec.pinned is None:  # then an earlier step is better than none
        refused = {
            stamp for each in snapshot.replicas if not each.certain for stamp in each.notes.refusals
        }
        fallback = snapshot.source.earlier if snapshot.source else None
    keep = {each.digest: each.name for each in needed_by_stragglers(snapshot)}
    keep |= {each.digest: each.name for each in (current, served, target) if each}
    keep |= {each.base.digest: each.base.name for each in (current, target) if each and each.base}
    return Versions(
        target=target,
        offered=offered,
        withheld=_withheld(snapshot, target, offered) if fallback not in (None, offered) else None,
        fallback=fallback,
        ever_served=served is not None,
        source=SourceOrder(
            spec.source.path, spec.pinned, keep, sorted(refused), spec.source.config
        ),
        bases=bases,
        wholes={
            each.digest: each
            for each in [*snapshot.staged, *(source.held if source else ())]
            if not each.adapter
        },
    )


def _missing_copy(snapshot: Snapshot, versions: Versions, replica: Replica) -> Want | None:
    """After a fork, a change of mode or a new job, a pod has nothing for peers or for a delta."""
    state, version = snapshot.relay_of(replica.key), versions.offered
    if not (replica.rollout.relays and state and version) or version in state.held:
        return None
    base = versions.wholes.get(versions.bases.get(version.stamp, BOOT_WEIGHTS))
    return Want(version, base, load=False)


def needed_by_stragglers(snapshot: Snapshot) -> list[VersionInfo]:
    """What Relay pods are getting, or will need a delta from. Pods that have little come first."""
    needed: dict[VersionInfo | None, None] = {}
    live = {each.key for each in snapshot.replicas if not each.probe.problem}
    for key, state in sorted(snapshot.relays.items(), key=lambda item: len(item[1].held)):
        running = [state.getting.base, state.getting.version] if state.getting else []
        needed |= dict.fromkeys([*running, *state.held[-1:]] if key in live else [])
    return [each for each in needed if each][:_STRAGGLERS_VERSIONS]


def _known_bases(snapshot: Snapshot) -> dict[str, VersionInfo]:
    staged = {
        stamp: each for state in snapshot.relays.values() for stamp, each in state.bases.items()
    }
    return staged | (snapshot.source.bases if snapshot.source else {})


def wanted_by(snapshot: Snapshot, versions: Versions, replica: Replica) -> Want | None:
    if snapshot.deleting or snapshot.job.retiring:
        return None
    if not is_fit(replica, snapshot.now):
        return None
    if replica.serves(versions.target):
        return _missing_copy(snapshot, versions, replica)
    choices = (
        None if versions.withheld else versions.offered,
        None if replica.certain else versions.fallback,
    )
    for version in choices:
        if version and not refusal_of(versions, replica, version):
            base = versions.bases.get(version.stamp, BOOT_WEIGHTS)
            lacks_base = version.adapter and base != replica.base
            want = Want(version, versions.wholes[base] if lacks_base else None)
            sent = [None, *_sourced(snapshot)]
            if replica.rollout.relays or (want.version in sent and want.base in sent):
                return want
    return None


def refusal_of(versions: Versions, replica: Replica, version: VersionInfo | None) -> Problem | None:
    if version is None:
        return None
    base = versions.bases.get(version.stamp, BOOT_WEIGHTS)
    if version.adapter and base != replica.base and base not in versions.wholes:
        if base != BOOT_WEIGHTS:
            return Problem("VersionUnavailable", "the source no longer holds this adapter's base")
        message = "this adapter lies on boot weights, and the pod's are gone: restart the pod"
        return Problem("VersionRefused", message)
    return replica.notes.refusals.get(version.stamp)


def choose_target(snapshot: Snapshot) -> VersionRef | None:
    target, source = snapshot.resource.status.target, snapshot.source
    chosen = (source and source.chosen) or _retained(snapshot)
    if snapshot.resource.spec.suspend or not chosen:
        return target
    base: VersionInfo | VersionRef | BaseRef | None = None
    if chosen.adapter and not (base := _known_bases(snapshot).get(chosen.stamp)) and target:
        # With no whole step before it, an adapter goes on the last whole target.
        base = target.base if target.adapter else target
        base = None if base and source and base.name in source.merged else base
    new = VersionRef(
        name=chosen.name,
        digest=chosen.digest,
        sequence=target.sequence if target else 0,
        adapter=(chosen.adapter_name or snapshot.resource.adapter_name) if chosen.adapter else None,
        base=BaseRef(name=base.name, digest=base.digest) if base else None,
    )
    return target if new == target else new.model_copy(update={"sequence": new.sequence + 1})


def _retained(snapshot: Snapshot) -> VersionInfo | None:
    """The pinned version, if only pods hold it."""
    pinned, target = snapshot.resource.spec.pinned, snapshot.resource.status.target
    if snapshot.looking or (target and target.name == pinned):
        return None
    return next((each for each in reversed(snapshot.staged) if each.name == pinned), None)


def _base_of(version: VersionRef | Record) -> str:
    if isinstance(version, Record):
        return version.base
    return version.base.digest if version.base else BOOT_WEIGHTS


def _last_served(snapshot: Snapshot) -> VersionRef | Record | None:
    records = [each.record for each in snapshot.replicas if each.record and each.certain]
    return max(records, key=lambda r: r.attempt) if records else snapshot.resource.status.current


def _sourced(snapshot: Snapshot) -> list[VersionInfo | None]:
    return [snapshot.source.chosen, *reversed(snapshot.source.held)] if snapshot.source else []


def _held(snapshot: Snapshot, version: VersionRef | Record | None) -> VersionInfo | None:
    for info in [*_sourced(snapshot), *reversed(snapshot.staged)]:
        if info and version and (info.name, info.digest) == (version.name, version.digest):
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
