"""HTTP to one job, and the long poll that wakes the operator when the job has news."""

import threading
from collections.abc import Callable
from dataclasses import replace

from weightsync import contract, podhttp
from weightsync.contract import (
    Assembly,
    Briefing,
    ForkOrder,
    GroupOrder,
    JobAddress,
    JobIdentity,
    JobState,
    RelayOrder,
    SourceOrder,
    UpdateOrder,
)
from weightsync.errors import Problem, SyncError
from weightsync.operator.pods import Container

_COMMAND_SECONDS, _POLL_SECONDS, _ECHO_SECONDS = 5, 30, 2


class JobGoneError(SyncError):
    """Whatever is at the job's address now, it is not this job."""


class JobClient:
    def __init__(
        self, container: Container, identity: JobIdentity, wake: Callable[[float], None]
    ) -> None:
        self.container, self.identity = container, identity
        # The address is the pod's own, whatever the job claims.
        self._url = podhttp.base_url(container.ip, identity.port)
        self.address = JobAddress(self._url, identity.owner, identity.token)
        self.latest: JobState | None = None  # from any call
        self.trouble: Problem | None = None  # with the long poll
        self._lock = threading.Lock()
        self._forgotten = threading.Event()
        threading.Thread(target=self._poll, args=(wake,), daemon=True).start()

    def state(self) -> JobState:
        return self._call("GET", "/state?after=-1&wait=0")

    def follow(self, order: SourceOrder) -> None:
        self._call("PUT", "/source", order)

    def brief(self, briefing: Briefing) -> None:
        self._call("PUT", "/briefing", briefing)

    def assemble(self, order: Assembly) -> None:
        self._call("POST", "/assemblies", order)

    def form(self, order: GroupOrder) -> None:
        self._call("POST", "/groups", order)

    def update(self, order: UpdateOrder) -> None:
        self._call("POST", "/updates", order)

    def relay(self, order: RelayOrder) -> None:
        self._call("POST", "/relays", order)

    def drained(self, attempt: int) -> None:
        self._call("POST", f"/updates/{attempt}/drained")

    def expect_fork(self, order: ForkOrder) -> None:
        self._call("PUT", "/fork", order)

    def allow_fork(self, fork: str) -> None:
        self._call("POST", f"/fork/{fork}")

    def close(self, group: int) -> None:
        self._call("DELETE", f"/groups/{group}")

    def stop(self) -> None:
        """Works on a job of any build, so it reads nothing from the reply."""
        self._request("POST", "/stop")

    def forget(self) -> None:
        self._forgotten.set()

    def _poll(self, wake: Callable[[float], None]) -> None:
        known: JobState | None = None
        while not self._forgotten.is_set():
            try:
                path = f"/state?after={known.revision if known else -1}&wait={_POLL_SECONDS}"
                latest = self._call("GET", path, timeout=_POLL_SECONDS + _COMMAND_SECONDS)
            except SyncError as error:
                self.trouble = error.problem
                wake(0)
                self._forgotten.wait(2)
                continue
            self.trouble = None
            if not known or latest.revision != known.revision:
                wake(_ECHO_SECONDS if known and _only_echoes(known, latest) else 0)
            known = latest

    def _call(
        self, method: str, path: str, message: object = None, timeout: float = _COMMAND_SECONDS
    ) -> JobState:
        try:
            state = contract.decode(JobState, self._request(method, path, message, timeout))
        except ValueError as error:
            raise self._unreachable(SyncError, "its reply makes no sense") from error
        with self._lock:
            if not self.latest or state.revision > self.latest.revision:
                self.latest = state
        return state

    def _request(
        self, method: str, path: str, message: object = None, timeout: float = _COMMAND_SECONDS
    ) -> bytes:
        headers = self.address.headers
        body = None if message is None else contract.encode(message)
        try:
            reply = podhttp.call(method, self._url + path, timeout, headers=headers, data=body)
        except podhttp.NoAnswerError as error:
            raise self._unreachable(
                JobGoneError if error.refused else SyncError, str(error)
            ) from error
        if reply.status == 200:
            return reply.body
        if reply.status != 409:
            raise self._unreachable(JobGoneError, f"it answers {reply.status}")
        try:
            raise SyncError("CommandRefused", contract.decode(Problem, reply.body).message)
        except ValueError as error:
            raise self._unreachable(JobGoneError, "it answers 409") from error

    def _unreachable(self, kind: type[SyncError], cause: str) -> SyncError:
        return kind("JobUnreachable", f"the job in {self.container.pod}, at {self._url}: {cause}")


def _only_echoes(before: JobState, after: JobState) -> bool:
    """Whether the job has only taken its orders in, which is not worth a pass in mid-update."""

    def news(state: JobState) -> object:
        source = state.source and replace(
            state.source, order=replace(state.source.order, keep={}), held=[]
        )
        return source, state.groups, state.fork, state.relay.last

    held, now_held = (each.source.held if each.source else [] for each in (before, after))
    return (
        news(before) == news(after)
        and all(part in before.parts for part in after.parts)
        and all(version in held for version in now_held)
        and (after.assembling is not None or before.assembling is None)
    )
