"""Trainers that call publish(), with the package installed by --no-deps."""

import json
import shutil

import pytest
import torch

from hack import lab
from hack.kubectl import OPERATOR_NAMESPACE, kubectl
from tests.cluster import real_engines
from tests.cluster.fleet import JOB, signal_in
from tests.cluster.real_engines import answers
from tests.engines.subject import PROMPT
from tests.models import greedy_tokens, save_adapter, save_llama, tensors_in, version_of

pytestmark = pytest.mark.cluster
PUBLISHING = {"trainer": {"podSelector": {"matchLabels": {"app": "trainer"}}}, "source": {}}
PREAMBLE = "import weightsync, json; from safetensors.torch import load_file\n"
OBEY = """
import itertools, pathlib, time, torch, weightsync
a, b = (torch.load(f"/shared/{name}.pt") for name in "ab")
for number in itertools.count(1):
    while not (command := pathlib.Path(f"/shared/{number}.py")).exists():
        time.sleep(0.05)
    try:
        result = eval(command.read_text())
    except weightsync.SyncError as error:
        result = error
    command.with_suffix(".txt").write_text(str(result))
"""


def start(fleet, name, *arguments):
    labels = {"app": "trainer", "weightsync.dev/name": "policy"}
    spec = fleet.pod_spec("publisher", args=arguments) | {"restartPolicy": "Never"}
    metadata = {"name": name, "labels": labels}
    fleet.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def phase_of(fleet, name):
    phase = fleet.pod({"metadata": {"name": name}})["status"]["phase"]
    assert phase != "Failed", fleet.kubectl("logs", name)[-4000:]
    return phase


def finish(fleet, *names):
    lab.wait_until(lambda: {phase_of(fleet, n) for n in names} == {"Succeeded"}, "the trainer", 300)


def test_fsdp2_and_megatron_over_two_pods_reach_vllm(fleet, tmp_path):
    def trainers_answer(name):
        return json.loads((fleet.shared / f"{name}-0.json").read_text())

    for name in ("cluster/live_trainers.py", "trainers/megatron_model.py"):
        shutil.copy(lab.REPO / "tests" / name, fleet.shared)
    (fleet.shared / "prompt.json").write_text(json.dumps(PROMPT))
    shutil.rmtree(fleet.shared / "boot")
    save_llama(fleet.shared / "boot", 0, num_key_value_heads=2)
    b = save_llama(tmp_path / "b", 2, num_key_value_heads=2)
    shutil.copy(b / "model.safetensors", fleet.shared / "b.safetensors")
    fleet.apply(rollouts=[real_engines.vllm(fleet, "--enable-lora")], **PUBLISHING)
    for pod in "01":
        start(fleet, f"fsdp2-{pod}", "/shared/live_trainers.py", "fsdp2", pod)
    lab.wait_until(
        lambda: (
            {phase_of(fleet, f"fsdp2-{pod}") for pod in "01"}
            and (fleet.shared / "fsdp2-step-2-1.json").exists()
        ),
        "two steps",
        400,
    )
    fleet.wait_for("SourceReady", "PublishIncomplete", "step-3 has no part from data rank 1 of 2")
    fleet.kubectl("delete", "pod", "fsdp2-1")
    fleet.wait_for("Ready", "Synced", "1 of 1 pods serve step-2; but step-3 has no part")
    assert (
        answers(fleet, "vllm")
        == [trainers_answer("fsdp2-step-2")]
        != [trainers_answer("fsdp2-step-1")]
    )

    # The first run's half of step-3 is still there while the second publishes that name.
    for pod in "01":
        start(fleet, f"megatron-{pod}", "/shared/live_trainers.py", "megatron", pod)
    finish(fleet, "megatron-0", "megatron-1")
    assert (
        answers(fleet, "vllm")
        == [trainers_answer("megatron-step-3")]
        == [greedy_tokens(b, PROMPT, 12)]
    )
    history = fleet.resource()["status"]["history"]
    assert [(e["version"], e["evidence"]) for e in history] == [
        (f"step-{n}", "Checksummed") for n in (1, 2, 3)
    ]

    fleet.kubectl("delete", "pod", "fsdp2-0")
    save_adapter(fleet.shared / "lora", b, seed=1)
    tensors, config = "/shared/lora/adapter_model.safetensors", "/shared/lora/adapter_config.json"
    program = (
        f"weightsync.publish(load_file({tensors!r}), 'step-4', adapter='tuned', config={config!r})"
    )
    start(fleet, "lora", "-c", PREAMBLE + program)
    finish(fleet, "lora")
    assert answers(fleet, "vllm", "tuned") == [greedy_tokens(b, PROMPT, 12, fleet.shared / "lora")]


def test_wait_ends_with_no_pods_a_refusal_a_pin_or_suspend_and_survives_restarts(fleet, models):
    def run(number, command):
        (fleet.shared / "next").write_text(command)
        (fleet.shared / "next").rename(fleet.shared / f"{number}.py")
        done = fleet.shared / f"{number}.txt"
        return lab.wait_until(
            lambda: phase_of(fleet, "trainer") and done.exists() and done.read_text(), command
        )

    def publish(number, model, timeout=90):
        return run(number, f"weightsync.publish({model}, 'step-{number}').wait({timeout})")

    def patch(**spec):
        fleet.kubectl(
            "patch", "weightsync", "policy", "--type=merge", "-p", json.dumps({"spec": spec})
        )

    for name in "ab":
        torch.save(tensors_in(models / name), fleet.shared / f"{name}.pt")
    start(fleet, "trainer", "-c", OBEY)
    fleet.apply(replicas=0, **PUBLISHING)
    fleet.wait_for("Ready", "WaitingForVersion", "call weightsync.publish()")
    assert (
        publish(1, "a", 2)
        == "the ready replicas do not serve step-1 after 2 s: 0 of 0 pods serve step-1"
    )
    real_engines.scale(fleet, 0, 2)
    fleet.wait_until_served("step-1", "a")
    assert "has no place for extra" in publish(2, "{**b, 'extra': b['lm_head.weight']}")

    assert publish(3, "b") == "None"
    fleet.assert_serving("step-3", "b")
    assert (
        run(4, "sorted(each.version for each in weightsync.rollouts())") == "['step-3', 'step-3']"
    )
    patch(version="step-3")
    assert publish(5, "a") == "step-5 is not being served: the WeightSync is pinned to step-3"
    patch(version="latest", suspend=True)
    fleet.wait_for("Ready", "Synced", "serve step-3; suspended")
    assert publish(6, "a") == "step-6 is not being served: the WeightSync is suspended"
    signal_in(fleet.namespace, "trainer", JOB, 9)
    kubectl("rollout", "restart", "-n", OPERATOR_NAMESPACE, "deployment/weightsync")
    kubectl("rollout", "status", "-n", OPERATOR_NAMESPACE, "deployment/weightsync")
    patch(suspend=False)
    fleet.wait_until_served("step-6", "a")
    assert fleet.resource()["status"]["current"]["digest"] == version_of(models / "a").digest
