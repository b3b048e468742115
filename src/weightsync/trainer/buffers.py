"""Shared memory that a rank copies its weights into, and uses again once the job has let go."""

import fcntl
import mmap
import os
import time
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from weightsync.errors import SyncError
from weightsync.torchjobs.headroom import free_memory

_ALIGNMENT = 64
_GROWTH_BYTES = 16 << 20  # between looks at the free memory
_RELEASE_SECONDS = 60.0


class Buffer:
    """A reader holds a shared lock on it, which the kernel releases if the reader dies."""

    def __init__(self) -> None:
        # A stream's size is not known ahead, and pages cost nothing until they are written.
        capacity = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self._file = open(os.memfd_create("weightsync"), "r+b", 0)  # noqa: SIM115
        self._file.truncate(capacity)
        memory = mmap.mmap(self._file.fileno(), capacity)
        with suppress(OSError):  # a crash must not dump all of that
            memory.madvise(mmap.MADV_DONTDUMP)
        self.memory = torch.frombuffer(memory, dtype=torch.uint8)
        self.used = self._checked = self._pinned = 0
        self.owner: object = None  # the part that it holds

    def lend(self) -> int:
        """A descriptor that keeps the buffer from being used again until all copies are closed."""
        descriptor = os.open(f"/proc/self/fd/{self._file.fileno()}", os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def is_free(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return True

    def take(self, nbytes: int) -> int:
        """The offset of the next free place."""
        offset = self.used + -self.used % _ALIGNMENT
        self.used = offset + nbytes
        if self.used > self._checked:
            if (needed := self.used + _GROWTH_BYTES - self._checked) > (free := self._free(offset)):
                raise SyncError(
                    "InsufficientMemory",
                    f"publish() has room for {offset >> 20} MiB and needs {needed >> 20} MiB more,"
                    f" but {max(free, 0) >> 20} MiB are free: leave room for three copies of each"
                    " rank's weights",
                )
            self._checked += needed
        if self.used > self._pinned:  # CUDA refuses a copy that is partly pinned
            self.unpin()
        return offset

    def _free(self, offset: int) -> int:
        """Places that are taken but not yet written will need memory too."""
        unwritten = offset - os.fstat(self._file.fileno()).st_blocks * 512
        return free_memory() - max(0, unwritten)

    def unpin(self) -> None:
        if self._pinned:
            torch.cuda.synchronize()
            _cudart().cudaHostUnregister(self.memory.data_ptr())
            self._pinned = 0

    def pin(self) -> None:
        """Makes later copies from a GPU direct. If CUDA refuses, they are only slower."""
        if self.used and not self._pinned:
            portable = 1
            if int(_cudart().cudaHostRegister(self.memory.data_ptr(), self.used, portable)) == 0:
                self._pinned = self.used
            else:
                with suppress(RuntimeError):  # takes the error, which the trainer would meet next
                    torch.zeros(1, device="cuda").add_(1)


def _cudart() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


class Pool:
    """Buffers for one run of versions. The newest is never overwritten: a new job needs it."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self.buffers: list[Buffer] = []
        self.newest: Buffer | None = None
        self._lock = lock  # held by whoever lends a buffer

    def claim(self) -> Buffer:
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            with self._lock:
                others = [each for each in self.buffers if each is not self.newest]
                if free := next((each for each in others if each.is_free()), None):
                    free.owner, free.used = None, 0
                    return free
            # With no room for one more, an update that is running may soon give one back.
            if not (others and self.newest and time.monotonic() < deadline):
                break
            if self.newest.used + _GROWTH_BYTES < free_memory():
                break
            time.sleep(0.05)
        self.buffers.append(Buffer())
        return self.buffers[-1]

    def discard(self, buffer: Buffer) -> None:
        """Gives back the memory of one that could not be filled."""
        buffer.unpin()
        self.buffers.remove(buffer)
