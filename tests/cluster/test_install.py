"""The CRD, the chart and the examples, against the real API server."""

import json
import re

import pytest
import yaml

from hack.kubectl import OPERATOR_NAMESPACE, get, helm, install_operator, kubectl
from hack.lab import REPO, RUNTIME

pytestmark = pytest.mark.cluster
SELECTOR = {"podSelector": {"matchLabels": {"app": "x"}}}
ROLLOUT = {"name": "serve", "engine": "vllm", **SELECTOR}


def dry_run(name="policy", **changes):
    spec = {"trainer": SELECTOR, "source": {"path": "/run"}, "rollouts": [ROLLOUT], **changes}
    body = {
        "apiVersion": "weightsync.dev/v1alpha1",
        "kind": "WeightSync",
        "metadata": {"name": name},
        "spec": spec,
    }
    return json.loads(
        kubectl("create", "--dry-run=server", "-o=json", "-f", "-", stdin=json.dumps(body))
    )


def test_defaults_are_filled_in():
    spec = dry_run(ports={"to": 29600})["spec"]
    assert (spec["version"], spec["timeout"], spec["ports"]) == (
        "latest",
        "10m",
        {"from": 29500, "to": 29600},
    )
    assert spec["rollouts"][0]["transfer"]["maxGroupSize"] == 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "x" * 64}, "at most 63 characters"),
        ({"trainer": {}}, "either podSelector or deployment"),
        (
            {"trainer": {**SELECTOR, "deployment": {"template": {}}}},
            "either podSelector or deployment",
        ),
        ({"trainer": {"podSelector": {}}}, "give matchLabels or matchExpressions"),
        (
            {"trainer": {"podSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}},
            "need values",
        ),
        ({"source": {"path": "run"}}, "absolute path"),
        ({"source": {"config": "/model"}}, "config goes with path"),
        ({"ports": {"from": 3000, "to": 2000}}, "from must be below to"),
        ({"timeout": "1s"}, "between 5s and 24h"),
        ({"version": "step 1"}, "spec.version"),
        ({"rollouts": [{"name": "serve", "engine": "vllm"}]}, "either podSelector or deployment"),
        ({"rollouts": [{**ROLLOUT, "transfer": {"backend": "gloo"}}]}, "only SGLang has the gloo"),
        ({"rollouts": [{**ROLLOUT, "bootstrap": "Seed"}]}, "only SGLang forks"),
        (
            {"rollouts": [{**ROLLOUT, "engine": "swift", "strategy": {"inFlight": "Keep"}}]},
            "only the Drain mode",
        ),
        (
            {"rollouts": [{**ROLLOUT, "engine": "sglang", "strategy": {"inFlight": "Drain"}}]},
            "no Drain",
        ),
        (
            {"rollouts": [{**ROLLOUT, "engine": "swift", "transfer": {"mode": "Relay"}}]},
            "only the Broadcast mode",
        ),
        ({"rollouts": [{**ROLLOUT, "transfer": {"stagingDir": "/disk"}}]}, "goes with mode: Relay"),
        ({"rollouts": [ROLLOUT, ROLLOUT]}, "Duplicate value"),
        ({"rollouts": [{**ROLLOUT, "name": "trainer"}]}, "the trainer's"),
        ({"rollouts": [{**ROLLOUT, "transfer": {"bucketSize": "1"}}]}, "between 1Ki and 16Gi"),
    ],
)
def test_what_cannot_work_is_refused_at_apply_time(changes, message):
    with pytest.raises(RuntimeError, match=message):
        dry_run(**changes)


def test_kubectl_explains_the_resource_by_its_short_name():
    assert "Bytes in one broadcast" in kubectl("explain", "wsync.spec.rollouts.transfer.bucketSize")


def test_the_examples_and_the_readmes_manifest_apply():
    blocks = re.findall(r"```yaml\n(.*?)```", (REPO / "README.md").read_text(), re.DOTALL)
    texts = [*blocks, *(path.read_text() for path in REPO.glob("examples/*.yaml"))]
    assert len(texts) >= 3
    for text in texts:
        assert "weightsync.weightsync.dev/" in kubectl(
            "create", "--dry-run=server", "-f", "-", stdin=text
        )


def test_an_upgrade_restores_the_crd_and_an_uninstall_would_keep_it():
    crd = "crd/weightsyncs.weightsync.dev"
    kubectl(
        "patch",
        crd,
        "--type=json",
        "--field-manager=helm",
        "-p",
        '[{"op":"remove","path":"/spec/names/shortNames"}]',
    )
    install_operator()
    assert get(crd)["spec"]["names"]["shortNames"] == ["wsync"]
    assert get(crd)["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"


@pytest.mark.parametrize(
    ("values", "message"), [("image.tag=v1", "set image.repository"), ("imag.tag=v1", "imag")]
)
def test_wrong_values_are_named(values, message):
    with pytest.raises(RuntimeError, match=f"Error.*{message}|not allowed"):
        helm("template", "charts/weightsync", "--set", values)


def test_values_reach_the_pod():
    values = "image.repository=r,podLabels.a=b,nodeSelector.gpu=none,priorityClassName=high"
    values += ",crds.enabled=false"
    documents = {
        each["kind"]: each
        for each in yaml.safe_load_all(helm("template", "charts/weightsync", "--set", values))
    }
    template = documents["Deployment"]["spec"]["template"]
    assert "CustomResourceDefinition" not in documents
    assert template["metadata"]["labels"]["a"] == "b"
    assert (template["spec"]["nodeSelector"], template["spec"]["priorityClassName"]) == (
        {"gpu": "none"},
        "high",
    )


@pytest.mark.parametrize(
    "action", ["list secrets", "create pods", "delete pods", "delete weightsyncs", "list nodes"]
)
def test_the_operator_lacks_rights_that_it_does_not_need(action):
    account = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:weightsync"
    assert kubectl("auth", "can-i", "list", "pods", account).strip() == "yes"
    with pytest.raises(RuntimeError):
        kubectl("auth", "can-i", *action.split(), account)


def test_the_operator_under_test_has_no_torch():
    packages = {path.name for path in RUNTIME.glob("operator/lib/*/site-packages/*")}
    assert "weightsync" in packages
    assert "torch" not in packages
