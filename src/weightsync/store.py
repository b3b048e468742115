"""A version's bytes: where they lie, and how they are read and hashed."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from weightsync.errors import SyncError
from weightsync.manifest import Manifest, TensorSpec

Progress = Callable[[int, int], None]  # bytes done, and bytes in all
BLOCK_BYTES = 4 << 20
WORKERS = min(16, os.cpu_count() or 1)


def no_progress(done: int, total: int) -> None:
    pass


class PinnedFile:
    """A file held open, so that its bytes outlive its deletion or replacement.

    It is read, never mapped: a mapped file that shrinks kills its reader.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        self._opened_as = self._fingerprint()
        self.size = self._opened_as[0]

    def __del__(self) -> None:
        # Whoever holds a version keeps it readable, so nobody else may close it.
        if hasattr(self, "_file"):
            self._file.close()

    def _fingerprint(self) -> tuple[int, int]:
        stat = os.fstat(self._file.fileno())
        return stat.st_size, stat.st_mtime_ns

    def __reduce__(self) -> tuple[Callable[[Path, Path], "PinnedFile"], tuple[Path, Path]]:
        return _reopen, (Path(f"/proc/{os.getpid()}/fd/{self._file.fileno()}"), self.path)

    def intact(self) -> bool:
        try:
            return self._fingerprint() == self._opened_as
        except OSError:  # NFS forgets a file that another machine deleted
            return False

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer.nbytes:
            try:
                count = os.preadv(self._file.fileno(), [buffer], offset)
            except OSError as error:
                raise SyncError("CheckpointChanged", f"cannot read {self.path}: {error}") from error
            if count == 0:
                raise SyncError("CheckpointChanged", f"{self.path} shrank while it was being read")
            buffer, offset = buffer[count:], offset + count


def _reopen(descriptor: Path, path: Path) -> PinnedFile:
    """Gives a child process the same bytes, even if the file's name is gone."""
    file = PinnedFile(descriptor)
    file.path = path
    return file


@dataclass(frozen=True)
class StoredTensor:
    spec: TensorSpec
    file: PinnedFile
    offset: int

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        self.file.read_into(buffer, self.offset + start)

    def blocks(self, start: int, stop: int, size: int = BLOCK_BYTES) -> Iterator[memoryview]:
        """Yields a range of bytes. Each block is overwritten by the next."""
        buffer = memoryview(bytearray(min(size, stop - start)))
        for position in range(start, stop, size):
            block = buffer[: min(size, stop - position)]
            self.read_into(block, position)
            yield block


@dataclass(frozen=True)
class Checkpoint:
    """Tensors that have been found and opened, but not yet hashed."""

    folder: Path
    layout: str
    tensors: Mapping[str, StoredTensor]
    config: Mapping[str, Any]
    trained_on: str | None = None  # for an adapter, the path or name of its base model

    @cached_property
    def files(self) -> set[PinnedFile]:
        return {tensor.file for tensor in self.tensors.values()}

    def require_intact(self) -> None:
        for file in self.files:
            if not file.intact():
                raise SyncError("CheckpointChanged", f"{file.path} was overwritten while in use")


@dataclass(frozen=True, eq=False)
class Version:
    name: str
    manifest: Manifest
    digest: str
    checkpoint: Checkpoint


def seal(name: str, checkpoint: Checkpoint, progress: Progress = no_progress) -> Version:
    """Hashes a checkpoint, which makes it a version."""
    specs = {key: tensor.spec for key, tensor in checkpoint.tensors.items()}
    total, done = sum(spec.nbytes for spec in specs.values()), 0
    hashes = {}
    with ThreadPoolExecutor(WORKERS) as pool:
        for key, value in zip(specs, pool.map(_sha256, checkpoint.tensors.values()), strict=True):
            hashes[key] = value
            done += specs[key].nbytes
            progress(done, total)
    checkpoint.require_intact()
    manifest = Manifest(specs, hashes, checkpoint.config)
    return Version(name, manifest, manifest.digest, checkpoint)


def _sha256(tensor: StoredTensor) -> str:
    digest = hashlib.sha256()
    for block in tensor.blocks(0, tensor.spec.nbytes):
        digest.update(block)
    return digest.hexdigest()
