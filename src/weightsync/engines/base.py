"""What the operator, a job and a trainer ask of any engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from weightsync.contract import Backend, GroupOrder, InFlight, Member
from weightsync.engines.blueprint import Blueprint
from weightsync.engines.routes import Routes
from weightsync.manifest import TensorSpec
from weightsync.packing import Bucket, Packing

# An engine's version label from the first write to its weights until they are verified. No version
# can have these names, and they outlive a job or operator that dies in between.
HALF_LOADED = "(half loaded)"
ADAPTER_HALF_LOADED = "(adapter half loaded)"  # the weights beneath are whole
Wire = Literal["raw_nccl", "process_group", "engine_hosted"]
Prompt = str | Sequence[int]


def release_numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:3]))


@dataclass(frozen=True)
class EngineFacts:
    """What stays the same for as long as an engine runs."""

    release: str
    world_size: int
    packing: Packing
    warning: str | None = None
    # Ranks that disagree about these cannot connect.
    sender_environment: dict[str, str] = field(default_factory=dict)
    can_seed: bool = False


@dataclass(frozen=True)
class Pulse:
    paused: bool
    label: str | None  # None if the engine keeps none
    sleep_level: int = 0  # at 1 its weights are off the GPU, and at 2 they are gone

    @property
    def torn(self) -> bool:
        return self.label in (HALF_LOADED, ADAPTER_HALF_LOADED)


@dataclass(frozen=True)
class AdapterSupport:
    loaded: Collection[str] = ()
    max_rank: int | None = None
    modules: Collection[str] | None = None  # the only ones that it adapts
    swaps_in_place: bool = False  # under running requests
    fuses: bool = False  # it needs matrices for all the parts of a fused layer, or for none
    fractional_alpha: bool = True


@dataclass(frozen=True)
class Parcel:
    """Weights or an adapter, in the form that the engine takes them."""

    tensors: Sequence[TensorSpec] = ()
    buckets: Sequence[Bucket] = ()
    group: GroupOrder | None = None
    adapter_config: Mapping[str, Any] | None = None
    adapter_name: str = ""
    path: str = ""
    pickled: bytes = b""


@dataclass(frozen=True)
class Generated:
    text: str
    tokens: list[int]
    finish_reason: str


class Engine(ABC):
    """Methods raise SyncError. `timeout` is in seconds. A default stands for a missing feature."""

    product: ClassVar[str]
    advice: ClassVar[Mapping[int, str]]  # by HTTP status, what is missing from its setup
    environment: ClassVar[Mapping[str, str]] = {}  # what its container needs
    api_key_variable: ClassVar[str | None] = None  # how its container is given the key
    health_path: ClassVar[str | None]  # None if no route answers while it generates
    default_port: ClassVar[int] = 8000
    wire: ClassVar[Wire]
    backends: ClassVar[tuple[Backend, ...]] = ("nccl",)
    in_flight_modes: ClassVar[tuple[InFlight, ...]]  # the first is the default
    can_pause: ClassVar[bool] = True
    hides_errors: ClassVar[bool] = False  # a load that fails looks like one that worked
    takes_adapters_by: ClassVar[Literal["path", "pickle", "broadcast"]]
    takes_staged_weights_by: ClassVar[Literal["path", "pickle"] | None] = None
    lora_flags: ClassVar[str]

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._routes = Routes(self.product, url, api_key, self.advice)

    @abstractmethod
    def facts(self, *, broadcast: bool = True) -> EngineFacts:
        """Also checks that the engine is up, and was started with the flags that updates need."""

    @abstractmethod
    def pulse(self) -> Pulse:
        """Answers only if the engine's scheduler does."""

    def require_sound(self) -> None:
        """Checks that no earlier failure has left the engine unable to take an update."""
        self.pulse()

    @abstractmethod
    def blueprint(self, timeout: float) -> Blueprint: ...

    @abstractmethod
    def adapter_support(self) -> AdapterSupport | None:
        """None if it was started without LoRA."""

    @abstractmethod
    def join(self, group: GroupOrder, member: Member) -> None:
        """The engine is blocked until every member and the sender have joined."""

    @abstractmethod
    def leave(self) -> None: ...

    @abstractmethod
    def pause(self, in_flight: InFlight, timeout: float, dropping: Collection[str] = ()) -> None:
        """Also unloads the adapters in `dropping`. Keep then lets their requests finish first."""

    def begin(self, timeout: float) -> None:
        """Opens an update, clearing any that an earlier sender left open."""
        return

    @abstractmethod
    def receive(self, parcel: Parcel, timeout: float) -> None:
        """Blocks until the engine has loaded it. VersionRefused means that it changed nothing."""

    @abstractmethod
    def finish(self, timeout: float) -> None:
        """Finalises the weights."""

    @abstractmethod
    def flush(self, timeout: float) -> None:
        """Drops everything cached from earlier weights and adapters."""

    @abstractmethod
    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Mapping[str, Any],
        adapter: str | None,
        timeout: float,
    ) -> list[Generated]:
        """`sampling` has max_tokens. InvalidArgument means that no replica would take this."""

    def require_local_loads(self) -> None:
        """Checks that `load_folder` would read the folder."""
        return

    def load_folder(self, path: str, timeout: float) -> None:
        """Needs no `begin` or `finish`."""
        raise NotImplementedError

    def load_pickled(self, tensors: bytes, timeout: float) -> None:
        raise NotImplementedError

    def checksums(self, timeout: float) -> Mapping[str, str]:
        """The checksum of each parameter, by its key in the blueprint."""
        return {}

    def try_adapter(self, name: str, timeout: float) -> None:
        """For an engine that looks at an adapter's shapes only when a request first uses it."""
        return

    @property
    def can_sample(self) -> bool:
        return False

    def sample(self, timeout: float) -> object:
        """Its answer to a fixed prompt."""
        return None

    @property
    def guesses_names(self) -> bool:
        """Whether only a trial can show by which names it takes its weights."""
        return False

    def guess_other_names(self) -> bool:
        """False if there are no others."""
        return False

    def set_label(self, label: str) -> None:
        return

    def resume(self) -> None:
        return
