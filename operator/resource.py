"""The WeightSync resource. The CRD and the reference page are generated from this model."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from weightsync import units
from weightsync.contract import Backend, Evidence, InFlight, Result
from weightsync.engines import DRIVERS

GROUP, VERSION, KIND, PLURAL = "weightsync.dev", "v1alpha1", "WeightSync", "weightsyncs"
NAME_LABEL = f"{GROUP}/name"
ROLE_LABEL = f"{GROUP}/role"
VERSION_LABEL = f"{GROUP}/version"
READY_GATE = f"{GROUP}/ready"
RECORD_ANNOTATION = f"{GROUP}/record"
SEED_ANNOTATION = f"{GROUP}/seed"
SEED_CONTAINER, SEED_FILE = "weightsync-seed", "/weightsync/seed.yaml"
FINALIZER = f"{GROUP}/cleanup"
LATEST = "latest"
TRAINER_ROLE = "trainer"

_DNS_LABEL = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
_LABEL_VALUE = r"^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$"
_ABSOLUTE = ("self.startsWith('/')", "must be an absolute path")
_ONE_WAY_TO_FIND_PODS = (
    "has(self.podSelector) != has(self.deployment)",
    "give either podSelector or deployment",
)


def _rules(*rules: tuple[str, str]) -> dict[str, Any]:
    return {"x-kubernetes-validations": [{"rule": rule, "message": text} for rule, text in rules]}


def _keyed_by(key: str) -> dict[str, Any]:
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


class _Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, use_attribute_docstrings=True, frozen=True
    )

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Requirement(_Model):
    model_config = ConfigDict(
        json_schema_extra=_rules(
            (
                "(self.operator in ['In', 'NotIn']) == (size(self.values) > 0)",
                "In and NotIn need values; Exists and DoesNotExist take none",
            )
        )
    )
    key: str
    """The label's key."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label relates to the values."""
    values: list[str] = []
    """The values, for In and NotIn."""


class Selector(_Model):
    model_config = ConfigDict(
        json_schema_extra=_rules(
            (
                "size(self.matchLabels) + size(self.matchExpressions) > 0",
                "give matchLabels or matchExpressions",
            )
        )
    )
    match_labels: dict[str, str] = {}
    """Labels that a pod must have."""
    match_expressions: list[Requirement] = Field([], max_length=32)
    """Requirements that a pod's labels must meet."""


class OwnedDeployment(_Model):
    replicas: int | None = Field(None, ge=0, le=1000)
    """How many pods to run. Leave it out to let an autoscaler decide."""
    template: dict[str, Any] = Field(
        json_schema_extra={"x-kubernetes-preserve-unknown-fields": True}
    )
    """A pod template. The operator adds its labels, and for a rollout the readiness gate, any
    missing probes and the engine's environment."""


class Workload(_Model):
    model_config = ConfigDict(json_schema_extra=_rules(_ONE_WAY_TO_FIND_PODS))
    pod_selector: Selector | None = None
    """Adopts existing pods of any workload kind. They must opt in with the label
    weightsync.dev/name, set to this resource's name."""
    deployment: OwnedDeployment | None = None
    """Has the operator create and own a Deployment."""
    container: str | None = Field(None, max_length=63, pattern=_DNS_LABEL)
    """The container to use. The default is the pod's first."""


class Source(_Model):
    model_config = ConfigDict(
        json_schema_extra=_rules(
            (
                "has(self.path) || !has(self.config)",
                "config goes with path: publish() takes its own",
            )
        )
    )
    path: str | None = Field(None, max_length=4096, json_schema_extra=_rules(_ABSOLUTE))
    """In the trainer's container: one checkpoint or PEFT LoRA adapter, or a folder of them named
    step-N, checkpoint-N, global_step_N or iter_N. Leave it out if the trainer calls publish()."""
    config: str | None = Field(None, max_length=4096, json_schema_extra=_rules(_ABSOLUTE))
    """In the trainer's container: the model's Hugging Face config.json, or its folder, for
    checkpoints that have none."""
    adapter_name: str | None = Field(None, max_length=128, pattern=units.ADAPTER_NAME_PATTERN)
    """The name by which requests ask for an adapter in path. The default is the resource's."""
    retain: int = Field(2, ge=1, le=16)
    """How many versions each Relay pod keeps, to roll back to with no trainer. All but the newest
    take only the memory of what has changed since."""


class Transfer(_Model):
    model_config = ConfigDict(
        json_schema_extra=_rules(
            (
                "self.mode == 'Relay' || self.stagingDir == ''",
                "stagingDir goes with mode: Relay",
            )
        )
    )
    mode: Literal["Broadcast", "Relay"] = "Broadcast"
    """Broadcast: the trainer pod's job joins the engines' own process groups. Relay: jobs pass
    deltas from pod to pod while the engines serve, and each engine then loads a local copy."""
    backend: Backend = "nccl"
    """The library that carries the broadcast. With gloo, which only SGLang has, the trainer's pod
    needs no GPU."""
    bucket_size: str = Field(
        units.DEFAULT_BUCKET,
        max_length=16,
        pattern=units.SIZE_PATTERN,
        json_schema_extra=_rules(
            (
                "!quantity(self).isLessThan(quantity('1Ki'))"
                " && !quantity(self).isGreaterThan(quantity('16Gi'))",
                "must be between 1Ki and 16Gi",
            )
        ),
    )
    """Bytes in one broadcast. Each group's sender holds two buckets in host memory and two on its
    GPU, and each engine rank holds two. In Relay, SGLang is handed buckets through /dev/shm."""
    max_group_size: int = Field(8, ge=1, le=128)
    """The most pods that share one broadcast. A failed transfer reaches only its own group.
    With ms-swift, each pod has a group of its own."""
    staging_dir: str = Field(
        "",
        max_length=4096,
        json_schema_extra=_rules(("self == '' || self.startsWith('/')", _ABSOLUTE[1])),
    )
    """In the engine's container: a folder for Relay's copy of the model. The default is the
    container's own memory."""


class Strategy(_Model):
    in_flight: InFlight | None = None
    """What an update does to running requests. Keep freezes them, and they go on with the new
    weights. Drain lets them finish first. Abort ends them. With Drain and Abort, vLLM answers 503
    to new requests until the update ends; with Keep, they wait. The default is Keep, but ms-swift
    has only Drain."""
    max_lag: int | None = Field(None, ge=0, le=1_000_000)
    """How many versions a pod may be behind the target and be ready. If no ready pod is that
    close, it counts from the newest ready one, so some always are. The default is no limit."""


class SecretKey(_Model):
    name: str = Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
    """The Secret's name. It must opt in with the label weightsync.dev/name."""
    key: str = Field(min_length=1, max_length=253)
    """The key within it."""


class Rollout(Workload):
    model_config = ConfigDict(
        json_schema_extra=_rules(
            _ONE_WAY_TO_FIND_PODS,
            (
                "self.engine == 'sglang' || self.transfer.backend == 'nccl'",
                "only SGLang has the gloo backend",
            ),
            (
                "self.engine != 'sglang' || self.strategy.?inFlight.orValue('') != 'Drain'",
                "SGLang has no Drain mode",
            ),
            (
                "self.engine != 'swift' || self.strategy.?inFlight.orValue('Drain') == 'Drain'",
                "ms-swift cannot pause, so it has only the Drain mode",
            ),
            (
                "self.engine == 'sglang' || self.bootstrap != 'Seed'",
                "only SGLang forks from a seed",
            ),
            (
                "self.engine != 'swift' || self.transfer.mode != 'Relay'",
                "ms-swift cannot load a local copy, so it has only the Broadcast mode",
            ),
        )
    )
    name: str = Field(
        max_length=40,
        pattern=_DNS_LABEL,
        json_schema_extra=_rules((f"self != '{TRAINER_ROLE}'", "that name is the trainer's")),
    )
    """Unique within this resource. An owned Deployment is named RESOURCE-NAME."""
    engine: Literal["vllm", "sglang", "swift"]
    """The inference engine that the pods run. swift is ms-swift's `swift rollout`."""
    port: int | None = Field(None, ge=1, le=65535)
    """The engine's HTTP port. The default is the engine's own: 30000 for SGLang, else 8000."""
    api_key_secret_ref: SecretKey | None = None
    """The key for the engine's control routes. SGLang 1.0 needs one. An owned Deployment of SGLang
    is started with it."""
    bootstrap: Literal["Sync", "Seed"] = "Sync"
    """How a new pod gets its first weights. Sync: it boots, and is then updated. Seed: a new SGLang
    pod copies them from a running one as it boots, and falls back to Sync."""
    recovery: Literal["Evict", "Manual"] = "Evict"
    """What happens to a pod whose engine no longer answers after a failed update. Either way it
    takes no traffic."""
    transfer: Transfer = Transfer()
    """How weights travel."""
    strategy: Strategy = Strategy()
    """How an update treats traffic."""

    @property
    def engine_port(self) -> int:
        return self.port or DRIVERS[self.engine].default_port

    @property
    def in_flight(self) -> InFlight:
        return self.strategy.in_flight or DRIVERS[self.engine].in_flight_modes[0]

    @property
    def relays(self) -> bool:
        return self.transfer.mode == "Relay"

    @property
    def hosts_its_group(self) -> bool:
        return DRIVERS[self.engine].wire == "engine_hosted"

    @property
    def group_limit(self) -> int:
        return 1 if self.hosts_its_group else self.transfer.max_group_size


class PortRange(_Model):
    model_config = ConfigDict(
        json_schema_extra=_rules(
            (
                "self.from < self.to",
                "from must be below to: the job takes one port, and each group one",
            )
        )
    )
    first: int = Field(29500, alias="from", ge=1024, le=65535)
    """The first port."""
    last: int = Field(29999, alias="to", ge=1024, le=65535)
    """The last port."""


class Spec(_Model):
    trainer: Workload
    """The trainer's pods. One of them sends. With publish(), all are asked for their parts."""
    source: Source = Source()
    """Where versions come from."""
    version: str = Field(LATEST, max_length=63, pattern=_LABEL_VALUE)
    """latest follows the highest finished step, or the last version published. A name pins that
    version, and can roll back to a folder. Pods follow a pinned name if it is saved again."""
    rollouts: list[Rollout] = Field(
        min_length=1, max_length=16, json_schema_extra=_keyed_by("name")
    )
    """The inference pods. A pod that several rollouts select belongs to the first."""
    ports: PortRange = PortRange()
    """Ports that the operator may use in the pods. Taken ones are skipped."""
    launch: Literal["Exec"] = "Exec"
    """Exec: the operator starts the job with the trainer container's own Python."""
    timeout: str = Field(
        units.DEFAULT_TIMEOUT,
        max_length=24,
        pattern=units.DURATION_PATTERN,
        json_schema_extra=_rules(
            (
                "duration(self) >= duration('5s') && duration(self) <= duration('24h')",
                "must be between 5s and 24h",
            )
        ),
    )
    """The longest that one update of one group may take. In Relay, a pod has this long to
    stage, and as long again to load."""
    suspend: bool = False
    """Keeps the target as it is, whatever is saved, published or pinned. Pods are still brought to
    that target."""

    @property
    def pinned(self) -> str | None:
        return None if self.version == LATEST else self.version

    @property
    def patience(self) -> float:
        """Seconds to wait for a step that should be quick, such as forming a group."""
        return min(60.0, units.seconds(self.timeout))


class BaseRef(_Model):
    name: str
    """The version's name."""
    digest: str
    """Its digest."""


class VersionRef(_Model):
    name: str
    """The version's name."""
    digest: str
    """Covers tensor names, dtypes, shapes and bytes."""
    sequence: int
    """Rises by one each time the target changes."""
    adapter: str | None = None
    """If it is a LoRA adapter, the name by which requests ask for it."""
    base: BaseRef | None = None
    """The whole version beneath an adapter. With none, it lies on the pods' boot weights."""


Phase = Literal["Starting", "Forking", "Waiting", "Joining", "Updating", "Refused", "Failed"]


class Lagging(_Model):
    pod: str
    """The pod's name."""
    phase: Phase
    """Where it stands."""
    since: datetime
    """When it entered this phase."""
    reason: str | None = None
    """What holds it up."""
    message: str | None = None
    """The cause, in words."""


class PastUpdate(_Model):
    attempt: int
    """The attempt's number."""
    version: str
    """The version's name."""
    pods: int
    """Pods in the group, or that were relayed to together."""
    outcome: Result
    """The worst outcome among those pods."""
    evidence: Evidence | None = None
    """The weakest evidence among the updated pods."""
    bytes: int
    """Bytes sent. In Relay, the sum of what the pods received."""
    seconds: float
    """From the first check to the last resume."""
    longest_pause: float
    """Seconds for which the slowest updated pod was paused."""


class JobLease(_Model):
    pod: str
    """The trainer pod."""
    container: str
    """Its UID and container id."""
    port: int
    """The job's port."""


class GroupLease(_Model):
    id: int
    """The attempt that formed the group."""
    port: int
    """The port at which its members meet."""
    pods: list[str]
    """Its members."""
    update: int | None = None
    """The attempt that is updating it. If the job is lost meanwhile, these pods are in doubt."""
    adapter_only: bool | None = None
    """Whether that update leaves the weights beneath an adapter alone."""


class RelayLease(_Model):
    update: int
    """The attempt. If a pod's job is lost meanwhile, that pod is in doubt."""
    pods: list[str]
    """Those that have not finished it."""
    adapter_only: bool | None = None
    """Whether it leaves the weights beneath an adapter alone."""


class ForkLease(_Model):
    pod: str
    """The new pod."""
    seed: str
    """The pod that it copies."""
    ports: list[int]
    """On the seed, one for each rank."""


class Condition(_Model):
    type: str
    """Ready, Reconciling, Stalled or SourceReady."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, as one word."""
    message: str
    """Why, in words."""
    last_transition_time: datetime
    """When the status last changed."""
    observed_generation: int
    """The generation that it describes."""


class Status(_Model):
    # Tools that read kstatus take a resource with no status for a healthy one.
    observed_generation: int = -1
    """The generation of the spec that this status describes."""
    target: VersionRef | None = None
    """The version that pods should serve."""
    current: VersionRef | None = None
    """The last version that every replica served."""
    replicas: int = 0
    """Rollout pods found."""
    updated_replicas: int = 0
    """Those that serve the target."""
    lagging: list[Lagging] = []
    """Up to 20 pods that are behind or in trouble, those with a problem first."""
    history: list[PastUpdate] = []
    """The last 10 updates, oldest first."""
    attempt: int = 0
    """The number of the last command. Jobs refuse any that is not newer."""
    job: JobLease | None = None
    """Where the job runs."""
    groups: list[GroupLease] = []
    """The process groups, and the ports leased to them."""
    relays: list[RelayLease] = []
    """The Relay updates that are running."""
    forks: list[ForkLease] = []
    """The pods that are forking from a seed."""
    conditions: Annotated[list[Condition], Field(json_schema_extra=_keyed_by("type"))] = []
    """Ready, Reconciling and Stalled are as kstatus reads them."""

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)


class Metadata(_Model):
    name: str
    namespace: str
    uid: str
    generation: int
    resource_version: str
    creation_timestamp: datetime
    deletion_timestamp: datetime | None = None
    finalizers: list[str] = []


class WeightSync(_Model):
    """Makes a set of inference pods serve one version of a trainer's weights."""

    model_config = ConfigDict(
        json_schema_extra=_rules(
            ("size(self.metadata.name) <= 63", "the name goes in a label, so at most 63 characters")
        )
    )
    metadata: Metadata
    spec: Spec
    """What should be served, and where."""
    status: Status = Status()
    """What is served."""

    @property
    def adapter_name(self) -> str:
        return self.spec.source.adapter_name or self.metadata.name
