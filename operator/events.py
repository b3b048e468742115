"""Finds the changes of status that deserve an Event. Nothing else gets one."""

from dataclasses import dataclass

from weightsync.manifest import natural_order
from weightsync.operator.resource import Status

_ROUTINE = {
    "CheckpointMissing",
    "EngineAsleep",
    "EngineStarting",
    "Suspended",
    "Synced",
    "TrainerNotRunning",
    "Updating",
    "WaitingForVersion",
    "Watching",
    "Deleting",
}


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


def events_between(before: Status, after: Status) -> list[Event]:
    events = []
    if (target := after.target) and target != before.target:
        if (
            before.target
            and target.name == before.target.name
            and target.digest != before.target.digest
        ):
            events.append(
                Event("SteppedBack", f"{target.name} has other bytes now ({target.digest})")
            )
        elif before.target and natural_order(target.name) < natural_order(before.target.name):
            message = f"The target goes back from {before.target.name} to {target.name}"
            events.append(Event("SteppedBack", f"{message} ({target.digest})"))
        else:
            events.append(Event("NewTarget", f"The target is {target.name} ({target.digest})"))
    if after.current and after.current != before.current:
        events.append(Event("Synced", f"All {after.replicas} pods serve {after.current.name}"))
    known = _troubles(before)
    fresh = [trouble for trouble in _troubles(after) if trouble not in known]
    return events + [Event(reason, message, warning=True) for reason, message in fresh]


def _troubles(status: Status) -> list[tuple[str, str]]:
    of_pods = [(e.reason, f"{e.pod}: {e.message}") for e in status.lagging if e.reason]
    told = {reason for reason, _ in of_pods}
    general = [
        (c.reason, c.message) for c in status.conditions if c.message and c.reason not in told
    ]
    return [each for each in dict.fromkeys(of_pods + general) if each[0] not in _ROUTINE]
