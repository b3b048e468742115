"""A part that the job in another trainer pod holds, read like a file."""

import http.client
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote, urlsplit

from weightsync import contract
from weightsync.contract import JobAddress, Ranges
from weightsync.errors import SyncError
from weightsync.files import PinnedFile
from weightsync.publishing import MAX_TABLE_BYTES
from weightsync.stored import BLOCK_BYTES

_READ_SECONDS, _HASH_SECONDS = 15.0, 600.0


class RemotePart:
    def __init__(self, job: JobAddress, identity: str, pod: str) -> None:
        self.path = Path(f"the part in {pod}")
        self._job, self._route = job, f"/parts/{quote(identity, safe='')}"
        self._mirror: PinnedFile | None = None

    def table(self) -> bytes:
        with self._call("GET", "table") as reply:
            return reply.read(MAX_TABLE_BYTES)

    def sha256(self, spans: list[list[int]]) -> list[str]:
        with self._call("POST", "sha256", contract.encode(Ranges(spans)), _HASH_SECONDS) as reply:
            return [*map(str, json.loads(reply.read(MAX_TABLE_BYTES)))]

    def mirror(self, size: int) -> None:
        """From now on it is read from this container's memory, and outlives its pod."""
        mirror = open(os.memfd_create("weightsync-part"), "wb")  # noqa: SIM115
        block = memoryview(bytearray(BLOCK_BYTES))
        with mirror, self._call("GET", f"bytes?offset=0&length={size}") as reply:
            for position in range(0, size, BLOCK_BYTES):
                mirror.write(_fill(reply, block[: size - position]))
            mirror.flush()
            self._mirror = PinnedFile(self.path, os.dup(mirror.fileno()))

    def intact(self) -> bool:
        try:
            self.read_into(memoryview(bytearray()), 0)
        except SyncError:
            return False
        return True

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self._mirror:
            self._mirror.read_into(buffer, offset)
            return
        with self._call("GET", f"bytes?offset={offset}&length={buffer.nbytes}") as reply:
            _fill(reply, buffer)

    @contextmanager
    def _call(
        self, method: str, route: str, body: bytes | None = None, timeout: float = _READ_SECONDS
    ) -> Iterator[http.client.HTTPResponse]:
        # Unlike requests, this reads straight into the caller's buffer.
        connection = http.client.HTTPConnection(urlsplit(self._job.url).netloc, timeout=5)
        try:
            with closing(connection):
                connection.request(method, f"{self._route}/{route}", body, self._job.headers)
                connection.sock.settimeout(timeout)
                with connection.getresponse() as reply:
                    if reply.status != 200:
                        raise OSError("its job no longer holds it")
                    yield reply
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SyncError("CheckpointChanged", f"cannot read {self.path}: {error}") from error


def _fill(reply: http.client.HTTPResponse, buffer: memoryview) -> memoryview:
    left = buffer
    while left.nbytes:
        if not (count := reply.readinto(left)):
            raise OSError("the reply ends early")
        left = left[count:]
    return buffer
