"""One resource over several kinds of real engine."""

import json

import pytest

from hack import lab
from hack.kubectl import OPERATOR_NAMESPACE, condition, kubectl
from tests.cluster import real_engines
from tests.cluster.fleet import JOB, gate_of, signal_in
from tests.cluster.real_engines import answers, scale
from tests.engines.subject import KEY, PROMPT
from tests.models import greedy_tokens

pytestmark = pytest.mark.cluster


def test_vllm_and_sglang_are_updated_and_a_new_sglang_forks(fleet, models):
    def assert_served(step, model, sglangs):
        total, truth = 1 + sglangs, greedy_tokens(models / model, PROMPT, 12)
        fleet.wait_for("Ready", "Synced", f"{total} of {total} pods serve {step}", seconds=400)
        assert answers(fleet, "vllm") + answers(fleet, "sglang") == [truth] * total

    real_engines.create_key(fleet)
    fleet.apply(rollouts=[real_engines.vllm(fleet), real_engines.sglang(fleet, bootstrap="Seed")])
    fleet.wait_for(
        "Ready", "SecretUnavailable", "no Secret engine with the label weightsync.dev/name=policy"
    )
    real_engines.opt_in_key(fleet)
    for step, model in (("step-1", "a"), ("step-2", "b")):
        fleet.save(step, model)
        assert_served(step, model, sglangs=1)

    history, (seed,) = fleet.resource()["status"]["history"], fleet.pods("sglang")
    scale(fleet, 1, 2)
    assert_served("step-2", "b", sglangs=2)
    assert "has copied step-2 from its seed" in dict(fleet.events())["Forked"]
    assert fleet.resource()["status"]["history"] == history  # the trainer sent nothing
    lab.wait_until(
        lambda: not signal_in(fleet.namespace, seed["metadata"]["name"], JOB, 0),
        "the seed's job to end",
    )
    fleet.save("step-3", "a")
    assert_served("step-3", "a", sglangs=2)

    assert {each["evidence"] for each in fleet.resource()["status"]["history"]} == {"Checksummed"}
    logs = fleet.kubectl("logs", "deployment/policy-trainer")
    assert "step-3 on policy-sglang" in logs
    logs += kubectl("logs", "-n", OPERATOR_NAMESPACE, "deployment/weightsync")
    assert KEY not in logs + json.dumps([fleet.resource(), fleet.events(), fleet.pods("sglang")])


@pytest.mark.extended
@pytest.mark.parametrize("engines", [["vllm", "swift"], ["sglang"]], ids="-".join)
def test_late_pods_get_base_and_adapter_and_then_only_adapters_move(
    fleet, models, adapters, engines
):
    def assert_served(step, base, adapter=None):
        message = f"{len(engines)} of {len(engines)} pods serve {step}"
        fleet.wait_for("Ready", "Synced", message, seconds=400)
        truth = greedy_tokens(models / base, PROMPT, 12, adapter and adapters / adapter)
        for engine in engines:
            assert answers(fleet, engine, adapter and "policy") == [truth]

    real_engines.create_key(fleet)
    real_engines.opt_in_key(fleet)
    rollouts = {
        "vllm": real_engines.vllm(fleet, "--enable-lora"),
        "sglang": real_engines.sglang(fleet, *lab.SGLANG_LORA),
        "swift": real_engines.swift(fleet, "--vllm_enable_lora", "true"),
    }
    fleet.save("step-1", "a")
    fleet.save("step-2", adapters / "x")
    fleet.apply(rollouts=[rollouts[engine] for engine in engines])
    assert_served("step-2", "a", "x")
    assert fleet.resource()["status"]["current"]["base"]["name"] == "step-1"

    fleet.save("step-3", adapters / "y")
    if "swift" in engines:  # it cannot pause, so it leaves its Service meanwhile
        drained = lab.wait_until(
            lambda: gate_of(pod := fleet.pods("swift")[0]) == "False" and pod, "the drain", 30
        )
        assert condition(drained, "weightsync.dev/ready")["reason"] == "Draining"
    assert_served("step-3", "a", "y")
    limit = 2 * (adapters / "y/adapter_model.safetensors").stat().st_size
    sent = [each for each in fleet.resource()["status"]["history"] if each["version"] == "step-3"]
    assert [each["bytes"] <= limit for each in sent] == [True] * len(engines)

    fleet.save("step-4", "b")
    assert_served("step-4", "b")
    for pod in fleet.pods("vllm"):
        assert real_engines.subject_in(pod, "vllm").driver.adapter_support().loaded == []
        name = pod["metadata"]["name"]
        lab.wait_until(lambda n=name: not signal_in(fleet.namespace, n, JOB, 0), "its job to end")
