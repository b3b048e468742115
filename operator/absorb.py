"""Brings each replica's record up to date with what the job and its engine report."""

from dataclasses import replace

from weightsync.contract import MAX_REFUSED, GroupState, UpdateReport
from weightsync.engines import DRIVERS
from weightsync.engines.base import HALF_LOADED
from weightsync.errors import Problem
from weightsync.operator.pods import UNKNOWN_WEIGHTS, Record
from weightsync.operator.resource import GroupLease, RelayLease
from weightsync.operator.snapshot import Replica, Snapshot, Strikes

_LONGEST_BACKOFF_SECONDS = 120.0
_REMEMBERED_REPORTS = 8
_Lost = dict[str, GroupLease | RelayLease]
_INTERRUPTED = Problem(
    "UpdateInterrupted", "an update was cut off, so its weights may be incomplete"
)


def absorb(snapshot: Snapshot) -> Snapshot:
    lost = _lost_updates(snapshot)
    replicas = [
        _absorb(snapshot, each, lost) if each.container else each for each in snapshot.replicas
    ]
    snapshot = replace(snapshot, replicas=replicas)
    return replace(snapshot, strikes=_strikes(snapshot))


def _strikes(snapshot: Snapshot) -> Strikes:
    strikes, chosen = snapshot.strikes, snapshot.source and snapshot.source.chosen
    if chosen and chosen.stamp != strikes.stamp:
        strikes = Strikes(chosen.stamp)
    for report in snapshot.reports:
        outcomes, attempt = [*report.outcomes.values()], report.order.attempt
        new = report.order.version.stamp == strikes.stamp and attempt not in strikes.attempts
        if new and all(outcome.result == "Failed" for outcome in outcomes):
            attempts = strikes.attempts | {attempt}
            strikes = Strikes(strikes.stamp, attempts, snapshot.now, outcomes[0].problem)
    return strikes


def _absorb(snapshot: Snapshot, replica: Replica, lost: _Lost) -> Replica:
    relay, notes = snapshot.relay_of(replica.key), replica.notes
    last = relay.last if relay else None
    if last and replica.key in last.outcomes and last.order.attempt > notes.last_report:
        notes = replace(notes, relayed=(*notes.relayed, last)[-_REMEMBERED_REPORTS:])
        replica = _after_update(replace(replica, notes=notes), last, snapshot.now)
    if group := snapshot.group_of.get(replica.key):
        if group.last and group.last.order.attempt > replica.notes.last_report:
            replica = _after_update(replica, group.last, snapshot.now)
        if group.order.attempt > replica.notes.last_broken_group:
            replica = _after_forming(snapshot, replica, group)
    record = replica.record or Record(replica.key)
    # Leases name pods. A container that is still booting took no part in the update.
    took_part = replica.record is not None or replica.probe.facts is not None
    if took_part and (lease := lost.get(replica.pod.name)) and (lease.update or 0) > record.attempt:
        base = record.base if lease.adapter_only else UNKNOWN_WEIGHTS
        doubted = replace(record, attempt=lease.update or 0, digest="", evidence=None, base=base)
        replica = _without_pulse(replace(replica, record=doubted))
        if DRIVERS[replica.rollout.engine].can_pause:
            return replica
        return _fail(replica, _INTERRUPTED, base)  # it shows no sign of how far the update got
    if (target := snapshot.resource.status.target) and replica.serves(target):
        # The target may have moved on and come back.
        replica = replace(replica, record=replace(record, sequence=target.sequence))
    return _after_probe(replica)


def _lost_updates(snapshot: Snapshot) -> _Lost:
    """By pod, the updates that were ordered from a job that can no longer say how they ended."""
    lost: _Lost = {
        each.pod.name: lease
        for each in snapshot.replicas
        if (lease := snapshot.relay_leases.get(each.pod.name))
        and not (snapshot.is_relaying(each) or _has_reported(snapshot, each, lease))
    }
    if snapshot.job.state is None and not snapshot.job.lost:
        return lost
    alive = {group.order.attempt for group in snapshot.groups}
    return lost | {
        pod: lease
        for lease in snapshot.resource.status.groups
        if lease.update and lease.id not in alive
        for pod in lease.pods
    }


def _has_reported(snapshot: Snapshot, replica: Replica, lease: RelayLease) -> bool:
    relay = snapshot.relay_of(replica.key)
    return bool(relay and relay.last and relay.last.order.attempt >= lease.update)


def _after_update(replica: Replica, report: UpdateReport, now: float) -> Replica:
    outcome, order = report.outcomes[replica.key], report.order
    replica = _without_pulse(replica)
    record, notes = replica.record, replace(replica.notes, last_report=order.attempt)
    # A record in doubt gives way to the true outcome of the same attempt.
    if order.attempt >= (record.attempt if record else 0) + bool(record and record.failed):
        version, whole = order.version, order.whole
        adapter = order.adapter_name if version.adapter else None
        if outcome.result == "Updated":
            base = whole.digest if whole else replica.base
            record = Record(
                replica.key,
                order.attempt,
                version.name,
                version.digest,
                outcome.evidence,
                base=base,
                adapter=adapter,
                sequence=order.sequence,
            )
        elif outcome.result == "Failed":
            base, adapter = (
                UNKNOWN_WEIGHTS if whole else replica.base,
                (record and record.adapter) or adapter,
            )
            record = Record(replica.key, order.attempt, failed=True, base=base, adapter=adapter)
    if outcome.result == "Updated":
        notes = replace(notes, failures=0, retry_at=0.0, problem=None, alone=False)
    if outcome.result == "Refused" and outcome.problem:
        recent = [*notes.refusals.items(), (order.version.stamp, outcome.problem)]
        notes = replace(notes, refusals=dict(recent[-MAX_REFUSED:]))
    replica = replace(replica, record=record, notes=notes)
    if outcome.problem and outcome.result != "Refused":
        return _set_back(replica, outcome.problem, now)
    return replica


def _after_forming(snapshot: Snapshot, replica: Replica, group: GroupState) -> Replica:
    invitation = snapshot.invitations.get(group.order.attempt)
    refusals = (invitation and invitation.problems) or {}
    problem = refusals.get(replica.key) or group.problem
    if problem is None or problem.reason == "PortTaken":  # another port is tried at once
        return replica
    notes = replace(replica.notes, last_broken_group=group.order.attempt)
    return _set_back(replace(replica, notes=notes), problem, snapshot.now)


def _after_probe(replica: Replica) -> Replica:
    pulse, record = replica.probe.pulse, replica.record
    if pulse and pulse.sleep_level == 2:
        discarded = Problem("EngineAsleep", "its engine dropped its weights as it went to sleep")
        return _fail(replica, discarded, UNKNOWN_WEIGHTS)
    if pulse and pulse.label == HALF_LOADED and replica.base != UNKNOWN_WEIGHTS:
        return _fail(replica, _INTERRUPTED, UNKNOWN_WEIGHTS)
    if record and record.failed:
        return replica
    stuck = replica.probe.silent_since is not None or (pulse is not None and pulse.paused)
    if (pulse and pulse.torn) or (record and not record.digest and stuck):
        return _fail(replica, _INTERRUPTED, replica.base)
    if pulse and record and record.digest and pulse.label not in (record.name, None):
        message = f"its engine reports {pulse.label!r} in place of {record.name}"
        return _fail(replica, Problem("WeightsReplaced", message), UNKNOWN_WEIGHTS)
    return replica


def _fail(replica: Replica, problem: Problem, base: str) -> Replica:
    last = replica.record or Record(replica.key)
    failed = Record(replica.key, last.attempt, failed=True, base=base, adapter=last.adapter)
    return replace(replica, record=failed, notes=replace(replica.notes, problem=problem))


def _without_pulse(replica: Replica) -> Replica:
    return replace(replica, probe=replace(replica.probe, pulse=None))


def _set_back(replica: Replica, problem: Problem, now: float) -> Replica:
    failures = replica.notes.failures + 1
    # Nobody can tell which member held up a group, so each tries by itself.
    suspect = problem.reason == "JoinFailed" or (
        problem.reason == "TransferFailed" and failures > 1
    )
    notes = replace(
        replica.notes,
        failures=failures,
        retry_at=now + min(_LONGEST_BACKOFF_SECONDS, 2.0 ** min(failures - 1, 10)),
        problem=problem,
        alone=replica.notes.alone or suspect,
    )
    return replace(replica, notes=notes)
