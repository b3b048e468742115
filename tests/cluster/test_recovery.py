"""Faults in mid-update, with test doubles as the engines."""

import pytest

from hack.kubectl import OPERATOR_NAMESPACE, is_ready, kubectl, url_of
from hack.lab import wait_until
from tests.cluster.fleet import JOB, calls_to, gate_of, plant
from weightsync.engines.vllm import Vllm

pytestmark = pytest.mark.cluster


def start(fleet, replicas=2, **spec):
    fleet.save("step-1", "a")
    fleet.apply(replicas, **spec)
    fleet.wait_until_served("step-1", "a", replicas)
    return fleet.pods()


def hold_in_mid_update(fleet, pod, seconds):
    """Saves step-2, and returns once `pod` is paused and half loaded."""
    plant(pod, finish_weight_update=seconds)
    finishes = calls_to(pod).count("finish_weight_update")
    fleet.save("step-2", "b")
    wait_until(lambda: calls_to(pod).count("finish_weight_update") > finishes, "the update", 60)
    plant(pod)


def test_an_engine_that_keeps_old_bytes_is_out_until_it_is_loaded_whole(fleet):
    liar, honest = start(fleet)
    plant(liar, update_weights="ignore")
    fleet.save("step-2", "b")
    fleet.wait_for("Stalled", "ChecksumMismatch", liar["metadata"]["name"])
    assert not is_ready(fleet.pod(liar))
    assert Vllm(url_of(liar)).pulse().paused
    assert fleet.pod(honest)["metadata"]["labels"]["weightsync.dev/version"] == "step-2"
    assert calls_to(honest).count("pause") == 2
    plant(liar)
    fleet.wait_until_served("step-2", "b")


def test_an_engine_that_freezes_is_evicted_and_the_rest_recover(fleet):
    frozen, _ = start(fleet, timeout="8s")
    plant(frozen, update_weights="freeze")
    fleet.save("step-2", "b")
    wait_until(lambda: "Evicted" in dict(fleet.events()), "the eviction", 90)
    fleet.wait_until_served("step-2", "b")
    assert frozen["metadata"]["name"] not in [pod["metadata"]["name"] for pod in fleet.pods()]


def test_an_update_in_flight_finishes_and_the_next_takes_the_newest(fleet):
    (pod,) = start(fleet, replicas=1)
    hold_in_mid_update(fleet, pod, 6.0)
    assert gate_of(fleet.pod(pod)) == "True"
    fleet.save("step-3", "boot")
    fleet.save("step-4", "a")
    fleet.wait_until_served("step-4", "a", replicas=1)
    history = [
        (update["version"], update["outcome"]) for update in fleet.resource()["status"]["history"]
    ]
    assert history == [("step-1", "Updated"), ("step-2", "Updated"), ("step-4", "Updated")]
    fleet.save("step-4", "b")  # as a resumed trainer does
    wait_until(lambda: fleet.resource()["status"]["history"][3:], "the same name with other bytes")
    fleet.wait_until_served("step-4", "b", replicas=1)


def test_a_job_killed_in_mid_update_is_replaced_and_loads_again(fleet):
    (pod,) = start(fleet, replicas=1)
    hold_in_mid_update(fleet, pod, 3.0)
    assert fleet.signal(JOB, 9)
    wait_until(lambda: "UpdateInterrupted" in dict(fleet.events()), "the operator to notice", 60)
    fleet.wait_until_served("step-2", "b", replicas=1)


def test_a_trainer_lost_in_mid_update_takes_the_pod_out_until_one_returns(fleet):
    (pod,) = start(fleet, replicas=1)
    hold_in_mid_update(fleet, pod, 8.0)
    fleet.kubectl("scale", "deployment", "policy-trainer", "--replicas=0")
    wait_until(lambda: gate_of(fleet.pod(pod)) == "False", "the gate to close", 60)
    fleet.kubectl("scale", "deployment", "policy-trainer", "--replicas=1")
    fleet.wait_until_served("step-2", "b", replicas=1)


def test_an_update_finishes_while_the_operator_is_down(fleet):
    (pod,) = start(fleet, replicas=1)
    hold_in_mid_update(fleet, pod, 8.0)
    scale = ("scale", "-n", OPERATOR_NAMESPACE, "deployment/weightsync")
    kubectl(*scale, "--replicas=0")
    try:
        wait_until(lambda: calls_to(pod).count("resume") == 2, "the job to resume the engine", 60)
        assert fleet.resource()["status"]["current"]["name"] == "step-1"
    finally:
        kubectl(*scale, "--replicas=1")
    fleet.wait_until_served("step-2", "b", replicas=1)
    assert calls_to(pod).count("pause") == 2


def test_deleting_in_mid_update_leaves_no_engine_paused(fleet):
    (pod,) = start(fleet, replicas=1)
    hold_in_mid_update(fleet, pod, 4.0)
    fleet.kubectl("delete", "weightsync", "policy", "--cascade=orphan", "--timeout=60s")
    pulse = Vllm(url_of(pod)).pulse()
    assert (pulse.paused, pulse.label, gate_of(fleet.pod(pod))) == (False, "step-2", "True")


def test_two_trainers_on_one_host_network_share_a_range_with_a_port_taken(fleet):
    squat = "import signal, socket; s = socket.create_server(('', 30004)); signal.pause()"
    fleet.save("step-1", "a")
    for name, program in (("one", squat), ("two", "import signal; signal.pause()")):
        spec = fleet.pod_spec("trainer", command=["python3", "-c", program])
        trainer = {
            "deployment": {"template": {"spec": {**spec, "hostNetwork": True, "nodeName": "node1"}}}
        }
        fleet.apply(1, name, trainer=trainer, ports={"from": 30000, "to": 30004})
        fleet.wait_until_served("step-1", "a", replicas=1, name=name)
    statuses = [fleet.resource(name)["status"] for name in ("one", "two")]
    ports = [each["port"] for status in statuses for each in (status["job"], *status["groups"])]
    assert sorted(ports) == [30000, 30001, 30002, 30003]
