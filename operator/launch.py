"""Starts a job in a stock image, by sending its code to the container's own Python."""

import functools
import hashlib
import io
import re
import zipfile
from pathlib import Path

import dacite

import weightsync
from weightsync import contract
from weightsync.contract import JobIdentity, LaunchReply
from weightsync.errors import SyncError
from weightsync.operator.kube import ApiError, Kube
from weightsync.operator.pods import Container

EXEC_SECONDS = 60.0
# Reads the identity and the bundle from standard input, and imports the job from memory.
# It writes no file, so it works as any user on a read-only root.
BOOTSTRAP = """
import os, sys
if sys.version_info < (3, 10):
    sys.exit("the job needs Python 3.10 or newer, and this is " + sys.version.split()[0])
source = sys.stdin.buffer
identity, size = source.readline(), int(source.readline())
bundle = os.fdopen(os.memfd_create("weightsync"), "wb")
bundle.write(source.read(size))
bundle.flush()
sys.path[:] = ["/proc/self/fd/%d" % bundle.fileno()] + [entry for entry in sys.path if entry]
from weightsync.torchjobs.daemon import launch
launch(identity)
"""


@functools.cache
def bundle() -> bytes:
    """The job's code and the one library that it cannot expect. Equal code gives equal bytes."""
    ours, library = Path(weightsync.__file__).parent, Path(dacite.__file__).parent
    patterns = ("*.py", "engines/*.py", "native/*.py", "native/*.so")
    files = [(ours.parent, path) for pattern in patterns for path in ours.glob(pattern)]
    files += [(ours.parent, path) for path in (ours / "torchjobs").rglob("*.py")]
    files += [(library.parent, path) for path in library.glob("*.py")]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as target:
        for name, path in sorted((path.relative_to(root).as_posix(), path) for root, path in files):
            target.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return archive.getvalue()


@functools.cache
def build() -> str:
    return hashlib.sha256(bundle()).hexdigest()[:16]


def payload(identity: JobIdentity) -> bytes:
    return b"%b\n%d\n%b" % (contract.encode(identity), len(bundle()), bundle())


def pythons(container: Container) -> list[str]:
    own = [word for word in container.command[:1] if re.fullmatch(r"(.*/)?python[\d.]*", word)]
    return [*dict.fromkeys([*own, "python3", "python"])]


def launch(kube: Kube, container: Container, identity: JobIdentity) -> JobIdentity | None:
    """Returns the container's job, new or found. With port 0 none is started."""
    failures = []
    for python in pythons(container):
        try:
            output, errors = kube.execute(
                container, [python, "-c", BOOTSTRAP], payload(identity), EXEC_SECONDS
            )
        except ApiError as error:
            failures.append(str(error))
            break
        try:
            reply = contract.decode(LaunchReply, output.strip().rpartition("\n")[2])
        except ValueError:
            # Only standard error is quoted: standard output may hold a job's token.
            said = errors.strip().rpartition("\n")[2] or "no answer"
            failures.append(f"{python}: {said[-300:]}")
            continue
        if reply.problem is None:
            return reply.job
        if reply.problem.reason == "PortTaken":
            raise SyncError("PortTaken", reply.problem.message)
        failures.append(reply.problem.message)
    raise SyncError("JobLaunchFailed", f"cannot start the job in {container.pod}: {failures[0]}")
