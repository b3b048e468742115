"""The one error that users see, and the reasons it can carry."""

from dataclasses import dataclass
from typing import Literal

# These appear in conditions, Events and metrics, so they are public. docs/status.md explains each.
Reason = Literal[
    "CheckpointMissing",
    "CheckpointUnfinished",
    "CheckpointInvalid",
    "CheckpointChanged",
    "PublishIncomplete",
    "PublishInvalid",
    "VersionHeld",
    "NotServed",
    "VersionRefused",
    "VersionUnavailable",
    "EngineStarting",
    "EngineUnresponsive",
    "EngineMisconfigured",
    "EngineUnsupported",
    "EngineError",
    "EngineNeedsRestart",
    "EngineAsleep",
    "JoinFailed",
    "ForkFailed",
    "SenderFailed",
    "TransferFailed",
    "ChecksumMismatch",
    "UpdateInterrupted",
    "WeightsReplaced",
    "InsufficientMemory",
    "StagingFailed",
    "PortTaken",
    "NoFreePort",
    "JobLaunchFailed",
    "JobUnreachable",
    "CommandRefused",
    "NoPodsMatch",
    "PodsNotOptedIn",
    "TrainerNotRunning",
    "DeploymentRejected",
    "SecretUnavailable",
    "InvalidSpec",
    "InvalidArgument",
]

_MAX_MESSAGE = 1000


@dataclass(frozen=True)
class Problem:
    reason: Reason
    message: str


class SyncError(Exception):
    """A failure whose message names its cause, and needs no traceback."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(reason, message[:_MAX_MESSAGE])


class WaitTimeoutError(SyncError, TimeoutError):
    pass


def some_of(items: list[str], limit: int = 3, separator: str = ", ") -> str:
    """Joins the first few items and counts the rest, to keep a message short."""
    shown = separator.join(items[:limit])
    return shown if len(items) <= limit else f"{shown} (and {len(items) - limit} more)"
