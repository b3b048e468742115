"""The Deployments that a resource owns."""

import copy
import hashlib
import json

from weightsync.engines import DRIVERS
from weightsync.errors import Problem
from weightsync.operator.kube import ApiError, Kube
from weightsync.operator.pods import Json
from weightsync.operator.resource import (
    GROUP,
    KIND,
    NAME_LABEL,
    READY_GATE,
    ROLE_LABEL,
    TRAINER_ROLE,
    VERSION,
    Rollout,
    Selector,
    WeightSync,
    Workload,
)

_SPEC_HASH = f"{GROUP}/spec-hash"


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
    health = {
        "httpGet": {"path": driver.health_path, "port": rollout.engine_port},
        "timeoutSeconds": 5,
    }
    container.setdefault("startupProbe", {**health, "periodSeconds": 2, "failureThreshold": 1800})
    container.setdefault("readinessProbe", {**health, "periodSeconds": 5})
