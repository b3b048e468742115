"""What a trainer's process and the job in its container tell each other.

The trainer's package may be older than the job, so a field is never renamed or removed, and a new
one has a default. The trainer sends a length with a file descriptor, and then that many bytes: a
PartInfo on one line, and a table. The job sends a Fleet on one line whenever that changes.

A table is `{"config": {...}, "size": bytes, "tensors": [[name, dtype, shape, pieces], ...]}`. A
piece is `[starts, sizes, offset]`: a box of the tensor, packed at that offset of the file.
"""

import os
import socket
import struct
from dataclasses import dataclass, field

from weightsync.grid import Place

LENGTH = struct.Struct("<Q")
MAX_TABLE_BYTES = 64 << 20


def door(purpose: str = "publish") -> str:
    """An abstract socket's name: it needs no writable folder, and dies with the job.

    Containers can share a network namespace, so the name has the mount namespace in it.
    """
    container = os.environ.get("_WEIGHTSYNC_CONTAINER") or os.stat("/proc/self/ns/mnt").st_ino
    return f"\0weightsync-{purpose}-{container}"


def is_neighbour(connection: socket.socket) -> bool:
    """Whether the other end is this user in this container. Others show as process 0, or differ."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return bool(pid != 0 and uid == os.getuid())


@dataclass(frozen=True)
class PartInfo:
    """One rank's share of one call to publish()."""

    id: str
    key: str  # the same on every rank: RUN/REPEAT/NAME, with no RUN if the ranks share none
    at: float
    place: Place
    adapter: str | None = None
    base: str | None = None  # for an adapter, the key of the whole version published before it
    problem: str | None = None  # why the call failed, and has no bytes
    alive: bool = True  # its process still runs

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]


@dataclass(frozen=True)
class Mark:
    """A version's place among those published: its key, and its first and last part's time."""

    key: str
    at: float
    until: float

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def order(self) -> tuple[float, float]:
        return self.at, self.until


@dataclass(frozen=True)
class Rejection:
    mark: Mark
    reason: str
    message: str


@dataclass(frozen=True)
class FleetMember:
    pod: str
    rollout: str
    engine: str
    url: str
    version: str | None
    digest: str | None
    adapter: str | None
    attempt: int  # of its last update
    updating: bool
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Fleet:
    ready: list[FleetMember]
    summary: str
    timeout: float  # of one update
    busy: bool = False  # an update is running
    served: Mark | None = None  # the oldest on a ready replica
    settled: Mark | None = None  # the oldest on any replica that runs
    target: Mark | None = None
    pinned: str | None = None
    held: str | None = None  # why the target does not follow what is published
    rejected: list[Rejection] = field(default_factory=list)
