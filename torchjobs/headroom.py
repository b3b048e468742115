"""How much more memory this container can take before the kernel kills something in it."""

import re
from contextlib import suppress
from pathlib import Path

from weightsync.errors import SyncError

# The limit's file, the statistics' file, and the counters of memory that cannot be reclaimed.
_CGROUPS = (
    ("memory.max", "memory.stat", ("anon", "shmem")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
)
_MARGIN_BYTES = 64 << 20


def headroom(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """None if there is no limit to be read."""
    for limit, statistics, counters in _CGROUPS:
        with suppress(OSError, ValueError):  # the other cgroup version, or "max"
            used = dict(line.split() for line in (root / statistics).read_text().splitlines())
            return int((root / limit).read_text()) - sum(int(used[name]) for name in counters)
    return None


def free_memory() -> int:
    """The least of the container's headroom and the node's."""
    (available,) = re.findall(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
    node, container = int(available) << 10, headroom()
    return (node if container is None else min(node, container)) - _MARGIN_BYTES


def require_headroom(needed: int, purpose: str) -> None:
    free = headroom()
    if free is not None and needed + _MARGIN_BYTES > free:
        raise SyncError(
            "InsufficientMemory",
            f"{purpose} needs {needed >> 20} MiB, but the container's memory limit leaves"
            f" {max(free, 0) >> 20} MiB: raise the limit, or lower the bucket size",
        )
