"""Rollouts of real engines on the tiny Llama, and what their pods answer."""

import json

from hack import lab
from hack.kubectl import is_ready
from tests.engines.subject import KEY, Subject
from weightsync.engines import DRIVERS

KEYED = {"apiKeySecretRef": {"name": "engine", "key": "admin"}}
_BOOT, _EVERYWHERE = "/shared/boot", "0.0.0.0"


def _rollout(fleet, engine, arguments, environment=(), **fields):
    spec = fleet.pod_spec(engine, args=arguments, env=[*environment])
    spec["containers"][0]["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    spec["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
    deployment = {"replicas": 1, "template": {"spec": spec}}
    return {"name": engine, "engine": engine, "deployment": deployment, **fields}


def vllm(fleet, *flags, broadcast=True):
    transfer = lab.WEIGHT_TRANSFER if broadcast else ()
    flags = ("--dtype=float32", "--skip-tokenizer-init", *transfer, *flags)
    environment = [{"name": "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "value": "1"}]
    return _rollout(
        fleet, "vllm", lab.vllm_command(_BOOT, _EVERYWHERE, 8000, *flags)[2:], environment
    )


def sglang(fleet, *flags, **fields):
    arguments = [*lab.sglang_flags(_BOOT, _EVERYWHERE, 30000), "--skip-tokenizer-init", *flags]
    return _rollout(fleet, "sglang", arguments, transfer={"backend": "gloo"}, **KEYED, **fields)


def swift(fleet, *flags):
    return _rollout(fleet, "swift", [*lab.swift_flags(_BOOT, _EVERYWHERE, 8000), *flags])


def create_key(fleet):
    fleet.kubectl("create", "secret", "generic", "engine", f"--from-literal=admin={KEY}")


def opt_in_key(fleet):
    fleet.kubectl("label", "secret", "engine", "weightsync.dev/name=policy")


def scale(fleet, index, replicas):
    path = f"/spec/rollouts/{index}/deployment/replicas"
    patch = [{"op": "replace", "path": path, "value": replicas}]
    fleet.kubectl("patch", "weightsync", "policy", "--type=json", "-p", json.dumps(patch))


def subject_in(pod, engine):
    return Subject(engine, f"http://{pod['status']['podIP']}:{DRIVERS[engine].default_port}")


def answers(fleet, engine, adapter=None):
    """From each pod of that rollout, once all are ready."""
    pods = lab.wait_until(
        lambda: all(map(is_ready, pods := fleet.pods(engine))) and pods, f"ready {engine} pods"
    )
    return [subject_in(pod, engine).generate(adapter=adapter) for pod in pods]
