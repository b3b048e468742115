"""Keeps one current job running in a resource's trainer pod."""

import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from weightsync.contract import JobIdentity, JobState
from weightsync.errors import Problem, SyncError
from weightsync.operator import launch
from weightsync.operator.background import in_background
from weightsync.operator.job_client import JobClient, JobGoneError
from weightsync.operator.kube import Kube
from weightsync.operator.pods import Container
from weightsync.operator.ports import PortLedger
from weightsync.operator.resource import WeightSync
from weightsync.operator.snapshot import JobView

log = logging.getLogger(__name__)
_LOST_AFTER_SECONDS = 30.0
_LONGEST_BACKOFF_SECONDS = 60.0


@dataclass(frozen=True)
class _Launch:
    container: Container
    port: int
    deadline: float
    result: Future[JobIdentity | None]


class JobKeeper:
    def __init__(self, kube: Kube, ledger: PortLedger, wake: Callable[[float], None]) -> None:
        self.client: JobClient | None = None
        self._kube, self._ledger, self._wake = kube, ledger, wake
        self._trainer: Container | None = None
        self._launch: _Launch | None = None
        self._problem: Problem | None = None
        self._heard_at = time.monotonic()
        self._failures, self._retry_at = 0, 0.0
        self._absent = False  # a search found no job

    @property
    def port(self) -> int | None:
        """The port that the job has, or is being started on."""
        if self.client:
            return self.client.identity.port
        return (self._launch.port or None) if self._launch else None

    @property
    def needs_launch(self) -> bool:
        return not (self.client or self._launch) and time.monotonic() >= self._retry_at

    def observe(
        self, resource: WeightSync, trainer: Container | None, running: set[str]
    ) -> JobView:
        """`running` has the keys of all opted-in containers, even those on their way out."""
        if trainer != self._trainer:  # a new container starts with a clean slate
            self._trainer, self._problem, self._failures, self._retry_at = trainer, None, 0, 0.0
        self._collect_launch(trainer)
        if self.client and self.client.container.key not in running:
            self.forget()
        state = self._fetch_state()
        if (client := self.client) and (
            client.container != trainer or client.identity.build != launch.build()
        ):
            unrecorded = any(lease.update for lease in resource.status.groups)
            if (
                state
                and (state.busy or unrecorded)
                and client.identity.owner == resource.metadata.uid
            ):
                return JobView(client.container, state, retiring=True)
            state = self._retire()
        elif client and client.identity.owner != resource.metadata.uid:
            state = self._retire()
        recorded = resource.status.job
        moved = trainer is None or (recorded is not None and recorded.container != trainer.key)
        silent = (
            self._problem is not None and time.monotonic() - self._heard_at > _LOST_AFTER_SECONDS
        )
        lost = state is None and (moved or silent or self._absent)
        address = self.client.address if self.client and state else None
        return JobView(trainer, state, self._problem, lost, address=address)

    def start(self, owner: str, trainer: Container, port: int) -> None:
        identity = JobIdentity(owner, launch.build(), trainer.ip, port, secrets.token_urlsafe(32))
        result = in_background(
            lambda: launch.launch(self._kube, trainer, identity), lambda: self._wake(0)
        )
        # The client gives the exec's handshake no timeout, so the whole launch has one here.
        self._launch = _Launch(trainer, port, time.monotonic() + 2 * launch.EXEC_SECONDS, result)

    def forget(self) -> None:
        if self.client:
            self.client.forget()
        self.client = None

    def _collect_launch(self, trainer: Container | None) -> None:
        if not (attempt := self._launch):
            return
        if attempt.container != trainer:
            self._launch = None
        elif attempt.result.done() or time.monotonic() > attempt.deadline:
            self._launch = None
            try:
                identity = attempt.result.result(timeout=0)
            except TimeoutError:
                self._back_off(
                    Problem("JobLaunchFailed", f"the exec in {attempt.container.pod} hangs")
                )
            except SyncError as error:
                if error.problem.reason == "PortTaken":
                    self._ledger.mark_taken(attempt.container.ip, [attempt.port])
                else:
                    self._back_off(error.problem)
            else:
                self._absent = identity is None
                if identity:
                    self.client = JobClient(attempt.container, identity, self._wake)

    def _fetch_state(self) -> JobState | None:
        if not self.client:
            return None
        try:
            state = self.client.state()
        except JobGoneError as error:
            self.forget()
            self._back_off(error.problem)
        except SyncError as error:
            self._problem = error.problem
        else:
            self._problem, self._heard_at, self._failures = None, time.monotonic(), 0
            return state
        return None

    def _retire(self) -> JobState | None:
        assert self.client
        log.info("Stopping the job in %s, which is out of date", self.client.container.pod)
        try:
            self.client.stop()
        except SyncError as error:
            if error.problem.reason == "CommandRefused":  # it is in mid-update
                self._problem, self._heard_at = None, time.monotonic()
                return None
        self.forget()
        self._retry_at = time.monotonic() + 0.5  # it takes a moment to exit
        self._wake(0.5)
        return None

    def stop(self) -> None:
        if self.client:
            with suppress(SyncError):
                self.client.stop()
        self.forget()

    def _back_off(self, problem: Problem) -> None:
        delay = min(_LONGEST_BACKOFF_SECONDS, 2.0 ** min(self._failures, 10) - 1)
        self._problem, self._retry_at = problem, time.monotonic() + delay
        self._failures += 1
        self._wake(delay)
