"""What one job asks of another, and the frames that come back.

A request for chunks is the index's identity, and then each chunk's number with the checksum of what
the asker has in its place. The answer has one patch for each, in that order.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from weightsync.torchjobs.relay.delta import CHECKSUM_BYTES, MAX_PATCH_BYTES
from weightsync.torchjobs.relay.index import MAX_CHUNKS, MAX_INDEX_BYTES, Index

HEARTBEAT_SECONDS = 0.5
NOTHING = bytes(CHECKSUM_BYTES)  # the checksum of a chunk that has never been written
Need = tuple[int, bytes]

_WAIT, _DATA, _GONE = b"w", b"d", b"g"
_HEADER, _NEED = struct.Struct("<cI"), struct.Struct(f"<I{CHECKSUM_BYTES}s")
_IDENTITY_BYTES = 32
MAX_REQUEST_BYTES = _IDENTITY_BYTES + MAX_CHUNKS * _NEED.size


class GoneError(Exception):
    """This holder does not have the version, and is not about to."""


class Holder(Protocol):
    """Both give None after a heartbeat's time with nothing, and may raise GoneError."""

    def index(self, stamp: str, attempt: int) -> Index | None: ...

    def patches(
        self, stamp: str, index: Index, needs: Sequence[Need]
    ) -> Iterator[bytes | None]: ...


def request_for(index: Index, needs: Sequence[Need]) -> bytes:
    return index.identity + b"".join(_NEED.pack(*each) for each in needs)


def answer(holder: Holder, stamp: str, attempt: int, request: bytes) -> Iterator[bytes]:
    """An empty request asks for the index."""
    try:
        while not (index := holder.index(stamp, attempt)):
            yield _frame(_WAIT)
        if not request:
            yield _frame(_DATA, index.encoded)
            return
        for patch in holder.patches(stamp, index, _needs_in(request, index)):
            yield _frame(_WAIT) if patch is None else _frame(_DATA, patch)
    except GoneError:
        yield _frame(_GONE)


def _needs_in(request: bytes, index: Index) -> list[Need]:
    identity, rest = request[:_IDENTITY_BYTES], request[_IDENTITY_BYTES:]
    if identity != index.identity or len(rest) % _NEED.size:
        raise GoneError
    needs: list[Need] = [*_NEED.iter_unpack(rest)]
    if any(number >= len(index.sums) for number, _ in needs):
        raise GoneError
    return needs


def _frame(kind: bytes, data: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(data)) + data


class Frames:
    """Raises ValueError for a stream that is cut or makes no sense.

    `read` fills some of a buffer, and returns how much. `on_read` hears how much data came,
    and of each heartbeat as none.
    """

    def __init__(
        self, read: Callable[[memoryview], int], on_read: Callable[[int], None] = lambda count: None
    ) -> None:
        self._read, self._on_read = read, on_read
        self._header, self._buffer = memoryview(bytearray(_HEADER.size)), bytearray()

    def index(self) -> bytes:
        return bytes(self._next(MAX_INDEX_BYTES))

    def patch(self) -> memoryview:
        """The next call overwrites it."""
        return self._next(MAX_PATCH_BYTES)

    def _next(self, limit: int) -> memoryview:
        while True:
            self._fill(self._header, lambda count: None)
            kind, size = _HEADER.unpack(self._header)
            if (kind, size) == (_GONE, 0):
                raise GoneError
            if (kind, size) != (_WAIT, 0):
                break
            self._on_read(0)
        if kind != _DATA or size > limit:
            raise ValueError("a frame is of no known kind, or too large")
        if size > len(self._buffer):
            self._buffer = bytearray(size)
        self._fill(data := memoryview(self._buffer)[:size], self._on_read)
        return data

    def _fill(self, buffer: memoryview, on_read: Callable[[int], None]) -> None:
        while buffer:
            if not (count := self._read(buffer)):
                raise ValueError("the stream ends early")
            on_read(count)
            buffer = buffer[count:]
