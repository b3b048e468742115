"""A trainer process's connection to the job in its container, which may come and go."""

import dataclasses
import json
import logging
import multiprocessing.util
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from weightsync import publishing
from weightsync.errors import SyncError, WaitTimeoutError
from weightsync.publishing import LENGTH, Fleet, FleetMember, Mark, PartInfo, Rejection

if TYPE_CHECKING:
    from weightsync.trainer.buffers import Buffer

log = logging.getLogger("weightsync")
NO_JOB = (
    "no WeightSync job has appeared in this container: check that the operator runs, that"
    " spec.trainer selects this pod, that the pod has the label weightsync.dev/name, and that this"
    " process runs as the container's user"
)
_RETRY_SECONDS = 0.2
_FIRST_JOB_SECONDS, _AFTER_A_CRASH_SECONDS = 60.0, 30.0
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Call:
    key: str
    at: float

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]


@dataclass(frozen=True, eq=False)
class Offer:
    info: PartInfo
    table: dict[str, Any]
    buffer: "Buffer | None"  # None if the call failed

    @property
    def is_overwritten(self) -> bool:
        return self.buffer is not None and self.buffer.owner != self.info.id


class Link:
    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.fleet: Fleet | None = None  # None while no job is connected
        self.last_fleet: Fleet | None = None
        self._served: Mark | None = None  # these two outlast a job
        self._settled: Mark | None = None
        self._calls: dict[str, Call] = {}
        self._last_call: Call | None = None
        self._offers: list[Offer] = []
        self._unsent: list[Offer] = []
        self._connection: socket.socket | None = None
        self._closed = False
        threading.Thread(target=self._stay_connected, name="weightsync", daemon=True).start()
        # Unlike atexit, this also runs in a process that multiprocessing started.
        self._at_exit = multiprocessing.util.Finalize(None, self._drain, exitpriority=100)

    def close(self) -> None:
        self._closed = True
        self._at_exit.cancel()
        if connection := self._connection:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def abandon(self) -> None:
        """In a forked child, which must not keep its parent's connection open."""
        if self._connection:
            os.close(self._connection.detach())

    def record(self, key: str, new: Offer | None) -> Call:
        """Notes a call to publish(), and offers its part to this job and any later one."""
        with self.lock:
            at = max(time.time(), self._last_call.at + 1e-4 if self._last_call else 0)
            self._calls[key] = call = Call(key, at)
            new = new and dataclasses.replace(new, info=dataclasses.replace(new.info, at=at))
            self._last_call = self._last_call if new and new.info.problem else call
            if new:
                self._offers = [e for e in self._offers if e.buffer and not e.is_overwritten] + [
                    new
                ]
                self._unsent = [each for each in (*self._unsent, new) if each in self._offers]
                self.lock.notify_all()
            return call

    def await_fleet(self, look: Callable[[], _Value | None], timeout: float, what: str) -> _Value:
        with self.lock:
            if (value := self.lock.wait_for(look, timeout)) is None:
                why = self.fleet.summary if self.fleet else NO_JOB
                raise WaitTimeoutError("NotServed", f"{what} after {timeout:g} s: {why}")
            return value

    def is_served(self, call: Call) -> bool | None:
        """Raises SyncError if it never will be."""
        if self._has_reached(self._served, call):
            return True
        if obstacle := self._obstacle(call):
            raise obstacle
        return None

    def _obstacle(self, call: Call) -> SyncError | None:
        if not (fleet := self.fleet):
            return None
        for each in fleet.rejected:
            if self._own(each.mark) == self._calls[call.key]:
                return SyncError(each.reason, each.message)  # type: ignore[arg-type]
        if fleet.held and fleet.pinned != call.name and not self._has_reached(fleet.target, call):
            return SyncError("VersionHeld", f"{call.name} is not being served: {fleet.held}")
        return None

    def _own(self, mark: Mark) -> Call | None:
        """With no run in it, a key may be that of a process which this one has replaced."""
        call = self._calls.get(mark.key)
        return call if call and (not mark.key.startswith("/") or mark.until >= call.at) else None

    def _has_reached(self, mark: Mark | None, call: Call) -> bool:
        """Other machines' clocks count only for a version that this process had no part in."""
        own = mark and self._own(mark)
        return own.at >= call.at if own else mark is not None and mark.at > call.at

    def _drain(self) -> None:
        """The container, and the job with it, may end when this process does."""
        ending = getattr(sys, "last_value", None)
        if not (call := self._last_call) or isinstance(ending, KeyboardInterrupt):
            return
        started, announced = time.monotonic(), False
        with self.lock:
            while True:
                fleet, waited = self.fleet, time.monotonic() - started
                busy, obstacle = bool(fleet and fleet.busy), self._obstacle(call)
                if not busy and (obstacle or self._has_reached(self._settled, call)):
                    break
                if waited > self._patience(crashed=ending is not None and not busy):
                    obstacle = SyncError("NotServed", fleet.summary if fleet else NO_JOB)
                    break
                if waited > 2 and not announced:
                    log.warning("Waiting for the pods to take %s before exiting", call.name)
                    announced = True
                self.lock.wait(0.25)
        if obstacle:
            log.warning("Exiting, though not every pod serves %s: %s", call.name, obstacle)

    def _patience(self, *, crashed: bool) -> float:
        if self.fleet:
            seconds = self.fleet.timeout
        else:  # outside Kubernetes, no job is going to come
            expected = self.last_fleet or "KUBERNETES_SERVICE_HOST" in os.environ
            seconds = _FIRST_JOB_SECONDS if expected or self._connection else 2 * _RETRY_SECONDS
        return min(seconds, _AFTER_A_CRASH_SECONDS) if crashed else seconds

    def _stay_connected(self) -> None:
        while not self._closed:
            with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
                connection.connect(publishing.door())
                if publishing.is_neighbour(connection) and not self._closed:
                    self._converse(connection)
            time.sleep(_RETRY_SECONDS)

    def _converse(self, connection: socket.socket) -> None:
        with self.lock:
            self._connection, self._unsent = connection, [*self._offers]
        threading.Thread(target=self._send, args=(connection,), daemon=True).start()
        try:
            with connection.makefile("rb") as lines:
                for line in lines:
                    self._hear(_fleet(json.loads(line)))
        finally:
            with self.lock:
                self._connection = self.fleet = None
                self.lock.notify_all()

    def _hear(self, fleet: Fleet) -> None:
        with self.lock:
            known = self.last_fleet.rejected if self.last_fleet else []
            self.fleet = self.last_fleet = fleet
            self._served, self._settled = (
                fleet.served or self._served,
                fleet.settled or self._settled,
            )
            self.lock.notify_all()
        for each in fleet.rejected:
            if each not in known and self._own(each.mark):  # the trainer may never call wait()
                log.warning("%s", each.message)

    def _send(self, connection: socket.socket) -> None:
        while True:
            with self.lock:
                self.lock.wait_for(lambda: self._unsent or self._connection is not connection)
                if self._connection is not connection:
                    return
                offer = self._unsent.pop()  # the newest first, so that a new job never steps back
                if offer.is_overwritten:
                    continue
                lent = [offer.buffer.lend()] if offer.buffer else []
            try:
                info = json.dumps(dataclasses.asdict(offer.info))
                message = f"{info}\n{json.dumps(offer.table)}".encode()
                socket.send_fds(connection, [LENGTH.pack(len(message))], lent)
                connection.sendall(message)
            except OSError:
                return
            finally:
                for each in lent:
                    os.close(each)


def _fleet(fields: dict[str, Any]) -> Fleet:
    """A newer job may send fields that this release does not know."""

    def build(kind: type[_Value], given: dict[str, Any], **changes: Any) -> _Value:
        known = {k: v for k, v in given.items() if k in kind.__annotations__}
        return kind(**known | changes)

    return build(
        Fleet,
        fields,
        ready=[build(FleetMember, each) for each in fields["ready"]],
        rejected=[build(Rejection, e, mark=build(Mark, e["mark"])) for e in fields["rejected"]],
        **{
            key: fields[key] and build(Mark, fields[key]) for key in ("served", "settled", "target")
        },
    )


_link: Link | None = None
_creating = threading.Lock()


def link() -> Link:
    global _link  # noqa: PLW0603
    with _creating:
        _link = _link or Link()
        return _link


def _forget_in_child() -> None:
    global _link, _creating
    if _link:
        _link.abandon()
    _link, _creating = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
