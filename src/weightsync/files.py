"""What a version's bytes can lie in."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from weightsync.errors import SyncError


class Readable(Protocol):
    @property
    def path(self) -> Path: ...

    def intact(self) -> bool: ...

    def read_into(self, buffer: memoryview, offset: int) -> None: ...


class PinnedFile:
    """A file held open, so that its bytes outlive its deletion or replacement.

    It is read, never mapped: a mapped file that shrinks kills its reader.
    """

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        """It takes over a given `descriptor`, and `path` is then only for messages."""
        self.path = path
        self._file = open(path if descriptor is None else descriptor, "rb", 0)  # noqa: SIM115
        self._opened_as = self._fingerprint()
        self.size = self._opened_as[0]

    def __del__(self) -> None:
        # Whoever holds a version keeps it readable, so nobody else may close it.
        if hasattr(self, "_file"):
            self._file.close()

    def fileno(self) -> int:
        return self._file.fileno()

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
