"""Mistakes give a message that names the cause, and the pods keep serving."""

import os

import pytest

from hack.kubectl import is_ready
from hack.lab import wait_until
from tests.cluster.fleet import calls_to, gate_of
from tests.models import K_PROJ, altered, copied

pytestmark = pytest.mark.cluster


def test_bad_checkpoints(fleet, models, tmp_path):
    fleet.save("step-1", "b")
    fleet.apply()
    fleet.wait_until_served("step-1", "b")
    pauses = [calls_to(pod).count("pause") for pod in fleet.pods()]

    unfinished = {
        "is truncated": lambda folder: os.truncate(max(folder.glob("*.safetensors")), 500),
        "is missing model-": lambda folder: max(folder.glob("*.safetensors")).unlink(),
        "but no model.safetensors.index.json": lambda folder: next(
            folder.glob("*.index.json")
        ).unlink(),
    }
    for number, (message, damage) in enumerate(unfinished.items(), 2):
        damage(copied(models / "a", tmp_path / str(number)))
        fleet.save(f"step-{number}", tmp_path / str(number))
        fleet.wait_for("SourceReady", "CheckpointUnfinished", message)
        assert is_ready(fleet.resource())
    unfit = {
        f"lacks {K_PROJ}": lambda tensors: tensors.pop(K_PROJ),
        "has shape [128, 32]": lambda tensors: tensors.update({K_PROJ: tensors[K_PROJ].T}),
    }
    for number, (message, edit) in enumerate(unfit.items(), 5):
        fleet.save(f"step-{number}", altered(models / "a", tmp_path / str(number), edit))
        assert fleet.wait_for("Stalled", "VersionRefused", message)["status"] == "True"
    fleet.assert_serving("step-1", "b")
    assert [calls_to(pod).count("pause") for pod in fleet.pods()] == pauses
    assert {"CheckpointUnfinished", "VersionRefused"} <= {reason for reason, _ in fleet.events()}

    fleet.apply(replicas=3)  # the newcomer cannot have the target, so it gets what the others serve
    wait_until(lambda: sum(map(is_ready, fleet.pods())) == 3, "the third pod")
    fleet.assert_serving("step-1", "b")
    fleet.apply(replicas=3, version="step-77")
    fleet.wait_for("Stalled", "VersionUnavailable", "has no step-77")
    fleet.save("step-77", "a")
    fleet.wait_until_served("step-77", "a", replicas=3)


def test_a_first_version_that_is_refused(fleet, models, tmp_path):
    fleet.save(
        "step-1", altered(models / "a", tmp_path / "cut", lambda tensors: tensors.pop(K_PROJ))
    )
    fleet.apply(replicas=1)
    fleet.wait_for("Stalled", "VersionRefused", K_PROJ)
    wait_until(lambda: is_ready(fleet.pods()[0]), "the pod to serve its boot weights")


def test_a_refused_newest_step_gives_way_to_an_earlier_one(fleet, models, tmp_path):
    fleet.save("step-1", "b")
    fleet.save(
        "step-2", altered(models / "a", tmp_path / "cut", lambda tensors: tensors.pop(K_PROJ))
    )
    fleet.apply(replicas=1)
    wait_until(lambda: any(map(is_ready, fleet.pods())), "the pod")
    fleet.assert_serving("step-1", "b")


def test_a_missing_engine_flag(fleet):
    fleet.apply(rollout={"deployment": {"template": {"spec": fleet.double_spec("--no-transfer")}}})
    fleet.wait_for("Stalled", "EngineMisconfigured", "--weight-transfer-config")
    wait_until(lambda: is_ready(fleet.pods()[0]), "the pod to serve its boot weights")
    assert "pause" not in calls_to(fleet.pods()[0])


def test_selectors_consent_and_cleaning_up_after_adopted_pods(fleet):
    def pod(name, spec, role):
        metadata = {"name": name, "labels": {"app": name, "weightsync.dev/role": role}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def selecting(app):
        return {"podSelector": {"matchLabels": {"app": app}}}

    gated = {**fleet.double_spec(), "readinessGates": [{"conditionType": "weightsync.dev/ready"}]}
    fleet.save("step-1", "a")
    fleet.apply(rollout=selecting("engine"), trainer=selecting("trainer"))
    fleet.wait_for(
        "Ready", "NoPodsMatch", "the podSelector of rollout serve matches no running pod"
    )
    fleet.create(engine := pod("engine", gated, "serve"))
    fleet.create(pod("trainer", fleet.trainer_spec(), "trainer"))
    fleet.wait_for("Ready", "PodsNotOptedIn", "engine: add the label weightsync.dev/name=policy")
    fleet.wait_for("SourceReady", "PodsNotOptedIn", "matches trainer")
    assert gate_of(fleet.pod(engine)) is None
    fleet.kubectl("label", "pods", "--all", "weightsync.dev/name=policy")
    fleet.wait_until_served("step-1", "a", replicas=1)
    fleet.apply(rollout={**selecting("engine"), "container": "typo"}, trainer=selecting("trainer"))
    fleet.wait_for("Stalled", "InvalidSpec", "names container typo, but engine has main")
    fleet.assert_serving("step-1", "a")
    fleet.apply(rollout=selecting("engine"), trainer=selecting("trainer"))
    fleet.wait_until_served("step-1", "a", replicas=1)
    wait_until(lambda: len(fleet.signal("weightsync", 0)) == 2, "the job and one sender")
    assert calls_to(fleet.pod(engine)).count("pause") == 1
    wait_until(
        lambda: calls_to(fleet.pod(engine)).count("init_weight_transfer_engine") == 2, "a group"
    )

    fleet.kubectl("delete", "weightsync", "policy", "--timeout=60s")
    wait_until(lambda: not fleet.signal("weightsync", 0), "the job to end", 20)
    left = fleet.pod(engine)
    assert is_ready(left)
    assert "weightsync.dev/version" not in left["metadata"]["labels"]
    assert "weightsync.dev/record" not in left["metadata"].get("annotations", {})
    assert calls_to(left).count("shutdown_weight_transfer_engine") == 2


def test_a_trainer_with_no_numpy_and_a_template_that_is_wrong(fleet):
    bare = fleet.pod_spec(
        "trainer",
        command=["/usr/bin/python3", "-c", "import signal; signal.pause()"],
        env=[{"name": "PATH", "value": "/usr/bin"}],
    )
    fleet.apply(replicas=0, trainer={"deployment": {"template": {"spec": bare}}})
    fleet.wait_for("Stalled", "JobLaunchFailed", "/usr/bin/python3 cannot import numpy")
    fleet.apply(rollout={"deployment": {"template": {"spec": {"containers": [{"name": "x"}]}}}})
    fleet.wait_for("Stalled", "DeploymentRejected", "image: Required value")
    fleet.apply(rollout={"deployment": {"template": {"containers": []}}})
    fleet.wait_for("Stalled", "InvalidSpec", "the template of serve")


def test_someone_elses_deployment_is_not_taken_over(fleet):
    fleet.kubectl(
        "create", "deployment", "policy-serve", "--image=localhost/pause:lab", "--replicas=0"
    )
    fleet.apply()
    fleet.wait_for("Stalled", "DeploymentRejected", "is not this resource's")
    assert "pause:lab" in fleet.kubectl("get", "deployment", "policy-serve", "-o", "wide")
