"""Builds snapshots for the operator's pure functions."""

from dataclasses import replace
from datetime import UTC, datetime

from weightsync.contract import (
    GroupState,
    JobState,
    Outcome,
    SourceOrder,
    SourceState,
    UpdateOrder,
    UpdateReport,
    VersionInfo,
)
from weightsync.engines.base import EngineFacts, Pulse
from weightsync.operator.absorb import absorb
from weightsync.operator.groups import order_for
from weightsync.operator.plan import decide
from weightsync.operator.pods import Container, Pod, Record
from weightsync.operator.resource import Status, VersionRef, WeightSync
from weightsync.operator.snapshot import JobView, Notes, Probe, Replica, Snapshot
from weightsync.operator.status import next_status

NOW = 1_000_000.0
A, B = VersionInfo("step-1", "sha256:a", "a"), VersionInfo("step-2", "sha256:b", "b")
TRAINER = Container("default", "trainer", "main", "trainer", "10.0.0.1")
FACTS = EngineFacts("0.35.0", 1, "aligned")


def ref(version, sequence=1):
    return VersionRef(name=version.name, digest=version.digest, sequence=sequence)


def resource(rollout=None, status=None, **spec):
    selector = {"podSelector": {"matchLabels": {"app": "x"}}}
    metadata = {
        "name": "policy",
        "namespace": "default",
        "uid": "uid",
        "generation": 1,
        "resourceVersion": "1",
    }
    return WeightSync.model_validate(
        {
            "metadata": {**metadata, "creationTimestamp": datetime.fromtimestamp(NOW - 1, UTC)},
            "spec": {
                "trainer": selector,
                "source": {"path": "/run"},
                "rollouts": [{"name": "serve", "engine": "vllm", **(rollout or selector)}],
                **spec,
            },
            "status": status or Status(),
        }
    )


def replica(name, serving=None, *, gate=None, probe=None, record=None, facts=FACTS, **notes):
    if serving:
        record = Record(name, 1, serving.name, serving.digest, "Checksummed")
    container = Container("default", name, "main", name, "10.0.0.2")
    pod = Pod(name, name, {}, {"main": container}, record, gate=True if serving else gate)
    probe = probe or Probe(facts, Pulse(False, serving.name if serving else "default"))
    return Replica(pod, resource().spec.rollouts[0], container, record, probe, Notes(**notes))


def group(members, phase="Ready", attempt=1, **state):
    order = order_for(
        Snapshot(resource(), NOW, [], JobView(TRAINER)), members, attempt, 29000 + attempt
    )
    return GroupState(order, phase, **state)


def report(version, attempt=9, **outcomes):
    outcomes = {
        k: v if isinstance(v, Outcome) else Outcome(v, "Checksummed") for k, v in outcomes.items()
    }
    return UpdateReport(UpdateOrder(attempt, 1, version, "Keep", 600), outcomes)


def snapshot(replicas, groups=(), *, latest=A, held=(A, B), problem=None, of=None, **changes):
    of = of or resource()
    source = SourceState(SourceOrder("/run", of.spec.pinned, {}), latest, list(held), problem)
    job = JobView(TRAINER, JobState(1, 1, source, list(groups)))
    return replace(Snapshot(of, NOW, replicas, job), **changes)


class Pass:
    """One pass's decisions, in terms that are easy to assert on."""

    def __init__(self, observed):
        self.snapshot = absorb(observed)
        self.plan = plan = decide(self.snapshot)
        self.status = next_status(self.snapshot, plan, 1, None, [])
        self.gates = {pod.name: marks.gate for pod, marks in plan.marks}
        self.labels = {pod.name: marks.label for pod, marks in plan.marks}
        self.formed = sorted([each.key for each in members] for members in plan.form)
        self.closed = sorted(each.order.attempt for each in plan.close)
        self.delivered = {each.group.order.attempt: each.want.version for each in plan.deliver}
        (verdict,) = (c for c in self.status.conditions[:3] if c.status == "True")
        self.verdict, self.message = (verdict.type, verdict.reason), verdict.message
