"""Stands between a new SGLang server and its seed.

The new server calls two routes, on what it takes for the seed. A wrong count of ports would kill a
seed, and so would the second call without the first. Older servers also send no key.
"""

import dataclasses
import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from weightsync.contract import ForkOrder, ForkState
from weightsync.engines.sglang import Sglang
from weightsync.errors import Problem, SyncError

OPEN = "/init_weights_send_group_for_remote_instance"
SEND = "/send_weights_to_remote_instance"


class Fork:
    """`changed` is called under `lock`, which is the job's."""

    def __init__(
        self, order: ForkOrder, changed: Callable[[], None], lock: threading.Condition
    ) -> None:
        self._order, self._changed, self._lock = order, changed, lock
        self._seed = Sglang(order.seed.url, order.seed.api_key)
        self._host = urlsplit(order.seed.url).hostname or ""
        self._group: str | None = None
        self._opened = self._sending = False
        problem = self._port_problem()
        self.state = ForkState(order, "Failed" if problem else "Waiting", problem=problem)

    def allow(self) -> None:
        """The operator's word that no update will reach the seed until the copy ends."""
        with self._lock:
            if self.state.phase == "Asking":
                self._set(phase="Copying")

    def cancel(self) -> None:
        self._set(phase="Failed", problem=Problem("ForkFailed", "it was called off"))

    def handle(self, route: str, peer: str, body: bytes) -> None:
        group = self._admit(peer, body)
        with self._lock:
            opening = route == OPEN and self.state.phase == "Waiting"
            sending = route == SEND and group == self._group and not self._sending
            if not (opening or sending):
                raise SyncError("CommandRefused", "that call is out of turn")
            self._group, self._sending = group, sending
            if opening:
                self._set(phase="Asking")
        try:
            (self._open if opening else self._send)(group)
        except SyncError as error:
            self._set(phase="Failed", problem=Problem("ForkFailed", error.problem.message))
            raise

    def _admit(self, peer: str, body: bytes) -> str:
        """Returns the group's name, which is all that is taken from the request."""
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            request, ports = json.loads(body), ",".join(map(str, self._order.ports))
            group = str(request["group_name"])
            if (peer, request["ports"]) == (self._order.peer, ports) and len(group) <= 128:
                return group
        raise SyncError("CommandRefused", "that is not the pod or the ports of this fork")

    def _open(self, group: str) -> None:
        self._await(lambda: self.state.phase != "Asking")
        self._seed.open_fork(self._host, self._order.ports, group, self._order.timeout)
        with self._lock:
            self._opened = True
            self._lock.notify_all()

    def _send(self, group: str) -> None:
        self._await(lambda: self._opened or self.state.phase == "Failed")
        self._seed.send_fork(self._host, self._order.ports, group, self._order.timeout)
        self._set(phase="Copied", fingerprint=self._seed.fingerprint(self._order.timeout))

    def _await(self, condition: Callable[[], bool]) -> None:
        with self._lock:
            if not self._lock.wait_for(condition, self._order.timeout) or self.state.problem:
                raise SyncError("ForkFailed", "the seed did not become free in time")

    def _set(self, **changes: Any) -> None:
        with self._lock:
            if self.state.phase != "Failed":
                self.state = dataclasses.replace(self.state, **changes)
                self._changed()

    def _port_problem(self) -> Problem | None:
        if len(self._order.ports) != self._order.seed.world_size:
            return Problem("ForkFailed", "there must be one port for each of the seed's ranks")
        for port in self._order.ports:
            try:
                socket.create_server((self._host, port)).close()
            except OSError as error:
                return Problem("PortTaken", f"port {port} on the seed: {error.strerror}")
        return None
