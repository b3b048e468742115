"""kubectl and Helm for programs that run under hack/cluster/run.sh, and only there."""

import json
import os
import subprocess

from hack.lab import REPO, ask

OPERATOR_NAMESPACE = "weightsync-system"


def _run(program: str, arguments: tuple[str, ...], stdin: str | None = None) -> str:
    kubeconfig = os.environ.get("WEIGHTSYNC_LAB_KUBECONFIG")
    if not kubeconfig:
        raise RuntimeError("this needs the local cluster: run it under hack/cluster/run.sh")
    command = [program, "--kubeconfig", kubeconfig, *arguments]
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, cwd=REPO, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{program} {' '.join(arguments)}: {done.stderr.strip()}")
    return done.stdout


def kubectl(*arguments: str, stdin: str | None = None) -> str:
    return _run("kubectl", arguments, stdin)


def helm(*arguments: str) -> str:
    return _run("helm", arguments)


def get(*arguments: str) -> dict:
    return json.loads(kubectl("get", *arguments, "-o", "json"))


def install_operator(tag: str = "wheel") -> None:
    """In a namespace that admits only pods which meet the restricted security standard."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {"name": OPERATOR_NAMESPACE, "labels": labels},
    }
    kubectl("apply", "-f", "-", stdin=json.dumps(namespace))
    image = f"image.repository=localhost/weightsync,image.tag={tag}"
    helm(
        "upgrade",
        "--install",
        "weightsync",
        "charts/weightsync",
        "-n",
        OPERATOR_NAMESPACE,
        "--set",
        image,
        "--wait",
        "--timeout=2m",
    )


def pods_of(resource: str, role: str, namespace: str = "default") -> list[dict]:
    selector = f"weightsync.dev/name={resource},weightsync.dev/role={role}"
    pods = get("pods", "-n", namespace, "-l", selector)["items"]
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def condition(body: dict, kind: str) -> dict:
    conditions = body.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == kind), {})


def is_ready(body: dict) -> bool:
    return condition(body, "Ready").get("status") == "True"


def url_of(pod: dict) -> str:
    return f"http://{pod['status']['podIP']}:8000"


def chat(pod: dict, question: str) -> str:
    request = {
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": 24,
    }
    return ask(url_of(pod), "/v1/chat/completions", request)["choices"][0]["message"]["content"]
