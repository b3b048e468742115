"""Forks of adopted SGLang pods, with the example's init container, and forks that go wrong."""

import pytest
import yaml

from hack import lab
from hack.kubectl import OPERATOR_NAMESPACE, kubectl
from tests.cluster import real_engines
from tests.cluster.fleet import JOB, signal_in
from tests.engines.subject import PROMPT
from tests.models import greedy_tokens

pytestmark = [pytest.mark.cluster, pytest.mark.extended]


def adopted(fleet, rollout):
    """The example's Deployment, with the lab's image and model."""
    _, deployment = yaml.safe_load_all((lab.REPO / "examples/seed-adopted.yaml").read_text())
    template, ours = deployment["spec"]["template"], rollout.pop("deployment")["template"]["spec"]
    template["metadata"]["labels"]["weightsync.dev/role"] = "sglang"
    spec, (container,) = template["spec"], ours["containers"]
    spec["initContainers"][0]["image"] = spec["containers"][0]["image"] = container["image"]
    spec["containers"][0] |= {"args": container["args"] + spec["containers"][0]["args"][-2:]}
    spec["containers"][0] |= {"resources": {}}
    spec["containers"][0]["volumeMounts"].append(container["volumeMounts"][0])
    spec["volumes"].append(ours["volumes"][0])
    spec["terminationGracePeriodSeconds"], deployment["spec"]["replicas"] = 0, 1
    rollout["podSelector"] = deployment["spec"]["selector"]
    return deployment


def test_adopted_pods_fork_and_boot_normally_when_that_fails(fleet, models):
    def scale(replicas):
        fleet.kubectl("scale", "deployment/rollout", f"--replicas={replicas}")

    def assert_served(replicas):
        fleet.wait_for("Ready", "Synced", f"{replicas} of {replicas} pods serve", seconds=400)
        truth = greedy_tokens(models / "a", PROMPT, 12)
        assert real_engines.answers(fleet, "sglang") == [truth] * replicas

    def booting_from_a_seed():
        """Returns the seed's name, once a new container has started with its flags."""
        for fork in fleet.resource()["status"].get("forks", []):
            pod = fleet.pod({"metadata": {"name": fork["pod"]}})
            if "running" in pod["status"].get("containerStatuses", [{}])[0].get("state", {}):
                return fork["seed"]
        return None

    real_engines.create_key(fleet)
    real_engines.opt_in_key(fleet)
    rollout = real_engines.sglang(fleet, bootstrap="Seed")
    fleet.create(adopted(fleet, rollout))
    fleet.save("step-1", "a")
    fleet.apply(rollouts=[rollout])
    assert_served(1)

    scale(2)
    signal_in(fleet.namespace, lab.wait_until(booting_from_a_seed, "a fork"), JOB, 9)
    assert_served(2)
    assert "boots from its own weights" in dict(fleet.events())["ForkFailed"]

    scale(3)
    lab.wait_until(booting_from_a_seed, "a fork")
    kubectl("rollout", "restart", "-n", OPERATOR_NAMESPACE, "deployment/weightsync")
    assert_served(3)
    assert "Forked" not in dict(fleet.events())

    scale(1)
    assert_served(1)
    fleet.kubectl("scale", "deployment/policy-trainer", "--replicas=0")  # a fork needs no trainer
    scale(3)
    assert_served(3)
    assert [reason for reason, _ in fleet.events()].count("Forked") == 2
