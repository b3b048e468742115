"""A job's state, and the commands that change it."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Mapping

from weightsync.contract import (
    Assembly,
    ForkOrder,
    GroupOrder,
    JobState,
    RelayOrder,
    SourceOrder,
    SourceState,
    UpdateOrder,
    VersionInfo,
)
from weightsync.engines import DRIVERS
from weightsync.errors import Problem, SyncError
from weightsync.store import Version
from weightsync.torchjobs.fork import Fork
from weightsync.torchjobs.groups import Group
from weightsync.torchjobs.inbox import Inbox, Part
from weightsync.torchjobs.published_source import PublishedSource
from weightsync.torchjobs.readback import Predictor
from weightsync.torchjobs.receiver import Cargo, Receiver
from weightsync.torchjobs.relay.agent import Agent
from weightsync.torchjobs.relay.origin import Origin
from weightsync.torchjobs.relay.stream import Holder
from weightsync.torchjobs.source import FolderSource, describe
from weightsync.torchjobs.staging import Stage

log = logging.getLogger(__name__)
_SCAN_SECONDS = 0.25
_SPARE_RECEIVERS = 64  # remembered beyond those in groups, so that regrouping learns nothing twice


class Job:
    def __init__(self) -> None:
        self.stopped = threading.Event()
        self.stage = Stage()
        self.fork: Fork | None = None
        self._lock = threading.Condition()
        self._revision = self._attempt = 0
        self._groups: dict[int, Group] = {}
        self._receivers: OrderedDict[str, Receiver] = OrderedDict()
        self._predictor: Predictor | None = None
        self.inbox = Inbox(self._changed, self._lock)
        self._source: FolderSource | PublishedSource = FolderSource()
        self._assembly: tuple[Assembly, dict[str, Part]] | None = None
        self._source_order: SourceOrder | None = None
        self._source_state: SourceState | None = None
        self._scan_now = threading.Event()
        self._agent = Agent(self._changed, self._lock, self.stopped)
        self._origin = Origin(self._versions)
        threading.Thread(target=self._watch_source, daemon=True).start()

    def state(self, after: int = -1, wait: float = 0) -> JobState:
        """Waits up to `wait` seconds for a revision later than `after`."""
        with self._lock:
            self._lock.wait_for(lambda: self._revision > after, wait)
            groups = [group.state for group in self._groups.values()]
            fork = self.fork.state if self.fork else None
            return JobState(
                self._revision,
                self._attempt,
                self._source_state,
                groups,
                self.stage.path,
                fork,
                self.inbox.parts,
                self.inbox.stamp,
                self._assembly[0].mark if self._assembly else None,
                self._agent.state,
            )

    def follow(self, order: SourceOrder) -> None:
        self._source_order = order
        self._scan_now.set()

    def assemble(self, order: Assembly) -> None:
        with self._lock:
            if self._assembly or not order.sources:
                raise SyncError("CommandRefused", "another version is being assembled")
            own = {e.part.id: self.inbox.part(e.part.id) for e in order.sources if not e.job}
            self._assembly = order, own
            self._scan_now.set()
            self._changed()

    def form(self, order: GroupOrder) -> None:
        with self._lock:
            self._accept(order.attempt)
            taken = {m.key for group in self._groups.values() for m in group.state.order.members}
            if order.engine not in DRIVERS or any(m.key in taken for m in order.members):
                raise SyncError("CommandRefused", "an engine is unknown, or in a group already")
            for member in order.members:
                if (
                    member.key not in self._receivers
                    or self._receivers[member.key].member != member
                ):
                    self._receivers[member.key] = Receiver(
                        member, DRIVERS[order.engine](member.url, member.api_key)
                    )
                self._receivers.move_to_end(member.key)
            receivers = [self._receivers[member.key] for member in order.members]
            spare = [key for key in self._receivers if key not in taken]
            for key in spare[: -_SPARE_RECEIVERS - len(receivers)]:
                del self._receivers[key]
            self._groups[order.attempt] = Group(order, receivers, self._changed, self._lock)
            self._changed()

    def update(self, order: UpdateOrder) -> None:
        with self._lock:
            self._accept(order.attempt)
            version = self._source.get(order.version)
            whole = self._source.get(order.whole) if order.whole else None
            if not version or (order.whole and not whole) or order.group not in self._groups:
                raise SyncError("CommandRefused", "the version or the group is gone")
            if whole and not (self._predictor and self._predictor.version is whole):
                self._predictor = Predictor(whole)
            cargo = Cargo(
                self._predictor if whole else None, version if order.version.adapter else None
            )
            self._groups[order.group].update(order, cargo)

    def relay(self, order: RelayOrder) -> None:
        with self._lock:
            self._accept(order.update.attempt)
            self._agent.start(order)

    @property
    def holder(self) -> Holder:
        return self._origin if self._source_order else self._agent.depot

    def drained(self, attempt: int) -> None:
        with self._lock:
            for group in self._groups.values():
                if group.state.running and group.state.running.attempt == attempt:
                    group.drained()

    def expect_fork(self, order: ForkOrder) -> None:
        with self._lock:
            if self.fork and self.fork.state.order == order:
                return
            if self.fork and self.fork.state.phase == "Copying":
                raise SyncError("CommandRefused", "a fork is running")
            if self.fork:
                self.fork.cancel()
            self.fork = Fork(order, self._changed, self._lock)
            self._changed()

    def close(self, group: int) -> None:
        with self._lock:
            if group in self._groups:
                self._groups[group].close()

    def stop(self) -> None:
        """Refused during an update, which would leave engines half loaded."""
        with self._lock:
            if self.state().busy:
                raise SyncError("CommandRefused", "an update is running")
            self.stage.clear()
            self.inbox.close()
            self.stopped.set()

    def _versions(self) -> Mapping[VersionInfo, Version]:
        return self._source.versions()

    def _accept(self, attempt: int) -> None:
        if self.stopped.is_set() or attempt <= self._attempt:
            raise SyncError("CommandRefused", f"attempt {attempt} is out of date")
        self._attempt = attempt

    def _changed(self) -> None:
        self._groups = {key: group for key, group in self._groups.items() if not group.closed}
        self._revision += 1
        self._lock.notify_all()

    def _watch_source(self) -> None:
        while not self.stopped.is_set():
            self._scan_now.wait(_SCAN_SECONDS)
            self._scan_now.clear()
            self._refresh_source()

    def _refresh_source(self) -> None:
        with self._lock:
            order, assembly = self._source_order, self._assembly
        if order:
            state = self._scan(order, assembly)
            self._origin.anticipate(state.chosen)
            with self._lock:
                if assembly or state != self._source_state:
                    self._source_state = state
                    self._assembly = None if assembly else self._assembly
                    self._changed()
                # It would keep the trainer from using that version's memory again.
                if self._predictor and describe(self._predictor.version) not in state.held:
                    self._predictor = None

    def _scan(
        self, order: SourceOrder, assembly: tuple[Assembly, dict[str, Part]] | None
    ) -> SourceState:
        kind = FolderSource if order.path else PublishedSource
        source = self._source = self._source if isinstance(self._source, kind) else kind()
        try:
            if assembly and isinstance(source, PublishedSource):
                source.add(*assembly)
            return source.scan(order)
        except Exception as error:
            log.exception("Reading %s failed", order.path or "what was published")
            self.stopped.wait(5)
            return SourceState(order, None, [], Problem("CheckpointInvalid", repr(error)[:500]))
