"""What the operator and a job ask of any engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from weightsync.contract import Backend, GroupOrder, InFlight, Member
from weightsync.engines.blueprint import Blueprint
from weightsync.manifest import TensorSpec
from weightsync.packing import Bucket, Packing

# An engine's version label from the first write to its weights until they are verified. No version
# can have this name, and it outlives a job or operator that dies in between.
HALF_LOADED = "(half loaded)"
Wire = Literal["raw_nccl", "process_group"]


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
    api_key_variable: ClassVar[str | None]  # how its container is given the key
    health_path: ClassVar[str]
    default_port: ClassVar[int]
    wire: ClassVar[Wire]
    backends: ClassVar[tuple[Backend, ...]]
    pause_modes: ClassVar[Mapping[InFlight, str]]
    sender_environment: ClassVar[Mapping[str, str]]

    def __init__(self, url: str, api_key: str | None = None) -> None: ...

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

    def receive(
        self, tensors: Sequence[TensorSpec], buckets: Sequence[Bucket], timeout: float
    ) -> None:
        """Blocks until the sender has broadcast these tensors."""

    def finish(self, timeout: float) -> None:
        """Finalises the weights, and drops everything cached from the old ones."""

    def checksums(self, timeout: float) -> Mapping[str, str]:
        """The checksum of each parameter, by its key in the blueprint."""

    def set_label(self, label: str) -> None: ...

    def resume(self) -> None: ...
