"""Takes parts from the trainer's processes in this container, and tells them of the fleet."""

import logging
import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from weightsync import contract, grid, publishing
from weightsync.contract import Briefing
from weightsync.errors import SyncError
from weightsync.files import PinnedFile
from weightsync.publishing import LENGTH, PartInfo

log = logging.getLogger(__name__)
# Parts wait here for the operator. Small ones can come faster than it looks, so more of them stay.
_WAITING, _WAITING_IF_SMALL, _SMALL_BYTES = 2, 32, 128 << 20


@dataclass(frozen=True)
class Part:
    """Its process does not write to `file` for as long as that is open here."""

    info: PartInfo
    process: int
    table: bytes
    file: PinnedFile | None
    nbytes: int


class Inbox:
    """`changed` is called under `lock`, which is the job's."""

    def __init__(self, changed: Callable[[], None], lock: threading.Condition) -> None:
        self._changed, self._lock = changed, lock
        self._parts: dict[str, Part] = {}
        self._briefing: Briefing | None = None
        self._closed = threading.Event()
        self._sockets: set[socket.socket] = set()
        self.stamp = ""

    @property
    def parts(self) -> list[PartInfo]:
        return [part.info for part in self._parts.values()]

    def part(self, identity: str) -> Part:
        if not (part := self._parts.get(identity)):
            raise SyncError("CommandRefused", "a newer version has taken that part's place")
        return part

    def brief(self, briefing: Briefing) -> None:
        with self._lock:
            self._briefing, self.stamp = briefing, briefing.stamp
            self._keep([*self._parts.values()])

    def listen(self, door: str) -> None:
        threading.Thread(target=self._accept, args=(door,), daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._keep([])
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def _keep(self, parts: list[Part]) -> None:
        briefing = self._briefing
        kept = worth_keeping(
            parts, briefing.keep if briefing else (), briefing.fleet.pinned if briefing else None
        )
        self._parts = {part.info.id: part for part in kept}
        self._changed()

    def _accept(self, door: str) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            self._sockets |= {listener}
            while not (listener.getsockname() or self._closed.is_set()):
                try:
                    listener.bind(door)
                except OSError:  # the job before this one is still on its way out
                    self._closed.wait(0.2)
            listener.listen(256)
            number = 0
            while not self._closed.is_set():
                with suppress(OSError):
                    work = (listener.accept()[0], number := number + 1)
                    threading.Thread(target=self._serve, args=work, daemon=True).start()

    def _serve(self, connection: socket.socket, process: int) -> None:
        with connection:
            with self._lock:
                if self._closed.is_set() or not publishing.is_neighbour(connection):
                    return
                self._sockets.add(connection)
            threading.Thread(target=self._inform, args=(connection,), daemon=True).start()
            try:
                while self._receive(connection, process):
                    pass
            except (OSError, ValueError) as error:
                log.warning("Dropping a trainer's connection: %s", error)
            with self._lock:
                self._sockets.discard(connection)
                self._keep([_ended(e) if e.process == process else e for e in self._parts.values()])

    def _receive(self, connection: socket.socket, process: int) -> bool:
        prefix, descriptors, _, _ = socket.recv_fds(connection, LENGTH.size, 1)
        file = PinnedFile(Path("a published part"), descriptors[0]) if descriptors else None
        if len(prefix) < LENGTH.size:
            return False
        if (length := LENGTH.unpack(prefix)[0]) > 2 * publishing.MAX_TABLE_BYTES:
            raise ValueError(f"a message of {length} bytes is over the limit")
        if len(message := connection.recv(length, socket.MSG_WAITALL)) < length:
            return False
        line, _, table = message.partition(b"\n")
        info = contract.decode(PartInfo, line)
        if fault := grid.fault_of(info.place):
            raise ValueError(fault)
        nbytes = 0
        if file:
            os.set_inheritable(file.fileno(), False)
            nbytes = os.fstat(file.fileno()).st_blocks * 512
        with self._lock:
            self._keep(
                [*(self._parts | {info.id: Part(info, process, table, file, nbytes)}).values()]
            )
        return True

    def _inform(self, connection: socket.socket) -> None:
        told = None
        with suppress(OSError):
            while True:
                with self._lock:
                    while connection in self._sockets and (
                        not self._briefing or self._briefing.fleet == told
                    ):
                        self._lock.wait()
                    if connection not in self._sockets or not self._briefing:
                        return
                    told = self._briefing.fleet
                connection.sendall(contract.encode(told) + b"\n")


def _ended(part: Part) -> Part:
    return replace(part, info=replace(part.info, alive=False))


def worth_keeping(parts: Sequence[Part], needed: Collection[str], pinned: str | None) -> list[Part]:
    """Those that a version needs, and the newest of those that may yet become one."""
    lanes: dict[object, list[Part]] = defaultdict(list)
    newest_needed = max((part.info.at for part in parts if part.info.key in needed), default=0)
    for part in sorted(parts, key=lambda each: each.info.at, reverse=True):
        info = part.info
        # What an ended rank left must never be joined with what its successor's peers publish.
        if info.alive or not (grid.sizes_of(info.place) or info.at < newest_needed):
            process = part.process if info.alive else None
            lanes[process, str(info.place), bool(info.adapter), bool(info.problem)].append(part)
    kept = {part.info.id for part in parts if part.info.key in needed}
    for lane in lanes.values():
        kept |= {part.info.id for part in [each for each in lane if each.info.name == pinned][:1]}
        waiting_bytes = 0
        for count, part in enumerate(lane[:_WAITING_IF_SMALL]):
            waiting_bytes += part.nbytes
            if part.info.key in needed or (count >= _WAITING and waiting_bytes > _SMALL_BYTES):
                break
            kept.add(part.info.id)
    return [part for part in parts if part.info.id in kept]
