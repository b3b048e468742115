"""One update with no Kubernetes: it does the operator's part, then the job's."""

import dataclasses
import socket
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

from weightsync.contract import Backend, GroupOrder, InFlight, Member, UpdateOrder, UpdateReport
from weightsync.engines import DRIVERS
from weightsync.engines.base import EngineFacts
from weightsync.engines.invite import invite
from weightsync.errors import Problem, SyncError
from weightsync.store import Progress, Version, no_progress
from weightsync.torchjobs.readback import Predictor
from weightsync.torchjobs.receiver import Receiver
from weightsync.torchjobs.sender import Sender
from weightsync.torchjobs.source import describe
from weightsync.torchjobs.update import Update, for_each

_JOIN_SECONDS = 60.0


class Push:
    """One group over some engines. It forms at the first update, and stays warm until closed."""

    def __init__(
        self,
        urls: Sequence[str],
        engine: str,
        bucket_bytes: int,
        timeout: float,
        address: str | None = None,
        backend: Backend = "nccl",
        api_key: str | None = None,
    ) -> None:
        self.facts = {url: _facts(engine, url, api_key) for url in urls}
        ends = {url: _ends_of(url) for url in urls}
        if len({far for _, far in ends.values()}) < len(urls):  # it would wait for itself to join
            raise SyncError("InvalidArgument", "two of the URLs lead to the same server")
        members = [
            Member(url, url, url, facts.world_size, api_key) for url, facts in self.facts.items()
        ]
        packings = {facts.packing for facts in self.facts.values()}
        self._group = GroupOrder(
            attempt=1,
            engine=engine,
            host=address or ends[urls[0]][0],
            port=0,
            members=members,
            packing=packings.pop() if len(packings) == 1 else "per-tensor",
            bucket_bytes=bucket_bytes,
            join_seconds=min(_JOIN_SECONDS, timeout),
            backend=backend,
        )
        self._receivers = [
            Receiver(member, DRIVERS[engine](member.url, api_key)) for member in members
        ]
        self._timeout = timeout
        self._sender: Sender | None = None

    def update(
        self, version: Version, in_flight: InFlight = "Keep", progress: Progress = no_progress
    ) -> UpdateReport:
        predictor = Predictor(version)
        if self._sender is None or not self._sender.alive:
            # Forming a group blocks its engines, so a version that will be refused forms none.
            deadline = time.monotonic() + self._timeout
            _, problems = for_each(self._receivers, lambda r: r.admit(version, predictor, deadline))
            _raise_first({receiver.member.url: problem for receiver, problem in problems.items()})
            self._sender = self._form()
        order = UpdateOrder(1, 1, describe(version), in_flight, self._timeout)
        return Update(order, version, predictor, self._sender, self._receivers, progress).run()

    def close(self) -> None:
        if self._sender:
            healthy = self._sender.alive
            self._sender.close()
            self._sender = None
            if healthy:
                for_each(self._receivers, lambda receiver: receiver.engine.leave())

    def _form(self) -> Sender:
        self.close()
        sender = Sender(self._group)
        try:
            port = sender.wait_until_listening()
            _raise_first(invite(dataclasses.replace(self._group, port=port)))
            sender.wait_until_formed()
        except BaseException:
            sender.close()
            raise
        return sender


def _facts(engine: str, url: str, api_key: str | None) -> EngineFacts:
    try:
        return DRIVERS[engine](url, api_key).facts()
    except SyncError as error:
        raise _about(url, error.problem) from error


def _raise_first(problems: dict[str, Problem]) -> None:
    for url, problem in problems.items():
        raise _about(url, problem)


def _about(url: str, problem: Problem) -> SyncError:
    prefix = "" if url in problem.message else f"{url}: "
    return SyncError(problem.reason, prefix + problem.message)


def _ends_of(url: str) -> tuple[str, tuple[str, int]]:
    """This machine's address on the route to an engine, and the engine's address and port."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    with socket.create_connection((parts.hostname, port), timeout=10) as connection:
        return connection.getsockname()[0], connection.getpeername()[:2]
