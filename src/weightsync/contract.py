"""The messages between the operator and a job. They travel as JSON."""

import dataclasses
import hashlib
import hmac
import json
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from weightsync.errors import Problem
from weightsync.packing import Packing
from weightsync.publishing import Fleet, Mark, PartInfo, Rejection

Evidence = Literal["Checksummed", "Labelled", "Acknowledged"]
Backend = Literal["nccl", "gloo"]
InFlight = Literal["Keep", "Drain", "Abort"]
GroupPhase = Literal["Starting", "Listening", "Ready", "Updating", "Broken", "Closing"]
# An engine with no pause is updated only once the operator has taken it out of service.
DrainPhase = Literal["Asked", "Done"]
ForkPhase = Literal["Waiting", "Asking", "Copying", "Copied", "Failed"]
# Refused and Untouched engines serve what they served before. A Failed one may be half loaded.
Result = Literal["Updated", "Refused", "Untouched", "Failed"]

OWNER_HEADER = "WeightSync-Owner"
MAX_REFUSED = 4  # so a job looks at most three steps back
MAX_MESSAGE_BYTES = 16 << 20

_Message = TypeVar("_Message")


def encode(message: Any) -> bytes:
    return json.dumps(dataclasses.asdict(message)).encode()


def decode(kind: type[_Message], data: bytes | str) -> _Message:
    """Raises ValueError unless `data` is a whole message of that kind."""
    import dacite  # a trainer imports this module, and need not have the library

    try:
        return dacite.from_dict(kind, json.loads(data))
    except (dacite.DaciteError, TypeError, AttributeError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from error


@dataclass(frozen=True)
class JobIdentity:
    """Goes to a new job on standard input. A job that is already running answers with its own."""

    owner: str  # the resource's UID
    build: str
    host: str
    port: int
    token: str = field(repr=False)


@dataclass(frozen=True)
class LaunchReply:
    job: JobIdentity | None = None
    problem: Problem | None = None


@dataclass(frozen=True)
class SourceOrder:
    path: str | None  # None if the trainer publishes
    pinned: str | None  # None follows the latest
    keep: dict[str, str]  # digest to name, for versions that pods may still need
    refused: list[str] = field(default_factory=list)  # stamps, from pods that have no version
    config: str | None = None


@dataclass(frozen=True)
class VersionInfo:
    name: str
    digest: str
    stamp: str  # also tells apart versions that differ only in name or config.json
    adapter: bool = False
    adapter_name: str | None = None  # if the trainer gave one


@dataclass(frozen=True)
class Published:
    mark: Mark
    info: VersionInfo


@dataclass(frozen=True)
class SourceState:
    order: SourceOrder
    chosen: VersionInfo | None  # the latest, or the pinned one
    held: list[VersionInfo]
    problem: Problem | None
    earlier: VersionInfo | None = None  # the highest step not refused, if `chosen` is
    bases: dict[str, VersionInfo] = field(default_factory=dict)  # by an adapter's stamp
    merged: list[str] = field(default_factory=list)  # whole steps after the chosen adapter
    published: list[Published] = field(default_factory=list)  # the last few, held or not
    rejected: list[Rejection] = field(default_factory=list)


@dataclass(frozen=True)
class Member:
    key: str  # pod UID and container id
    name: str
    url: str
    world_size: int
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class GroupOrder:
    attempt: int  # also the group's id
    engine: str
    host: str
    port: int
    members: list[Member]
    packing: Packing
    bucket_bytes: int
    join_seconds: float
    backend: Backend = "nccl"
    environment: dict[str, str] = field(default_factory=dict)  # the sender's defaults

    @property
    def world_size(self) -> int:
        return 1 + sum(member.world_size for member in self.members)

    def rank_offset(self, member: Member) -> int:
        return 1 + sum(earlier.world_size for earlier in self.members[: self.members.index(member)])


@dataclass(frozen=True)
class JobAddress:
    url: str
    owner: str
    token: str = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}", OWNER_HEADER: self.owner}

    def for_peers(self) -> "JobAddress":
        """With a token that opens only the route for versions."""
        token = hmac.new(self.token.encode(), b"peer", "sha256").hexdigest()
        return JobAddress(self.url, self.owner, token)


@dataclass(frozen=True)
class Briefing:
    """For the job in each trainer pod."""

    keep: list[str]  # the keys of parts that a version needs
    fleet: Fleet

    @property
    def stamp(self) -> str:
        return hashlib.sha256(encode(self)).hexdigest()


@dataclass(frozen=True)
class PartSource:
    part: PartInfo
    pod: str
    job: JobAddress | None  # None for the job that assembles


@dataclass(frozen=True)
class Assembly:
    """Tells the sending job to make a version of these parts."""

    mark: Mark
    sources: list[PartSource]


@dataclass(frozen=True)
class Ranges:
    spans: list[list[int]]  # offset and length


@dataclass(frozen=True)
class UpdateOrder:
    attempt: int
    group: int
    version: VersionInfo
    in_flight: InFlight
    timeout: float
    base: VersionInfo | None = None  # whole weights to load before an adapter, in the same pause
    adapter_name: str = "default"
    old_adapter_names: list[str] = field(default_factory=list)
    stagers: dict[str, JobAddress] = field(default_factory=dict)  # by member key
    sequence: int = 0  # the version's

    @property
    def whole(self) -> VersionInfo | None:
        return self.base if self.version.adapter else self.version


@dataclass(frozen=True)
class StageOrder:
    """One line, followed by the adapter's safetensors file."""

    digest: str
    config: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    result: Result
    evidence: Evidence | None = None
    problem: Problem | None = None
    pause_seconds: float = 0.0


@dataclass(frozen=True)
class UpdateReport:
    order: UpdateOrder
    outcomes: dict[str, Outcome]  # by member key
    bytes: int = 0
    seconds: float = 0.0
    transfer_seconds: float = 0.0


@dataclass(frozen=True)
class GroupState:
    order: GroupOrder
    phase: GroupPhase
    running: UpdateOrder | None = None
    last: UpdateReport | None = None
    problem: Problem | None = None  # what broke the group, unless an update did
    drain: DrainPhase | None = None


@dataclass(frozen=True)
class Route:
    """Where one stripe of a version's chunks comes from."""

    parents: list[JobAddress]  # in the order in which to try them
    depth: int


@dataclass(frozen=True)
class RelayOrder:
    """For the job beside one engine. The pods that are ordered together share an attempt."""

    update: UpdateOrder
    engine: str
    member: Member
    routes: list[Route]
    retain: int
    bucket_bytes: int
    keep: list[str] = field(default_factory=list)  # stamps that pods which are behind still need
    beneath: VersionInfo | None = None  # an adapter's base, whether or not the engine lacks it
    staging_dir: str | None = None
    load: bool = True  # if not, it is only staged

    @property
    def versions(self) -> list[VersionInfo]:
        return [each for each in (self.update.base, self.update.version) if each]


@dataclass(frozen=True)
class RelayState:
    held: list[VersionInfo] = field(default_factory=list)  # in the order of staging
    bases: dict[str, VersionInfo] = field(default_factory=dict)  # by an adapter's stamp
    running: UpdateOrder | None = None
    loading: bool = False
    last: UpdateReport | None = None
    stocking: UpdateOrder | None = None  # in place of `running`, if it leaves the engine alone

    @property
    def getting(self) -> UpdateOrder | None:
        return self.running or self.stocking


@dataclass(frozen=True)
class ForkOrder:
    """For the job beside a seed: which new pod may copy its weights, and over which ports."""

    id: str
    seed: Member
    peer: str  # the new pod's IP address
    ports: list[int]
    timeout: float


@dataclass(frozen=True)
class ForkState:
    order: ForkOrder
    phase: ForkPhase
    fingerprint: str = ""  # of the seed's weights, once they are copied
    problem: Problem | None = None


@dataclass(frozen=True)
class JobState:
    revision: int
    attempt: int  # the highest that the job has accepted
    source: SourceState | None  # None until the folder has been scanned
    groups: list[GroupState]
    adapter_path: str | None = None  # where the engine beside this job finds the staged adapter
    fork: ForkState | None = None
    parts: list[PartInfo] = field(default_factory=list)
    briefing: str = ""  # the stamp of the last
    assembling: Mark | None = None
    relay: RelayState = RelayState()

    @property
    def busy(self) -> bool:
        return self.relay.loading or any(group.phase == "Updating" for group in self.groups)
