"""A WeightSync over test doubles, with a checkpoint folder that the test can write to."""

import hashlib
import json
import shutil

from hack.kubectl import condition, get, is_ready, kubectl, pods_of, url_of
from hack.lab import LAB, ask, wait_until
from tests.models import raw, tensors_in
from weightsync.engines.vllm import Vllm

# Finds a job or its senders among the container's processes, and kills them by their ids.
KILL = """
import os, pathlib, sys
for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
    if int(path.parent.name) != os.getpid() and sys.argv[1].encode() in path.read_bytes():
        print(path.parent.name)
        os.kill(int(path.parent.name), int(sys.argv[2]))
"""
JOB, SENDER = "memfd_create", "sender_process"


def signal_in(namespace, pod, marker, number):
    return kubectl(
        "exec", "-n", namespace, pod, "--", "python3", "-c", KILL, marker, str(number)
    ).split()


class Fleet:
    def __init__(self, namespace, models, boot="boot"):
        self.namespace, self.models = namespace, models
        self.shared = LAB / "state" / "volumes" / namespace
        self.run = self.shared / "run"
        self.run.mkdir(parents=True)
        self._place(models / boot, self.shared / "boot")

    def kubectl(self, *arguments, **options):
        return kubectl("-n", self.namespace, *arguments, **options)

    def create(self, body):
        self.kubectl("apply", "-f", "-", stdin=json.dumps(body))

    def pod_spec(self, image, **container):
        mounts = [{"name": "shared", "mountPath": "/shared"}]
        return {
            "terminationGracePeriodSeconds": 0,
            "containers": [
                {
                    "name": "main",
                    "image": f"localhost/{image}:lab",
                    "volumeMounts": mounts,
                    **container,
                }
            ],
            "volumes": [{"name": "shared", "hostPath": {"path": str(self.shared)}}],
        }

    def trainer_spec(self):
        """As locked down as a trainer can be: no name for its user, and nowhere to write."""
        locked = {
            "runAsUser": 12345,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        return self.pod_spec("trainer", command=["/busybox/sleep", "9999"], securityContext=locked)

    def double_spec(self, *flags):
        probe = {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1}
        return self.pod_spec(
            "double", args=["/shared/boot", "--host=0.0.0.0", *flags], readinessProbe=probe
        )

    def apply(self, replicas=2, name="policy", rollout=None, **spec):
        owned = {"deployment": {"replicas": replicas, "template": {"spec": self.double_spec()}}}
        spec = {
            "trainer": {"deployment": {"template": {"spec": self.trainer_spec()}}},
            "source": {"path": "/shared/run"},
            "rollouts": [
                {
                    "name": "serve",
                    "engine": "vllm",
                    "transfer": {"bucketSize": "32Ki"},
                    **(rollout or owned),
                }
            ],
            **spec,
        }
        self.create(
            {
                "apiVersion": "weightsync.dev/v1alpha1",
                "kind": "WeightSync",
                "metadata": {"name": name},
                "spec": spec,
            }
        )

    def save(self, step, source):
        """Makes a checkpoint appear whole. `source` is a folder, or the name of a test model."""
        shutil.rmtree(self.run / step, ignore_errors=True)
        self._place(self.models / source, self.shared / "saving").rename(self.run / step)

    def _place(self, source, target):
        shutil.copytree(source, target, copy_function=shutil.copyfile).chmod(0o755)
        return target

    def resource(self, name="policy"):
        return get("weightsync", name, "-n", self.namespace)

    def pods(self, role="serve", name="policy"):
        return pods_of(name, role, self.namespace)

    def pod(self, pod):
        return get("pod", pod["metadata"]["name"], "-n", self.namespace)

    def events(self):
        return [
            (each["reason"], each["message"])
            for each in get("events", "-n", self.namespace)["items"]
        ]

    def signal(self, marker, number):
        return signal_in(
            self.namespace, self.pods("trainer")[0]["metadata"]["name"], marker, number
        )

    def wait_for(self, kind, reason, text="", name="policy", seconds=90):
        def reached():
            found = condition(self.resource(name), kind)
            return found.get("reason") == reason and text in found["message"] and found

        return wait_until(reached, f"{kind} to say {reason}: {text}", seconds)

    def wait_until_served(self, step, model, replicas=2, name="policy"):
        self.wait_for("Ready", "Synced", f"{replicas} of {replicas} pods serve {step}", name)
        self.assert_serving(step, model, name)

    def assert_serving(self, step, model, name="policy"):
        head = hashlib.sha256(raw(tensors_in(self.models / model)["lm_head.weight"])).hexdigest()
        for pod in self.pods(name=name):
            engine = Vllm(url_of(pod))
            assert engine.checksums(30)["dp0:pp0:pcp0:tp0:lm_head.weight"] == head
            assert not engine.pulse().paused
            assert pod["metadata"]["labels"]["weightsync.dev/version"] == step
            wait_until(lambda pod=pod: is_ready(self.pod(pod)), "the pod to be ready", 30)


def gate_of(pod):
    return condition(pod, "weightsync.dev/ready").get("status")


def plant(pod, **faults):
    ask(url_of(pod), "/double", faults)


def calls_to(pod):
    return ask(url_of(pod), "/double")
