"""Everything that one pass knows. Decisions are pure functions of this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal

from weightsync.contract import (
    GroupState,
    JobAddress,
    JobState,
    PartSource,
    RelayState,
    SourceState,
    UpdateOrder,
    UpdateReport,
    VersionInfo,
)
from weightsync.engines import DRIVERS
from weightsync.engines.base import EngineFacts, Pulse
from weightsync.errors import Problem
from weightsync.operator.pods import BOOT_WEIGHTS, Container, Pod, Record
from weightsync.operator.publications import Gathering, gather
from weightsync.operator.resource import RelayLease, Rollout, VersionRef, WeightSync


@dataclass(frozen=True)
class Probe:
    """What an engine last said. `pulse` is None if the engine may have changed since."""

    facts: EngineFacts | None = None
    pulse: Pulse | None = None
    problem: Problem | None = None
    silent_since: float | None = None


@dataclass(frozen=True)
class Notes:
    """What is remembered about a container between passes. A restart loses only some patience."""

    failures: int = 0
    retry_at: float = 0.0
    problem: Problem | None = None
    alone: bool = False  # it may be what breaks its groups, so its next one is its own
    refusals: Mapping[str, Problem] = field(default_factory=dict)  # by version stamp
    waiting_since: float | None = None  # for a group, or for a wave
    closed_since: float | None = None  # its gate
    last_report: int = 0
    last_broken_group: int = 0
    relayed: tuple[UpdateReport, ...] = ()  # its last few, until the rest of each wave has ended


@dataclass(frozen=True)
class Replica:
    pod: Pod
    rollout: Rollout
    container: Container | None
    record: Record | None  # only if it is this container's
    probe: Probe = Probe()
    notes: Notes = Notes()
    api_key: str | None = field(default=None, repr=False)

    @property
    def key(self) -> str:
        return self.container.key if self.container else ""

    @property
    def certain(self) -> bool:
        return self.record is not None and self.record.certain

    def serves(self, version: VersionRef | None) -> bool:
        if not (version and self.record and self.certain):
            return False
        base = version.base.digest if version.base else BOOT_WEIGHTS
        if version.adapter and (self.record.adapter, self.base) != (version.adapter, base):
            return False
        return (self.record.name, self.record.digest) == (version.name, version.digest)

    @property
    def base(self) -> str:
        return self.record.base if self.record else BOOT_WEIGHTS

    @property
    def loads_adapters_from_path(self) -> bool:
        return DRIVERS[self.rollout.engine].takes_adapters_by == "path"

    @property
    def asleep(self) -> bool:
        return self.probe.problem is not None and self.probe.problem.reason == "EngineAsleep"


@dataclass(frozen=True)
class JobView:
    trainer: Container | None = None
    state: JobState | None = None  # None while the job is being found, or is out of reach
    problem: Problem | None = None
    lost: bool = False  # the job in status will not tell how its updates ended
    retiring: bool = False  # it is outdated or in the wrong pod, so it gets no new work
    peers: tuple[Container, ...] = ()  # the trainer's other pods, if it publishes
    address: JobAddress | None = None


@dataclass(frozen=True)
class Helper:
    """A job besides the sending one. Until it runs and has answered, it has no address or state."""

    address: JobAddress | None = None
    port: int = 0
    state: JobState | None = None
    problem: Problem | None = None

    def works_on(self, lease: RelayLease | None) -> bool:
        """Until a job has been found again, it is taken to be doing what status says."""
        return bool(self.state.relay.running if self.state else lease and not self.problem)


@dataclass(frozen=True)
class Fork:
    """A new pod's way from a seed. An operator that restarts abandons it."""

    phase: Literal["Seeking", "Preparing", "Offered", "Copying", "Checking", "Abandoned"]
    since: float  # in this phase
    seed: str = ""  # its replica's key
    ports: tuple[int, ...] = ()
    record: Record | None = None  # what the new pod holds, if the copy is good
    fingerprint: str = ""


@dataclass(frozen=True)
class Errand:
    """The end of a slow call about a forking pod."""

    container: str
    problem: Problem | None = None


@dataclass(frozen=True)
class Invitation:
    """This operator's calls to a group's engines. It has one for each group that it ordered."""

    sent: bool = False
    problems: Mapping[str, Problem] | None = None  # None until the engines have answered


@dataclass(frozen=True)
class Strikes:
    """Failed updates to the newest version, which may pass every check and still not load."""

    stamp: str = ""
    attempts: frozenset[int] = frozenset()
    last_at: float = 0.0
    problem: Problem | None = None


@dataclass(frozen=True)
class Snapshot:
    resource: WeightSync
    now: float
    replicas: list[Replica]
    job: JobView = JobView()
    invitations: Mapping[int, Invitation] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)  # with finding or making rollout pods
    strays: list[Pod] = field(default_factory=list)  # opted in, but in no rollout
    strikes: Strikes = Strikes()
    helpers: Mapping[str, Helper] = field(default_factory=dict)  # by container key
    forks: Mapping[str, Fork] = field(default_factory=dict)  # these three by pod UID
    checks: Mapping[str, Errand] = field(default_factory=dict)
    rescues: Mapping[str, Errand] = field(default_factory=dict)
    zones: Mapping[str, str] = field(default_factory=dict)  # by node

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(int(self.now), UTC)

    @property
    def deleting(self) -> bool:
        return self.resource.metadata.deletion_timestamp is not None

    @property
    def groups(self) -> list[GroupState]:
        return self.job.state.groups if self.job.state else []

    @cached_property
    def group_of(self) -> dict[str, GroupState]:
        return {member.key: group for group in self.groups for member in group.order.members}

    def relay_of(self, key: str) -> RelayState | None:
        helper = self.helpers.get(key)
        return helper.state.relay if helper and helper.state else None

    @cached_property
    def relay_leases(self) -> dict[str, RelayLease]:
        return {pod: lease for lease in self.resource.status.relays for pod in lease.pods}

    @cached_property
    def relays(self) -> dict[str, RelayState]:
        return {e.key: state for e in self.replicas if (state := self.relay_of(e.key))}

    @cached_property
    def staged(self) -> list[VersionInfo]:
        """What Relay pods hold. Of two with one name, the later is the newer."""
        return [*{each: None for state in self.relays.values() for each in state.held}]

    @cached_property
    def running(self) -> dict[str, UpdateOrder]:
        """By replica key."""
        running = {key: group.running for key, group in self.group_of.items() if group.running}
        return running | {key: each.running for key, each in self.relays.items() if each.running}

    @cached_property
    def reports(self) -> list[UpdateReport]:
        """The last of each group, and one for each recent wave that has ended."""
        waves: dict[int, list[UpdateReport]] = {}
        for report in (each for replica in self.replicas for each in replica.notes.relayed):
            waves.setdefault(report.order.attempt, []).append(report)
        unfinished = {order.attempt for order in self.running.values()}
        return [group.last for group in self.groups if group.last] + [
            UpdateReport(
                reports[0].order,
                {key: outcome for each in reports for key, outcome in each.outcomes.items()},
                sum(each.bytes for each in reports),
                max(each.seconds for each in reports),
            )
            for attempt, reports in waves.items()
            if attempt not in unfinished
        ]

    @cached_property
    def freshest(self) -> dict[str, int]:
        """By rollout, the highest sequence that takes traffic, or with none, that could.

        A gate takes a while to show in a pod's readiness, so an open one is not enough.
        """
        highest: dict[str, tuple[bool, int]] = {}
        for each in self.replicas:
            if each.record and each.certain and not (each.asleep or each.probe.silent_since):
                own = each.pod.ready and bool(each.pod.gate), each.record.sequence
                highest[each.rollout.name] = max(own, highest.get(each.rollout.name, own))
        return {rollout: sequence for rollout, (_, sequence) in highest.items()}

    def is_relaying(self, replica: Replica) -> bool:
        lease = self.relay_leases.get(replica.pod.name)
        return bool(replica.container) and self.helpers.get(replica.key, Helper()).works_on(lease)

    def is_updating(self, replica: Replica) -> bool:
        if self.is_relaying(replica):
            return True
        if self.job.state is None and not self.job.lost:
            leases = self.resource.status.groups
            return any(lease.update and replica.pod.name in lease.pods for lease in leases)
        return replica.key in self.group_of and self.group_of[replica.key].phase == "Updating"

    @property
    def source(self) -> SourceState | None:
        """None until the job has looked for what the spec now asks for."""
        source, spec = self.job.state and self.job.state.source, self.resource.spec
        asked = (spec.source.path, spec.source.config, spec.pinned)
        if source and (source.order.path, source.order.config, source.order.pinned) == asked:
            return source
        return None

    @cached_property
    def gathering(self) -> Gathering:
        spec, job, target = self.resource.spec, self.job, self.resource.status.target
        if spec.source.path or not (self.source and job.state and job.trainer):
            return Gathering()
        parts = [PartSource(part, job.trainer.pod, None) for part in job.state.parts]
        for peer in job.peers:
            if (helper := self.helpers.get(peer.key)) and helper.state:
                parts += [PartSource(part, peer.pod, helper.address) for part in helper.state.parts]
        pinned = (target.name if target else "") if spec.suspend else spec.pinned
        return gather(parts, self.source, pinned, self.now)

    @property
    def looking(self) -> bool:
        """Whether an answer about the source is on its way."""
        return self.source is None and self.job.trainer is not None and self.job.problem is None
