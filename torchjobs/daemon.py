"""Turns an exec into a job that outlives it, unless the container has a job already."""

import errno
import importlib.util
import logging
import os
import shutil
import socket
import sys
import threading
import time
from contextlib import suppress

from weightsync import contract, publishing
from weightsync.contract import JobIdentity, LaunchReply
from weightsync.errors import Reason, SyncError

_NEEDED = ("numpy", "requests")


def launch(request: bytes) -> None:
    """Prints a LaunchReply. With port 0 it only looks for a running job."""
    try:
        reply = LaunchReply(job=_find() or _start(contract.decode(JobIdentity, request)))
    except SyncError as error:
        reply = LaunchReply(problem=error.problem)
    print("\n" + contract.encode(reply).decode(), flush=True)


def _find() -> JobIdentity | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(10)
        try:
            connection.connect(publishing.door("job"))
            if not publishing.is_neighbour(connection):
                raise ValueError("its socket belongs to someone else")
            return contract.decode(JobIdentity, connection.makefile("rb").read(1 << 16))
        except ConnectionRefusedError:
            return None
        except (OSError, ValueError) as error:
            raise SyncError(
                "JobLaunchFailed", f"the running job does not answer: {error}"
            ) from error


def _start(identity: JobIdentity) -> JobIdentity | None:
    if identity.port == 0:
        return None
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise SyncError("JobLaunchFailed", f"{sys.executable} cannot import {', '.join(missing)}")
    from weightsync.torchjobs.job import Job
    from weightsync.torchjobs.server import JobServer
    from weightsync.torchjobs.staging import scratch_folder

    try:
        server = JobServer(identity)
    except OSError as error:
        reason: Reason = "PortTaken" if error.errno == errno.EADDRINUSE else "JobLaunchFailed"
        raise SyncError(
            reason, f"cannot listen on port {identity.port}: {error.strerror}"
        ) from error
    door = socket.socket(socket.AF_UNIX)
    try:
        door.bind(publishing.door("job"))
    except OSError as error:
        raise SyncError("JobLaunchFailed", "another launch is starting the job") from error
    door.listen()
    if os.fork():
        return identity

    _detach()
    door.listen()  # again, so that callers are told this process's id and not the parent's
    server.job = Job()
    server.job.inbox.listen(publishing.door())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    threading.Thread(target=_answer_door, args=(door, identity), daemon=True).start()
    logging.info("Job started on port %d", identity.port)
    server.job.stopped.wait()
    with suppress(OSError):
        shutil.rmtree(scratch_folder())
    logging.info("Job stopped")
    time.sleep(0.1)  # lets the reply to the stop command out
    os._exit(0)  # senders follow when their pipes close


def _detach() -> None:
    os.setsid()
    os.chdir("/")
    # Senders inherit sys.path, and to them /proc/self is another process.
    sys.path[0] = sys.path[0].replace("/proc/self/", f"/proc/{os.getpid()}/")
    null = os.open(os.devnull, os.O_RDWR)
    output = null
    with suppress(OSError):
        output = os.open("/proc/1/fd/1", os.O_WRONLY | os.O_APPEND)  # the container's log
    for source, target in ((null, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    if not os.access(os.environ.get("TMPDIR", "/tmp"), os.W_OK):
        os.environ["TMPDIR"] = "/dev/shm"  # importing torch needs one, even on a read-only root
    logging.basicConfig(level=logging.INFO, format="%(asctime)s weightsync %(message)s", force=True)


def _answer_door(door: socket.socket, identity: JobIdentity) -> None:
    while True:
        with suppress(OSError), door.accept()[0] as connection:
            if publishing.is_neighbour(connection):
                connection.sendall(contract.encode(identity))
