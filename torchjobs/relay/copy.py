"""One staged file, which is patched in place, and remembers how to get back to earlier versions."""

import mmap
import os
import shutil
import tempfile
import threading
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from weightsync.errors import SyncError
from weightsync.store import Checkpoint
from weightsync.stored import StoredTensor
from weightsync.torchjobs.relay import delta
from weightsync.torchjobs.relay.index import Index, Layout
from weightsync.torchjobs.relay.stream import NOTHING
from weightsync.torchjobs.staging import scratch_folder

_LOCKS = 64


class _Step(NamedTuple):
    checksum: bytes  # of the chunk before it
    patch: bytes


class Copy:
    """Peers get their bytes under a chunk's lock, so they never see it change.

    The file has no name, and so goes with the job however that ends.
    """

    def __init__(self, layout: Layout, directory: str | None) -> None:
        self.layout, count = layout, len(layout.chunks)
        self.sums, self.directory = [NOTHING] * count, directory
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        self._undo: list[list[_Step]] = [[] for _ in range(count)]  # the newest is last
        self._last_delta: dict[int, _Step] = {}  # as it came, to pass on
        try:
            if directory:
                self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
                os.posix_fallocate(self._file.fileno(), 0, layout.size)
            else:
                self._file = open(os.memfd_create("weightsync-staged"), "r+b", 0)  # noqa: SIM115
                self._file.truncate(layout.size)
            # Mapped pages count as this process's, which makes it the one that the kernel kills.
            self._memory = memoryview(mmap.mmap(self._file.fileno(), layout.size))
            self.path = Path(tempfile.mkdtemp(dir=scratch_folder()))
            target = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
            (self.path / "model.safetensors").symlink_to(target)
        except OSError as error:
            where = f"{layout.size >> 20} MiB in {directory or 'memory'}"
            raise SyncError("StagingFailed", f"cannot stage {where}: {error}") from error
        self._memory[: len(layout.header)] = layout.header

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._file.close()  # the mapping lasts for as long as a peer is being served

    def checkpoint(self, index: Index) -> Checkpoint:
        tensors = {
            each.name: StoredTensor.at(each, self, self.layout.offsets[each.name])
            for each in self.layout.tensors
        }
        return Checkpoint(self.path, "staged", tensors, index.manifest.config)

    def intact(self) -> bool:
        return not self._file.closed

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._memory[offset : offset + buffer.nbytes]

    def put(self, number: int, patch: delta.Bytes, expected: bytes, *, undoable: bool) -> int:
        """Returns the bytes of history that it took. Raises ValueError, and changes nothing."""
        with self._locks[number % _LOCKS]:
            had = self.sums[number]
            undoable = undoable and had != NOTHING
            before = delta.apply(self._chunk(number), patch, expected, undoable=undoable)
            self.sums[number] = expected
            self._undo[number] = [*self._undo[number], _Step(had, before)] if undoable else []
            self._last_delta.pop(number, None)
            if undoable and patch[:1] != delta.WHOLE:
                self._last_delta[number] = _Step(had, bytes(patch))
            return len(before) + len(self._last_delta.get(number, (b"", b""))[1]) if undoable else 0

    def audit(self, number: int) -> None:
        """Forgets a chunk whose bytes have changed behind the job's back, as they can on a disk."""
        with self._locks[number % _LOCKS]:
            known = self.sums[number]
            if known != NOTHING and known != delta.checksum(self._chunk(number)):
                self.sums[number], self._undo[number] = NOTHING, []

    def reaches(self, number: int, checksum: bytes) -> bool:
        return checksum == self.sums[number] or any(
            step.checksum == checksum for step in self._undo[number]
        )

    def patch(self, number: int, has: bytes, wants: bytes) -> bytes | None:
        """None if this copy has never had `wants`, or has forgotten it."""
        with self._locks[number % _LOCKS]:
            last = self._last_delta.get(number)
            if last and (last.checksum, self.sums[number]) == (has, wants):
                return last.patch
            if (new := self._as_it_was(number, wants)) is None:
                return None
            old = None if has == NOTHING else self._as_it_was(number, has)
            return delta.encode(old, new, self.layout.chunks[number].tensor.dtype)

    def keep_only(self, indexes: Collection[Index]) -> None:
        """Forgets other history. No version that is kept takes more than a whole copy."""
        for number, span in enumerate(self.layout.chunks):
            wanted = {each.sums[number] for each in indexes} - {self.sums[number]}
            kept: list[_Step] = []
            passed: list[_Step] = []
            with self._locks[number % _LOCKS]:
                for step in reversed(self._undo[number]):
                    passed.append(step)
                    if step.checksum in wanted:
                        wanted.remove(step.checksum)
                        if passed[1:] and sum(len(each.patch) for each in passed) > span.size:
                            whole = self._as_it_was(number, step.checksum)
                            assert whole is not None
                            passed = [_Step(step.checksum, delta.WHOLE + whole)]
                        kept, passed = kept + passed, []
                self._undo[number] = kept[::-1]
        if not indexes:
            self._last_delta.clear()

    def _as_it_was(self, number: int, checksum: bytes) -> memoryview | None:
        if checksum == self.sums[number]:
            return self._chunk(number)
        if not self.reaches(number, checksum):
            return None
        data = memoryview(bytearray(self._chunk(number)))
        for step in reversed(self._undo[number]):
            delta.undo(data, step.patch)
            if step.checksum == checksum:
                break
        return data

    def _chunk(self, number: int) -> memoryview:
        span = self.layout.chunks[number]
        return self._memory[span.offset : span.offset + span.size]
