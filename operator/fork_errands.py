"""The slow calls that a fork needs from the operator, made in the background."""

from collections.abc import Callable, Collection
from concurrent.futures import Future

from weightsync.contract import Member
from weightsync.engines.sglang import Sglang
from weightsync.errors import SyncError
from weightsync.operator import launch
from weightsync.operator.background import in_background
from weightsync.operator.kube import ApiError, Kube
from weightsync.operator.pods import Container
from weightsync.operator.resource import SEED_FILE
from weightsync.operator.snapshot import Errand, Fork

# Runs in a container that waits for a seed in vain. Once the flags are withdrawn, it ends the
# container's processes, so that the kubelet starts it again.
_RESCUE = f"""
import glob, os, signal, sys, time
deadline = time.monotonic() + 45
while "remote_instance" in open("{SEED_FILE}").read():
    if time.monotonic() > deadline:
        sys.exit("the flags are still there")
    time.sleep(0.2)
print("restarting", flush=True)
time.sleep(1)
ours = os.readlink("/proc/self/ns/mnt")
for folder in sorted(glob.glob("/proc/[0-9]*"), key=lambda each: -int(each[6:])):
    pid = int(folder[6:])
    try:
        if pid != os.getpid() and os.readlink(folder + "/ns/mnt") == ours:
            os.kill(pid, signal.SIGTERM if pid == 1 else signal.SIGKILL)
    except OSError:
        pass
"""


class Errands:
    """At most one for each pod."""

    def __init__(self, wake: Callable[[float], None]) -> None:
        self._wake = wake
        self._running: dict[str, Future[Errand]] = {}

    def start(self, pod: str, container: str, work: Callable[[], None]) -> None:
        def run() -> Errand:
            try:
                work()
            except SyncError as error:
                return Errand(container, error.problem)
            return Errand(container)

        last = self._running.get(pod)
        if last is None or (last.done() and last.result().problem):
            self._running[pod] = in_background(run, lambda: self._wake(0.5))

    def finished(self, pods: Collection[str]) -> dict[str, Errand]:
        """Forgets those of other pods."""
        self._running = {pod: each for pod, each in self._running.items() if pod in pods}
        return {pod: each.result() for pod, each in self._running.items() if each.done()}


def check_copy(member: Member, fork: Fork, timeout: float) -> None:
    assert fork.record
    engine = Sglang(member.url, member.api_key)
    if engine.fingerprint(timeout) != fork.fingerprint:
        raise SyncError("ChecksumMismatch", "its checksums differ from the seed's")
    engine.set_label(fork.record.name)


def rescue(kube: Kube, container: Container) -> None:
    try:
        command = [launch.pythons(container)[0], "-c", _RESCUE]
        output, errors = kube.execute(container, command, b"", launch.EXEC_SECONDS)
    except ApiError as error:
        output, errors = "", str(error)
    if "restarting" not in output:
        raise SyncError("ForkFailed", f"cannot restart {container.pod}: {errors[-300:]}")
