"""The Deployments that a resource owns."""

import copy
import hashlib
import json
import re

from weightsync.engines import DRIVERS
from weightsync.errors import Problem, SyncError
from weightsync.operator.kube import ApiError, Kube
from weightsync.operator.pods import Json
from weightsync.operator.resource import (
    GROUP,
    KIND,
    NAME_LABEL,
    READY_GATE,
    ROLE_LABEL,
    SEED_ANNOTATION,
    SEED_CONTAINER,
    SEED_FILE,
    TRAINER_ROLE,
    VERSION,
    Rollout,
    Selector,
    WeightSync,
    Workload,
)

_SPEC_HASH = f"{GROUP}/spec-hash"
WAIT_FOR_SEED = f"for i in $(seq 600); do [ -s {SEED_FILE} ] && break; sleep 1; done"


def role_of(workload: Workload) -> str:
    return workload.name if isinstance(workload, Rollout) else TRAINER_ROLE


def selector_of(workload: Workload) -> Selector:
    return workload.pod_selector or Selector(match_labels={ROLE_LABEL: role_of(workload)})


def keep_deployments(kube: Kube, resource: WeightSync) -> list[Problem]:
    metadata, spec = resource.metadata, resource.spec
    declared = {
        f"{metadata.name}-{role_of(each)}": each
        for each in (spec.trainer, *spec.rollouts)
        if each.deployment
    }
    if not declared and resource.status.observed_generation == metadata.generation:
        return []
    owned = {
        each["metadata"]["name"]: each
        for each in kube.list_deployments(metadata.namespace, f"{NAME_LABEL}={metadata.name}")
        if any(
            owner["uid"] == metadata.uid for owner in each["metadata"].get("ownerReferences", [])
        )
    }
    for name in owned.keys() - declared.keys():
        kube.delete_deployment(metadata.namespace, name)
    problems = []
    for name, workload in declared.items():
        try:
            wanted = deployment_for(resource, name, workload)
        except SyncError as error:
            problems.append(Problem("InvalidSpec", f"rollout {role_of(workload)}: {error}"))
            continue
        except (AttributeError, LookupError, TypeError) as error:
            message = (
                f"the template of {role_of(workload)} is not a pod template with its container"
            )
            problems.append(Problem("InvalidSpec", f"{message}: {error!r}"))
            continue
        try:
            if name not in owned or _has_drifted(owned[name], wanted):
                kube.apply_deployment(wanted, exists=name in owned)
        except ApiError as error:
            if error.status in (0, 429, 503, 504):
                raise
            problems.append(Problem("DeploymentRejected", f"Deployment {name}: {error}"))
        for condition in owned.get(name, {}).get("status", {}).get("conditions", []):
            if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
                problems.append(
                    Problem(
                        "DeploymentRejected", f"Deployment {name}: {condition['message'][:900]}"
                    )
                )
    return problems


def _has_drifted(actual: Json, wanted: Json) -> bool:
    stamped = actual["metadata"].get("annotations", {}).get(_SPEC_HASH)
    replicas = actual["spec"]["replicas"]
    return bool(
        stamped != wanted["metadata"]["annotations"][_SPEC_HASH]
        or replicas != wanted["spec"].get("replicas", replicas)
    )


def deployment_for(resource: WeightSync, name: str, workload: Workload) -> Json:
    assert workload.deployment
    labels = {NAME_LABEL: resource.metadata.name, ROLE_LABEL: role_of(workload)}
    template = copy.deepcopy(workload.deployment.template)
    template.setdefault("metadata", {}).setdefault("labels", {}).update(labels)
    containers = template["spec"]["containers"]
    container = {each["name"]: each for each in containers}[
        workload.container or containers[0]["name"]
    ]
    spec: Json = {"selector": {"matchLabels": labels}, "template": template}
    if workload.deployment.replicas is not None:
        spec["replicas"] = workload.deployment.replicas
    if isinstance(workload, Rollout):
        _equip(template["spec"], container, workload)
    else:
        spec["strategy"] = {"type": "Recreate"}  # two trainers must not write to one folder
    digest = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:16]
    owner = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "controller": True}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {
            "name": name,
            "namespace": resource.metadata.namespace,
            "labels": labels,
            "annotations": {_SPEC_HASH: digest},
            "ownerReferences": [
                {**owner, "name": resource.metadata.name, "uid": resource.metadata.uid}
            ],
        },
        "spec": spec,
    }


def _equip(pod: Json, container: Json, rollout: Rollout) -> None:
    """Fills in only what the template leaves out."""
    driver = DRIVERS[rollout.engine]
    if (gate := {"conditionType": READY_GATE}) not in pod.setdefault("readinessGates", []):
        pod["readinessGates"].append(gate)
    # A Service named vllm would set VLLM_PORT to a URL, and vLLM would not start.
    pod.setdefault("enableServiceLinks", False)
    given = {variable["name"] for variable in container.setdefault("env", [])}
    container["env"] += [
        {"name": k, "value": v} for k, v in driver.environment.items() if k not in given
    ]
    if rollout.api_key_secret_ref and driver.api_key_variable not in (None, *given):
        source = {"secretKeyRef": rollout.api_key_secret_ref.to_json()}
        container["env"].append({"name": driver.api_key_variable, "valueFrom": source})
    health: Json = {"tcpSocket": {"port": rollout.engine_port}, "timeoutSeconds": 5}
    if driver.health_path:
        health["httpGet"] = {**health.pop("tcpSocket"), "path": driver.health_path}
    container.setdefault("startupProbe", {**health, "periodSeconds": 2, "failureThreshold": 1800})
    container.setdefault("readinessProbe", {**health, "periodSeconds": 5})
    if rollout.bootstrap == "Seed":
        _equip_for_seed(pod, container)


def _equip_for_seed(pod: Json, container: Json) -> None:
    if any(each["name"] == SEED_CONTAINER for each in pod.get("initContainers") or ()):
        return
    words = [*container.get("command", ()), *container.get("args", ())]
    if not any(SEED_FILE in word for word in words):
        # Added arguments would not reach SGLang from behind a shell, and it takes only one file.
        if not words or any(re.fullmatch(r"-[a-z]*c|--config(=.*)?", word) for word in words):
            message = f"for bootstrap: Seed, give SGLang --config {SEED_FILE}, and no other file"
            raise SyncError("InvalidSpec", message)
        container["args"] = [*container.get("args", ()), "--config", SEED_FILE]
    folder, _, name = SEED_FILE.rpartition("/")
    field = {"fieldPath": f"metadata.annotations['{SEED_ANNOTATION}']"}
    pod.setdefault("volumes", []).append(
        {"name": SEED_CONTAINER, "downwardAPI": {"items": [{"path": name, "fieldRef": field}]}}
    )
    mount = {"name": SEED_CONTAINER, "mountPath": folder, "readOnly": True}
    container.setdefault("volumeMounts", []).append(mount)
    # With the engine's own settings, it passes the same quotas and policies.
    shared = ("image", "imagePullPolicy", "resources", "securityContext")
    pod.setdefault("initContainers", []).append(
        {
            **{key: container[key] for key in shared if key in container},
            "name": SEED_CONTAINER,
            "command": ["sh", "-c", WAIT_FOR_SEED],
            "volumeMounts": [mount],
        }
    )
