"""The root of a relay: makes patches from the versions that the trainer's job holds."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

from weightsync.contract import VersionInfo
from weightsync.errors import SyncError
from weightsync.store import WORKERS, Version
from weightsync.torchjobs.relay import delta
from weightsync.torchjobs.relay.index import Index, index_of, read_chunk
from weightsync.torchjobs.relay.stream import HEARTBEAT_SECONDS, NOTHING, GoneError, Need

log = logging.getLogger(__name__)
_Value = TypeVar("_Value")
_Base = tuple[Version, Index]


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.old, self.new = (memoryview(bytearray(delta.CHUNK_BYTES)) for _ in range(2))


class Origin:
    def __init__(self, held: Callable[[], Mapping[VersionInfo, Version]]) -> None:
        self._held, self._lock, self._buffers = held, threading.Lock(), _Buffers()
        self._indexes: dict[str, Future[Index]] = {}
        self._indexer, self._coders = ThreadPoolExecutor(1), ThreadPoolExecutor(WORKERS)

    def anticipate(self, chosen: VersionInfo | None) -> None:
        """Once peers have asked for one version, they will ask for the next."""
        if self._indexes and chosen:
            with suppress(GoneError):
                self._index(chosen.stamp)

    def index(self, stamp: str, attempt: int) -> Index | None:
        return _result(self._index(stamp))

    def patches(self, stamp: str, index: Index, needs: Sequence[Need]) -> Iterator[bytes | None]:
        if not (version := self._versions().get(stamp)):
            raise GoneError
        bases: list[_Base] = []
        unexplained = [need for need in needs if need[1] != NOTHING]
        # A version that has been relayed is the likelier base, and has an index already.
        others = sorted(self._versions().items(), key=lambda item: item[0] not in self._indexes)
        for other, base in others:
            if unexplained and base.manifest.tensors == version.manifest.tensors:
                with suppress(GoneError):
                    while not (known := self.index(other, 0)):
                        yield None
                    if any(known.sums[number] == has for number, has in unexplained):
                        unexplained = [(n, has) for n, has in unexplained if known.sums[n] != has]
                        bases.append((base, known))
        ahead: deque[Future[bytes]] = deque()
        for position, need in enumerate(needs, 1):
            ahead.append(self._coders.submit(self._patch, version, index, bases, need))
            while len(ahead) > (2 * WORKERS if position < len(needs) else 0):
                if patch := _result(ahead[0]):
                    ahead.popleft()
                yield patch

    def _patch(self, version: Version, index: Index, bases: list[_Base], need: Need) -> bytes:
        (number, has), buffers = need, self._buffers
        span = index.layout.chunks[number]
        base = next((each for each, known in bases if known.sums[number] == has), None)
        old = None
        if base:
            with suppress(SyncError):
                old = read_chunk(base, span, buffers.old)
            # A checkpoint that is saved again in place is no longer that base.
            old = old if old and delta.checksum(old) == has else None
        return delta.encode(old, read_chunk(version, span, buffers.new), span.tensor.dtype)

    def _versions(self) -> dict[str, Version]:
        return {info.stamp: version for info, version in self._held().items()}

    def _index(self, stamp: str) -> Future[Index]:
        with self._lock:
            versions = self._versions()
            if stamp not in versions:
                raise GoneError
            self._indexes = {
                key: each
                for key, each in self._indexes.items()
                if key in versions and not (each.done() and each.exception())
            }
            if stamp not in self._indexes:
                self._indexes[stamp] = self._indexer.submit(index_of, versions[stamp])
            return self._indexes[stamp]


def _result(future: Future[_Value]) -> _Value | None:
    try:
        return future.result() if wait([future], HEARTBEAT_SECONDS).done else None
    except SyncError as error:
        log.warning("Cannot relay: %s", error)
        raise GoneError from error
