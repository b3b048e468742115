"""One resource over several kinds of real engine."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hack import lab
from hack.kubectl import OPERATOR_NAMESPACE, condition, kubectl
from tests.cluster import real_engines
from tests.cluster.fleet import JOB, gate_of, signal_in
from tests.cluster.real_engines import answers, scale, subject_in
from tests.engines.subject import KEY, PROMPT
from tests.models import greedy_tokens
from tests.relay.weights import steps_from

pytestmark = pytest.mark.cluster


def test_vllm_and_sglang_take_broadcasts_a_fork_and_then_relayed_deltas(fleet, models, tmp_path):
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

    # In the same test, since starting the engines takes most of its time.
    modes = [
        {"op": "replace", "path": f"/spec/rollouts/{n}/transfer/mode", "value": "Relay"}
        for n in (0, 1)
    ]
    fleet.kubectl("patch", "weightsync", "policy", "--type=json", "-p", json.dumps(modes))
    assert_twenty_deltas_arrive_under_load(fleet, steps_from(models / "b", tmp_path, 21))


def assert_twenty_deltas_arrive_under_load(fleet, steps):
    def ask_all_the_time(subject):
        count = 0
        while not done.is_set():
            count += len(subject.generate(2))
        return count

    def serve(folder):
        fleet.save(name := f"step-{100 + steps.index(folder)}", folder)
        fleet.wait_for("Ready", "Synced", f"3 of 3 pods serve {name}")
        return [each for each in fleet.resource()["status"]["history"] if each["version"] == name]

    serve(steps[0])
    subjects = [subject_in(fleet.pods(each)[0], each) for each in ("vllm", "sglang")]
    done, size = threading.Event(), (steps[0] / "model.safetensors").stat().st_size
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask_all_the_time, each) for each in subjects]
        try:
            updates = [each for folder in steps[1:] for each in serve(folder)]
        finally:
            done.set()
    assert all(each.result() for each in clients)
    outcomes = [(each["pods"], each["evidence"], each["bytes"] / 3 < size / 40) for each in updates]
    assert outcomes == [(3, "Checksummed", True)] * 20
    truth = greedy_tokens(steps[-1], PROMPT, 12)
    assert answers(fleet, "vllm") + answers(fleet, "sglang") == [truth] * 3
    assert lab.ask(subjects[1].url, "/v1/models")["data"][0]["id"] == "/shared/boot"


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
