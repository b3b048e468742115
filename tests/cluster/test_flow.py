"""The demo's fleet through its whole life, on real vLLM. Each test goes on from the one before."""

import functools
import json
import time

import pytest

from hack.demo import BOOT_WEIGHTS, QUESTION, in_trainer, serving_pods, transformers_answer
from hack.kubectl import (
    OPERATOR_NAMESPACE,
    chat,
    condition,
    get,
    install_operator,
    is_ready,
    kubectl,
    pods_of,
    url_of,
)
from hack.lab import wait_until
from tests.cluster.fleet import JOB, gate_of, signal_in
from weightsync import podhttp
from weightsync.engines.vllm import Vllm

pytestmark = pytest.mark.cluster
TRAINED = "/checkpoints/step-8"
truth = functools.cache(transformers_answer)


def status():
    return get("weightsync", "demo")["status"]


def edit(path, value):
    patch = [{"op": "replace", "path": path, "value": value}]
    kubectl("patch", "weightsync", "demo", "--type=json", "-p", json.dumps(patch))


def assert_served(step, checkpoint, replicas=2):
    def synced():
        message = condition(get("weightsync", "demo"), "Ready").get("message", "")
        return message == f"{replicas} of {replicas} pods serve {step}" and serving_pods(replicas)

    for pod in wait_until(synced, step, 400):
        assert chat(pod, QUESTION) == truth(checkpoint)
        assert pod["metadata"]["labels"]["weightsync.dev/version"] == step
    assert status()["history"][-1]["evidence"] == "Checksummed"


def assert_unready_until_updated(find_pod, step):
    """Watches a starting container. The first time that it is ready, it must answer right."""
    pod = wait_until(
        lambda: (pod := find_pod()) and is_ready(pod) and pod, "the new container", 400
    )
    assert Vllm(url_of(pod)).pulse().label == step
    assert chat(pod, QUESTION) == truth(TRAINED)


def signal_trainer(marker, number):
    return signal_in("default", pods_of("demo", "trainer")[0]["metadata"]["name"], marker, number)


def test_before_any_version_pods_serve_their_boot_weights():
    kubectl("apply", "-k", "examples/demo")
    for pod in wait_until(lambda: serving_pods(2), "the pods", 600):
        assert chat(pod, QUESTION) == truth(BOOT_WEIGHTS)


def test_a_then_b_then_a_over_one_warm_group():
    (group,) = wait_until(lambda: status()["groups"], "the group")
    in_trainer("touch", "/checkpoints/start")
    assert_served("step-8", TRAINED)
    assert truth(TRAINED) != truth(BOOT_WEIGHTS)
    in_trainer("cp", "-rL", BOOT_WEIGHTS, "/checkpoints/step-9")
    assert_served("step-9", BOOT_WEIGHTS)
    in_trainer("cp", "-r", TRAINED, "/checkpoints/step-10")
    assert_served("step-10", TRAINED)
    assert status()["groups"] == [group]
    assert [update["pods"] for update in status()["history"]] == [2, 2, 2]


def test_a_new_pod_takes_no_traffic_until_it_is_updated():
    before, (group,) = {pod["metadata"]["name"] for pod in serving_pods(2)}, status()["groups"]
    edit("/spec/rollouts/0/deployment/replicas", 3)

    def newcomer():
        return next(
            (p for p in pods_of("demo", "serve") if p["metadata"]["name"] not in before), None
        )

    assert_unready_until_updated(newcomer, "step-10")
    assert_served("step-10", TRAINED, replicas=3)
    assert group in status()["groups"]
    edit("/spec/rollouts/0/deployment/replicas", 2)
    assert_served("step-10", TRAINED)


def test_a_restarted_container_takes_no_traffic_until_it_is_updated():
    name = serving_pods(2)[0]["metadata"]["name"]
    kubectl("exec", name, "--", "python3", "-c", "import os; os.kill(1, 15)")

    def restarted():
        pod = get("pod", name)
        return pod if pod["status"]["containerStatuses"][0]["restartCount"] else None

    wait_until(lambda: (pod := restarted()) and gate_of(pod) == "False", "the gate to close")
    assert_unready_until_updated(restarted, "step-10")
    assert_served("step-10", TRAINED)


def test_a_restarted_operator_finds_the_job_and_disturbs_nothing():
    wait_until(lambda: sum(len(group["pods"]) for group in status()["groups"]) == 2, "groups")
    time.sleep(8)  # for the last group to finish forming
    before, job = status(), signal_trainer(JOB, 0)
    install_operator("git")
    time.sleep(5)
    assert (status(), signal_trainer(JOB, 0)) == (before, job)
    edit("/spec/version", "step-9")
    assert_served("step-9", BOOT_WEIGHTS)
    assert "SteppedBack" in kubectl("get", "events", "--field-selector=involvedObject.name=demo")


def test_metrics_are_served():
    address = get("pods", "-n", OPERATOR_NAMESPACE)["items"][0]["status"]["podIP"]
    lines = podhttp.call("GET", f"http://{address}:9090/metrics", 10).body.decode().splitlines()
    assert 'weightsync_updated_replicas{name="demo",namespace="default"} 2.0' in lines
    sent = len(status()["groups"]) * status()["history"][-1]["bytes"]
    (line,) = (each for each in lines if each.startswith('weightsync_sent_bytes_total{name="demo"'))
    assert float(line.split()[-1]) == sent


def test_deleting_removes_what_the_resource_owned():
    kubectl("delete", "-k", "examples/demo", "--timeout=90s")
    wait_until(lambda: not get("pods,deployments")["items"], "the workloads to go")
