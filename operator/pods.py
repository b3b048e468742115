"""Reads pods, and writes the few things that the operator keeps on them."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from weightsync import contract
from weightsync.contract import Evidence
from weightsync.operator.resource import (
    READY_GATE,
    RECORD_ANNOTATION,
    SEED_ANNOTATION,
    SEED_CONTAINER,
    SEED_FILE,
    VERSION_LABEL,
    Selector,
)

Json = dict[str, Any]
BOOT_WEIGHTS, UNKNOWN_WEIGHTS = "", "unknown"


@dataclass(frozen=True)
class Record:
    """What one container's engine holds. It lives on the pod, so it outlasts operator and job."""

    container: str
    attempt: int = 0
    name: str = ""
    digest: str = ""  # empty if an update was lost track of, so that it may hold either version
    evidence: Evidence | None = None
    failed: bool = False
    base: str = BOOT_WEIGHTS  # the digest of its whole weights, beneath any adapter
    adapter: str | None = None  # the name of one that it may hold
    sequence: int = 0  # the target's, when that was this version

    @property
    def certain(self) -> bool:
        return bool(self.digest) and not self.failed


@dataclass(frozen=True)
class Container:
    """One run of a container. Its key changes when it restarts."""

    namespace: str
    pod: str
    name: str
    key: str
    ip: str
    command: tuple[str, ...] = ()


@dataclass(frozen=True)
class Build:
    """What decides the model that a container runs, as far as a pod shows it."""

    recipe: str
    image_id: str | None  # None until the image has been pulled

    def matches(self, other: "Build") -> bool:
        return self.recipe == other.recipe and len({self.image_id, other.image_id} - {None}) < 2


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    labels: Mapping[str, str]
    containers: Mapping[str, Container | None]  # in order; None while not running
    record: Record | None = None
    has_gate: bool = True
    gate: bool | None = None
    controlled: bool = True  # something would recreate it
    leaving: bool = False
    hindrance: str = ""  # such as " (ImagePullBackOff)"
    ip: str | None = None
    builds: Mapping[str, Build] = field(default_factory=dict)  # by container
    takes_seed: bool = False  # it has the init container that waits for `seed_flags`
    seed_flags: str | None = None
    node: str = ""
    ready: bool = False

    def build(self, name: str | None) -> Build:
        return self.builds[name or next(iter(self.builds))]

    def container(self, name: str | None) -> Container | None:
        return self.containers.get(name or next(iter(self.containers)))


@dataclass(frozen=True)
class Marks:
    """What a pod should carry. A gate of None leaves the gate alone."""

    record: Record | None
    gate: bool | None
    why: str = ""

    @property
    def label(self) -> str | None:
        return self.record.name if self.record and self.record.certain else None


def read_pod(body: Json) -> Pod:
    metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
    running = {
        each["name"]: each["containerID"]
        for each in status.get("containerStatuses", [])
        if "running" in each.get("state", {}) and "containerID" in each and status.get("podIP")
    }
    containers = {
        each["name"]: Container(
            metadata["namespace"],
            metadata["name"],
            each["name"],
            f"{metadata['uid']}/{running[each['name']].rpartition('/')[2]}",
            status["podIP"],
            tuple(each.get("command", ())),
        )
        if each["name"] in running
        else None
        for each in spec["containers"]
    }
    record = None
    with suppress(KeyError, ValueError):
        record = contract.decode(Record, metadata["annotations"][RECORD_ANNOTATION])
    conditions = {each["type"]: each["status"] == "True" for each in status.get("conditions", [])}
    reasons = [
        each.get("state", {}).get("waiting", {}).get("reason")
        for each in status.get("containerStatuses", [])
    ]
    reasons += [
        each.get("reason")
        for each in status.get("conditions", [])
        if each["type"] == "PodScheduled"
    ]
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        labels=metadata.get("labels", {}),
        containers=containers,
        record=record,
        has_gate={"conditionType": READY_GATE} in spec.get("readinessGates", []),
        gate=conditions.get(READY_GATE),
        controlled=any(owner.get("controller") for owner in metadata.get("ownerReferences", [])),
        leaving="deletionTimestamp" in metadata or status.get("phase") in ("Succeeded", "Failed"),
        hindrance=next((f" ({reason})" for reason in reasons if reason), ""),
        ip=status.get("podIP"),
        builds={each["name"]: _build(each, body) for each in spec["containers"]},
        takes_seed=any(each["name"] == SEED_CONTAINER for each in spec.get("initContainers", [])),
        seed_flags=metadata.get("annotations", {}).get(SEED_ANNOTATION),
        ready=conditions.get("Ready", False),
        node=spec.get("nodeName", ""),
    )


def _build(container: Json, pod: Json) -> Build:
    spec, status = pod["spec"], pod.get("status", {})
    words = " ".join([*container.get("command", ()), *container.get("args", ())])
    recipe: list[object] = [words.replace(f" --config {SEED_FILE}", "")]
    recipe += [container.get(key) for key in ("image", "env", "envFrom")]
    # A tag can move. An init container from the same image shows where it points on this node.
    alike = {
        each["name"]
        for each in [*spec["containers"], *spec.get("initContainers", ())]
        if each.get("image") == container.get("image")
    }
    ids = [
        each["imageID"]
        for each in [*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ())]
        if each["name"] in alike and each.get("imageID")
    ]
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
    return Build(digest, next(iter(ids), None))


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return selector.match_labels.items() <= labels.items() and all(
        (labels.get(each.key) in each.values if each.values else each.key in labels)
        == (each.operator in ("In", "Exists"))
        for each in selector.match_expressions
    )


def metadata_patch(pod: Pod, marks: Marks) -> Json | None:
    if pod.record == marks.record and pod.labels.get(VERSION_LABEL) == marks.label:
        return None
    record = contract.encode(marks.record).decode() if marks.record else None
    # With the UID, the patch cannot land on a new pod of the same name.
    return {
        "metadata": {
            "uid": pod.uid,
            "labels": {VERSION_LABEL: marks.label},
            "annotations": {RECORD_ANNOTATION: record},
        }
    }


def seed_patch(pod: Pod, flags: str) -> Json:
    return {"metadata": {"uid": pod.uid, "annotations": {SEED_ANNOTATION: flags}}}


def gate_patch(pod: Pod, marks: Marks, now: datetime) -> Json | None:
    if marks.gate is None or marks.gate == pod.gate or not pod.has_gate:
        return None
    condition = {
        "type": READY_GATE,
        "status": str(marks.gate),
        "reason": marks.why,
        "lastTransitionTime": now.strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    return {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}
