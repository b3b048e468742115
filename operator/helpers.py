"""Keeps the jobs that do not send: they relay, stage adapters, guard a seed or hold parts."""

import secrets
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from weightsync.contract import JobIdentity
from weightsync.errors import Problem, SyncError
from weightsync.operator import launch
from weightsync.operator.background import in_background
from weightsync.operator.job_client import JobClient
from weightsync.operator.kube import Kube
from weightsync.operator.pods import Container
from weightsync.operator.ports import PortLedger
from weightsync.operator.snapshot import Helper

_RETRY_SECONDS = 10.0


@dataclass
class _Entry:
    container: Container
    port: int
    started: float
    launched: Future[JobClient]

    @property
    def client(self) -> JobClient | None:
        ok = self.launched.done() and not self.launched.exception()
        return self.launched.result() if ok else None

    @property
    def problem(self) -> Problem | None:
        if self.client:
            return self.client.trouble
        if not self.launched.done():
            hangs = time.monotonic() - self.started > 2 * launch.EXEC_SECONDS
            return (
                Problem("JobLaunchFailed", f"the exec in {self.container.pod} hangs")
                if hangs
                else None
            )
        error = self.launched.exception()
        return (
            error.problem
            if isinstance(error, SyncError)
            else Problem("JobLaunchFailed", repr(error))
        )


class Helpers:
    def __init__(
        self, owner: str, kube: Kube, ledger: PortLedger, wake: Callable[[float], None]
    ) -> None:
        self._owner, self._kube, self._ledger, self._wake = owner, kube, ledger, wake
        self._entries: dict[str, _Entry] = {}

    def observe(self) -> dict[str, Helper]:
        views = {}
        for key, entry in [*self._entries.items()]:
            problem, client = entry.problem, entry.client
            if problem and problem.reason == "PortTaken":
                self._ledger.mark_taken(entry.container.ip, [entry.port])
                del self._entries[key]
            elif client and not problem:
                views[key] = Helper(client.address, client.identity.port, client.latest)
            else:
                views[key] = Helper(port=entry.port, problem=problem)
        return views

    def client(self, key: str) -> JobClient | None:
        return self._entries[key].client if key in self._entries else None

    def needs_launch(self, key: str) -> bool:
        entry = self._entries.get(key)
        return not entry or bool(
            entry.problem and time.monotonic() > entry.started + _RETRY_SECONDS
        )

    def start(self, container: Container, port: int) -> None:
        if client := self.client(container.key):
            client.forget()
        launched = in_background(lambda: self._launch(container, port), lambda: self._wake(0))
        self._entries[container.key] = _Entry(container, port, time.monotonic(), launched)

    def forget(self, key: str) -> None:
        """Leaves its job running."""
        if (entry := self._entries.pop(key, None)) is not None:
            entry.launched.add_done_callback(_forget_launched)

    def keep_only(self, keys: Collection[str]) -> None:
        for key in self._entries.keys() - keys:
            self._entries.pop(key).launched.add_done_callback(_stop_launched)

    def dismiss(self, containers: Iterable[Container]) -> None:
        """Stops any job that an earlier operator left in these."""

        def find_and_stop(container: Container) -> None:
            if (found := self._exec(container, 0)) and found.owner == self._owner:
                _stop(JobClient(container, found, lambda delay: None))

        for container in containers:
            if container.key not in self._entries:
                in_background(partial(find_and_stop, container), lambda: None)

    def _launch(self, container: Container, port: int) -> JobClient:
        for _ in range(3):
            found = self._exec(container, port)
            assert found
            client = JobClient(container, found, self._wake)
            if (found.owner, found.build) == (self._owner, launch.build()):
                return client
            _stop(client)
            time.sleep(0.5)  # it takes a moment to exit
        raise SyncError("JobLaunchFailed", f"an outdated job in {container.pod} does not stop")

    def _exec(self, container: Container, port: int) -> JobIdentity | None:
        token = secrets.token_urlsafe(32)
        identity = JobIdentity(self._owner, launch.build(), container.ip, port, token)
        return launch.launch(self._kube, container, identity)


def _forget_launched(launched: Future[JobClient]) -> None:
    if not launched.exception():
        launched.result().forget()


def _stop_launched(launched: Future[JobClient]) -> None:
    if not launched.exception():
        in_background(lambda: _stop(launched.result()), lambda: None)


def _stop(client: JobClient) -> None:
    client.forget()
    with suppress(SyncError):
        client.stop()
