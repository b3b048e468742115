"""One update with no Kubernetes: it does the operator's part, then the job's."""

import dataclasses
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from weightsync.contract import Backend, GroupOrder, InFlight, Member, UpdateOrder, UpdateReport
from weightsync.engines import DRIVERS
from weightsync.engines.base import EngineFacts
from weightsync.engines.invite import invite
from weightsync.errors import Problem, SyncError
from weightsync.store import Progress, Version, no_progress
from weightsync.torchjobs.readback import Predictor
from weightsync.torchjobs.receiver import Cargo, Receiver
from weightsync.torchjobs.sender import Sender
from weightsync.torchjobs.source import describe
from weightsync.torchjobs.update import Update, for_each

_JOIN_SECONDS = 60.0
# For groups that engines host. ms-swift's own default is an ephemeral port, which any outgoing
# connection may be holding.
_ENGINE_PORT, _PORT_TRIES = 29216, 8


class Push:
    """Groups over some engines. They form at the first update, and stay warm until closed."""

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
        self._driver, self._timeout = DRIVERS[engine], timeout
        hosted = self._driver.wire == "engine_hosted"
        pools: dict[object, list[str]] = {}
        for url, facts in self.facts.items():
            pools.setdefault(url if hosted else str(facts.sender_environment), []).append(url)
        self._groups = []
        for index, pool in enumerate(pools.values()):
            packings = {self.facts[url].packing for url in pool}
            near, (far, _) = ends[pool[0]]
            order = GroupOrder(
                attempt=1,
                engine=engine,
                host=far if hosted else address or near,
                port=_ENGINE_PORT + index * _PORT_TRIES if hosted else 0,
                members=[
                    Member(url, url, url, self.facts[url].world_size, api_key) for url in pool
                ],
                packing=packings.pop() if len(packings) == 1 else "per-tensor",
                bucket_bytes=bucket_bytes,
                join_seconds=min(_JOIN_SECONDS, timeout),
                backend=backend,
                environment=self.facts[pool[0]].sender_environment,
            )
            self._groups.append(_Group(order))

    def update(
        self,
        version: Version,
        in_flight: InFlight | None = None,
        progress: Progress = no_progress,
        adapter_name: str = "default",
    ) -> UpdateReport:
        in_flight, info = in_flight or self._driver.in_flight_modes[0], describe(version)
        order = UpdateOrder(1, 1, info, in_flight, self._timeout, adapter_name=adapter_name)
        cargo = Cargo(None, version) if info.adapter else Cargo(Predictor(version))
        broadcast = not info.adapter or self._driver.takes_adapters_by == "broadcast"
        cold = [group for group in self._groups if not (group.sender and group.sender.alive)]
        # Forming a group blocks its engines, so a version that will be refused forms none.
        _, problems = for_each(
            [receiver for group in cold for receiver in group.receivers],
            lambda receiver: self._admit(receiver, order, cargo),
        )
        _raise_first({receiver.member.url: problem for receiver, problem in problems.items()})

        def run(group: _Group) -> UpdateReport:
            shown = progress if group is self._groups[0] else no_progress
            return Update(order, cargo, group.sender, group.receivers, shown).run()

        with ThreadPoolExecutor(len(self._groups)) as pool:
            each = pool.map if self._groups[1:] else map  # Ctrl-C reaches only this thread
            list(each(_Group.form, cold if broadcast else []))
            reports = list(each(run, self._groups))
        return UpdateReport(
            order,
            {key: outcome for report in reports for key, outcome in report.outcomes.items()},
            sum(report.bytes for report in reports),
            max(report.seconds for report in reports),
            max(report.transfer_seconds for report in reports),
        )

    def _admit(self, receiver: Receiver, order: UpdateOrder, cargo: Cargo) -> None:
        pulse = receiver.admit(order, cargo, time.monotonic() + self._timeout).pulse
        if not cargo.whole and pulse.paused and pulse.label is None:
            raise SyncError("VersionRefused", "it is paused, and may need whole weights")

    def close(self) -> None:
        for group in self._groups:
            group.close()


class _Group:
    def __init__(self, order: GroupOrder) -> None:
        self._order = order
        self.sender: Sender | None = None
        self.receivers = [
            Receiver(each, DRIVERS[order.engine](each.url, each.api_key)) for each in order.members
        ]

    def form(self) -> None:
        self.close()
        for skipped in range(_PORT_TRIES):
            try:
                self.sender = self._form_at(self._order.port and self._order.port + skipped)
                return
            except SyncError as error:
                if error.problem.reason != "PortTaken" or skipped == _PORT_TRIES - 1:
                    raise

    def _form_at(self, port: int) -> Sender:
        sender = Sender(dataclasses.replace(self._order, port=port))
        try:
            port = sender.wait_until_listening()
            _raise_first(invite(dataclasses.replace(self._order, port=port)))
            sender.wait_until_formed()
        except BaseException:
            sender.close()
            raise
        return sender

    def close(self) -> None:
        if self.sender:
            healthy = self.sender.alive
            self.sender.close()
            self.sender = None
            if healthy:
                for_each(self.receivers, lambda receiver: receiver.engine.leave())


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
