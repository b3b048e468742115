"""One resource over real vLLM and real SGLang."""

import json

import pytest

from hack import lab
from hack.kubectl import OPERATOR_NAMESPACE, is_ready, kubectl
from tests.engines.subject import KEY, PROMPT, Subject
from tests.models import greedy_tokens

pytestmark = pytest.mark.cluster


def test_one_resource_updates_vllm_and_sglang(fleet, models):
    def rollout(engine, arguments, **fields):
        spec = fleet.pod_spec(engine, args=[*arguments, "--skip-tokenizer-init"])
        spec["containers"][0]["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
        spec["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        return {
            "name": engine,
            "engine": engine,
            "deployment": {"template": {"spec": spec}},
            **fields,
        }

    vllm = lab.vllm_command(
        "/shared/boot", "0.0.0.0", 8000, "--dtype=float32", *lab.WEIGHT_TRANSFER
    )
    keyed = {"transfer": {"backend": "gloo"}, "apiKeySecretRef": {"name": "engine", "key": "admin"}}
    fleet.kubectl("create", "secret", "generic", "engine", f"--from-literal=admin={KEY}")
    fleet.apply(
        rollouts=[
            rollout("vllm", vllm[2:]),
            rollout("sglang", lab.sglang_flags("/shared/boot", "0.0.0.0", 30000), **keyed),
        ]
    )
    fleet.wait_for(
        "Ready", "SecretUnavailable", "no Secret engine with the label weightsync.dev/name=policy"
    )
    fleet.kubectl("label", "secret", "engine", "weightsync.dev/name=policy")

    for step, model in (("step-1", "a"), ("step-2", "b"), ("step-3", "a")):
        fleet.save(step, model)
        fleet.wait_for("Ready", "Synced", f"2 of 2 pods serve {step}", seconds=400)
        for engine, port in (("vllm", 8000), ("sglang", 30000)):
            (pod,) = lab.wait_until(lambda e=engine: [*filter(is_ready, fleet.pods(e))], engine)
            answer = Subject(engine, f"http://{pod['status']['podIP']}:{port}").generate()
            assert answer == greedy_tokens(models / model, PROMPT, 12)
    assert {update["evidence"] for update in fleet.resource()["status"]["history"]} == {
        "Checksummed"
    }
    logs = fleet.kubectl("logs", "deployment/policy-trainer")
    assert "step-3 on policy-sglang" in logs
    logs += kubectl("logs", "-n", OPERATOR_NAMESPACE, "deployment/weightsync")
    assert KEY not in logs + json.dumps([fleet.resource(), fleet.events(), fleet.pods("sglang")])
