"""`make bench`: a whole update through the operator, against the same jobs driven directly.

Both run on the local cluster, and are timed from publish() until its wait() returns. They take
turns, since a shared machine's speed drifts.
"""

import contextlib
import itertools
import os
import shutil
import socket
import time
from statistics import median

from benchmarks import results
from benchmarks.jobs import Publications
from benchmarks.steps import trained_steps
from hack import lab
from hack.kubectl import OPERATOR_NAMESPACE, install_operator, kubectl, url_of
from tests.cluster import real_engines
from tests.cluster.fleet import Fleet
from tests.relay import crew
from weightsync.contract import JobIdentity
from weightsync.operator import launch
from weightsync.operator.kube import Kube, load_configuration
from weightsync.operator.pods import read_pod

REPLICAS, ROUNDS, WARM_UPS, REPEATS = 2, 3, 2, 7


def start_fleet(steps: list) -> Fleet:
    kubectl("create", "namespace", "bench")
    fleet = Fleet("bench", lab.SMOLLM2.parent, boot=lab.SMOLLM2.name)
    for folder in steps:
        shutil.copytree(folder, fleet.shared / folder.name, copy_function=os.link)
    shutil.copy(lab.REPO / "benchmarks/cluster_trainer.py", fleet.shared)
    trainer = fleet.pod_spec("publisher", command=["python3", "/shared/cluster_trainer.py"])
    rollout = real_engines.vllm(fleet, "--dtype=bfloat16", broadcast=False) | {
        "transfer": {"mode": "Relay"}
    }
    rollout["deployment"]["replicas"] = REPLICAS
    fleet.apply(
        rollouts=[rollout], source={}, trainer={"deployment": {"template": {"spec": trainer}}}
    )
    lab.wait_until(lambda: len(fleet.pods("vllm")) == REPLICAS, "the pods")
    fleet.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout=10m")
    return fleet


def job_in(pod: dict, *engine: str) -> crew.Hand:
    """Found as a restarted operator would find it."""
    kube, container = (
        Kube(load_configuration(os.environ["KUBECONFIG"])),
        read_pod(pod).container(None),
    )
    return crew.Hand(
        launch.launch(kube, container, JobIdentity("", "", "", 0, "")), *engine, name=container.key
    )


def main() -> None:
    steps = trained_steps()[:3]
    install_operator()
    fleet = start_fleet(steps)
    to_and_fro, names = itertools.cycle([*steps, *steps[-2:0:-1]]), itertools.count()
    (trainer,) = fleet.pods("trainer")
    connection = socket.create_connection((trainer["status"]["podIP"], 9000))

    def measure(drive) -> list[float]:
        seconds, answers = [], connection.makefile()
        for _ in range(WARM_UPS + REPEATS):
            time.sleep(0.5)
            connection.sendall(f"{next(to_and_fro).name} {(name := f'v{next(names)}')}\n".encode())
            drive(name)
            seconds.append(float(answers.readline()))
        print([round(each, 3) for each in seconds], flush=True)
        return seconds[WARM_UPS:]

    def drive_directly() -> list[float]:
        def drive(name: str) -> None:
            reports = crew.relay(publications.take(name), pods, [source])
            assert [*map(crew.problem_of, reports)] == [None] * REPLICAS
            publications.brief(publications.mark)

        crew.attempts = itertools.count(fleet.resource()["status"]["attempt"] + 1)
        source, pods = job_in(trainer), [job_in(e, "vllm", url_of(e)) for e in fleet.pods("vllm")]
        publications = Publications(source)
        seconds = measure(drive)
        for each in (source, *pods):
            each.client.forget()
        return seconds

    operated, driven, operator = [], [], ("-n", OPERATOR_NAMESPACE)
    with contextlib.closing(connection):
        for _ in range(ROUNDS):
            kubectl("scale", *operator, "deployment/weightsync", "--replicas=1")
            kubectl("rollout", "status", *operator, "deployment/weightsync")
            operated += measure(lambda name: None)
            assert {e["evidence"] for e in fleet.resource()["status"]["history"]} == {"Checksummed"}
            kubectl("scale", *operator, "deployment/weightsync", "--replicas=0")
            kubectl("wait", *operator, "pods", "--all", "--for=delete", "--timeout=2m")
            driven += drive_directly()
    through_operator, direct = median(operated), median(driven)
    details = {"operator_seconds": through_operator, "direct_seconds": direct, "replicas": REPLICAS}
    results.record({"operator_vs_direct": through_operator / direct, "overhead": details})


if __name__ == "__main__":
    main()
