"""Relay on the cluster."""

import json
import signal
import time

import pytest
import torch

from hack import lab
from hack.kubectl import condition, is_ready
from tests.cluster.fleet import JOB, calls_to, gate_of, plant, signal_in
from tests.cluster.real_engines import scale
from tests.models import altered
from tests.relay.weights import steps_from

pytestmark = pytest.mark.cluster
RELAY = {"transfer": {"mode": "Relay"}}


def doubles(fleet, replicas, spec=None):
    template = {"spec": spec or fleet.double_spec()}
    return {"deployment": {"replicas": replicas, "template": template}, **RELAY}


def patch(fleet, **spec):
    fleet.kubectl("patch", "weightsync", "policy", "--type=merge", "-p", json.dumps({"spec": spec}))


def test_pods_recover_join_and_roll_back_with_the_trainer_gone(fleet, models, tmp_path):
    first, second = steps_from(models / "a", tmp_path, 2)
    fleet.save("step-1", first)
    fleet.apply()
    fleet.wait_until_served("step-1", first)
    fleet.apply(rollout=doubles(fleet, 2))  # from Broadcast, so step-1 is staged but not loaded
    fleet.wait_for("Ready", "Synced")
    for pod in fleet.pods():
        look = ("exec", pod["metadata"]["name"], "--", "sh", "-c", "ls /tmp/weightsync-*/* || true")
        lab.wait_until(lambda look=look: "safetensors" in fleet.kubectl(*look), "a staged copy")

    victim = fleet.pods()[0]
    plant(victim, reload_weights="freeze")
    fleet.save("step-2", second)
    lab.wait_until(lambda: calls_to(victim).count("reload_weights") == 1, "the load to begin")
    assert signal_in(fleet.namespace, victim["metadata"]["name"], JOB, signal.SIGKILL)
    plant(victim, reload_weights="break", thaw=True)
    lab.wait_until(lambda: gate_of(fleet.pod(victim)) == "False", "the gate to close")
    plant(victim)
    fleet.wait_until_served("step-2", second)

    patch(fleet, trainer={"deployment": {"replicas": 0}})
    fleet.wait_for("SourceReady", "TrainerNotRunning")
    scale(fleet, 0, 3)
    fleet.wait_until_served("step-2", second, replicas=3)
    patch(fleet, version="step-1")
    fleet.wait_until_served("step-1", first, replicas=3)
    assert fleet.resource()["status"]["groups"] == []


def test_too_little_memory_is_a_condition_and_a_disk_cures_it(fleet, models, tmp_path):
    ballast = {"mtp.weight": torch.zeros(600 << 20, dtype=torch.uint8)}  # which no engine loads
    large = altered(models / "a", tmp_path / "large", lambda tensors: tensors.update(ballast))
    spec = fleet.double_spec()
    spec["containers"][0]["resources"] = {"limits": {"memory": "700Mi"}}
    fleet.save("step-1", "b")
    fleet.apply(rollout=doubles(fleet, 1, spec))
    fleet.wait_until_served("step-1", "b", replicas=1)
    fleet.save("step-2", large)
    fleet.wait_for("Stalled", "InsufficientMemory", "raise the container's memory limit")
    fleet.assert_serving("step-1", "b")

    on_disk = {"transfer": {"mode": "Relay", "stagingDir": "/shared"}}
    fleet.apply(rollout=doubles(fleet, 1, spec) | on_disk)
    fleet.wait_until_served("step-2", "a", replicas=1)
    (pod,) = fleet.pods()
    assert (is_ready(pod), pod["status"]["containerStatuses"][0]["restartCount"]) == (True, 0)
    assert condition(fleet.resource(), "Stalled")["status"] == "False"


RESTLESS_TRAINER = """
import itertools, os, time, weightsync
from safetensors.torch import load_file, save_file
weights = {k: v.clone() for k, v in load_file("/shared/boot/model.safetensors").items()}
for step in itertools.count():
    weights["lm_head.weight"][step % 300, :8] += 1
    if os.path.exists("/shared/stop"):
        save_file(weights, "/shared/last/model.safetensors")
        weightsync.publish(weights, "last").wait()
        time.sleep(9999)
    weightsync.publish(weights, f"step-{step}")
    time.sleep(0.1)
"""


@pytest.mark.extended
def test_a_joiner_catches_up_and_some_pod_stays_ready_under_a_restless_trainer(fleet):
    trainer = fleet.pod_spec("publisher", args=["-c", RESTLESS_TRAINER])
    fleet.apply(
        rollout=doubles(fleet, 2) | {"strategy": {"maxLag": 1}},
        trainer={"deployment": {"template": {"spec": trainer}}},
        source={},
    )
    lab.wait_until(lambda: len(fleet.resource()["status"].get("history", [])) == 10, "updates")
    lab.wait_until(lambda: any(map(is_ready, fleet.pods())), "a ready pod")
    scale(fleet, 0, 3)
    were_ready, end = set(), time.monotonic() + 30
    while time.monotonic() < end or len(were_ready) < 3:
        ready = {each["metadata"]["name"] for each in fleet.pods() if is_ready(each)}
        assert ready
        assert time.monotonic() < end + 90
        were_ready |= ready
    (fleet.shared / "last").mkdir()
    (fleet.shared / "stop").touch()
    fleet.wait_until_served("last", fleet.shared / "last", replicas=3)
