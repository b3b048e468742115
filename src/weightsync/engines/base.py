"""What the operator and a job ask of any engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from weightsync.contract import GroupOrder, InFlight, Member
from weightsync.engines.blueprint import Blueprint
from weightsync.manifest import TensorSpec
from weightsync.packing import Packing

# An engine's version label from the first write to its weights until they are verified. No version
# can have this name, and it outlives a job or operator that dies in between.
HALF_LOADED = "(half loaded)"


@dataclass(frozen=True)
class EngineFacts:
    """What stays the same for as long as an engine runs."""

    release: str
    world_size: int
    packing: Packing
    warning: str | None = None


@dataclass(frozen=True)
class Pulse:
    paused: bool
    label: str


class Engine(Protocol):
    """Methods raise SyncError. `timeout` is in seconds."""

    environment: ClassVar[Mapping[str, str]]  # what its container needs
    health_path: ClassVar[str]

    def __init__(self, url: str) -> None: ...

    def facts(self) -> EngineFacts:
        """Also checks that the engine is up, and was started with the flags that updates need."""

    def pulse(self) -> Pulse:
        """Answers only if the engine's scheduler does."""

    def require_sound(self) -> None:
        """Checks that no earlier failure has left the engine unable to take an update."""

    def blueprint(self, timeout: float) -> Blueprint: ...

    def join(self, group: GroupOrder, member: Member) -> None:
        """Blocks, and blocks the engine, until every member and the sender have joined."""

    def leave(self) -> None: ...

    def pause(self, in_flight: InFlight, timeout: float) -> None: ...

    def begin(self, timeout: float) -> None:
        """Opens an update, clearing any that an earlier sender left open."""

    def receive(self, tensors: Sequence[TensorSpec], timeout: float) -> None:
        """Blocks until the sender has broadcast these tensors."""

    def finish(self, timeout: float) -> None:
        """Finalises the weights, and drops everything cached from the old ones."""

    def checksums(self, timeout: float) -> Mapping[str, str]:
        """SHA-256 of each parameter, by its key in the blueprint."""

    def set_label(self, label: str) -> None: ...

    def resume(self) -> None: ...
