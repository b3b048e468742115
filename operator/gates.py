"""Decides which pods may take traffic, and which are past saving."""

from weightsync.engines import DRIVERS
from weightsync.operator.pods import UNKNOWN_WEIGHTS, Marks, Pod, Record
from weightsync.operator.resource import VersionRef
from weightsync.operator.snapshot import Replica, Snapshot
from weightsync.operator.versions import Versions, refusal_of

# An engine that cannot reach a sender blocks for five minutes, and then serves again by itself.
_DIALLING_SECONDS = 330.0


def replica_marks(snapshot: Snapshot, versions: Versions, replica: Replica, *, warm: bool) -> Marks:
    record = replica.record
    if replica.container is None:
        return Marks(record, False, "NotRunning")
    if replica.asleep:
        return Marks(record, False, "EngineAsleep")
    if (group := snapshot.group_of.get(replica.key)) and group.drain:
        return Marks(record, False, "Draining")
    if (record and record.failed) or is_stuck(snapshot, replica):
        return Marks(record, False, "UpdateFailed")
    if snapshot.is_updating(replica) and not DRIVERS[replica.rollout.engine].can_pause:
        return Marks(record, None)  # the job may be out of reach, and loading
    if record and record.name and _lags(snapshot, versions, replica, record):
        return Marks(record, False, "Lagging")
    if record and record.name:
        return Marks(record, True, "Updated")
    if snapshot.deleting:
        return Marks(record, None)  # its record may have been cleaned up already
    gate = False if versions.ever_served else _first_gate(snapshot, versions, replica, warm=warm)
    return Marks(record, gate, "NoVersionYet" if gate else "BootWeights")


def _lags(snapshot: Snapshot, versions: Versions, replica: Replica, record: Record) -> bool:
    """A target that no pod can take must not empty the Service."""
    limit, target = replica.rollout.strategy.max_lag, versions.target
    if limit is None or target is None or snapshot.deleting or replica.serves(target):
        return False
    freshest = snapshot.freshest.get(replica.rollout.name, 0)
    mark = target.sequence if freshest >= target.sequence - limit else freshest
    return record.sequence < mark - limit


def _first_gate(
    snapshot: Snapshot, versions: Versions, replica: Replica, *, warm: bool
) -> bool | None:
    """While no replica has ever taken a version, boot weights may be the newest that there are."""
    refused = (
        refusal_of(versions, replica, versions.offered) is not None and versions.fallback is None
    )
    searched = snapshot.source is not None and snapshot.source.order == versions.source
    nothing_to_load = (versions.target is None and not snapshot.looking) or (refused and searched)
    # Whoever pins a version says that it exists, even if we cannot find it.
    if nothing_to_load and snapshot.resource.spec.pinned is None:
        return True
    # A pod that serves them goes on until its first update pauses it, or is refused.
    about_to_pause = warm and replica.notes.failures == 0
    if replica.pod.gate and (nothing_to_load or refused or about_to_pause or snapshot.looking):
        return None
    return False


def stray_marks(snapshot: Snapshot, pod: Pod, target: VersionRef | None) -> Marks:
    """A pod that opts in but is in no rollout gets no updates. Its gate can still close."""
    running = [each.key for each in pod.containers.values() if each]
    for key in running:
        report = snapshot.group_of[key].last if key in snapshot.group_of else None
        if report and report.outcomes[key].result == "Failed":
            return Marks(
                Record(key, report.order.attempt, failed=True, base=UNKNOWN_WEIGHTS),
                False,
                "UpdateFailed",
            )
    if pod.record and pod.record.container in running:
        return Marks(pod.record, None)
    return Marks(
        None, False if target and pod.gate and not snapshot.deleting else None, "BootWeights"
    )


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


def must_evict(snapshot: Snapshot, replica: Replica) -> bool:
    allowed = replica.rollout.recovery == "Evict" and replica.pod.controlled
    return allowed and is_stuck(snapshot, replica, for_good=True)
