"""Carries out a rollout job's orders: stages a version while the engine serves, then loads it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightsync.contract import Outcome, RelayOrder, RelayState, UpdateReport, VersionInfo
from weightsync.engines import DRIVERS
from weightsync.errors import Problem, SyncError
from weightsync.store import Version
from weightsync.torchjobs.readback import Predictor
from weightsync.torchjobs.receiver import Cargo, Receiver
from weightsync.torchjobs.relay.depot import Depot
from weightsync.torchjobs.relay.fetch import Fetch
from weightsync.torchjobs.relay.handover import handover_for
from weightsync.torchjobs.update import Update

log = logging.getLogger(__name__)


class Agent:
    """Callers hold `lock`, which is the job's. `changed` is called under it."""

    def __init__(
        self, changed: Callable[[], None], lock: threading.Condition, stopped: threading.Event
    ) -> None:
        self.state, self.depot = RelayState(), Depot()
        self._changed, self._lock, self._stopped = changed, lock, stopped
        self._receiver: Receiver | None = None
        self._served: set[str] = set()  # stamps, of what the engine last took
        self._refused: set[str] = set()

    def start(self, order: RelayOrder) -> None:
        if self.state.getting or order.engine not in DRIVERS:
            raise SyncError("CommandRefused", "an update is running, or the engine is unknown")
        self.depot.expect(order.update.attempt, [each.stamp for each in order.versions])
        self._set(**{"running" if order.load else "stocking": order.update})
        threading.Thread(target=self._live, args=(order,), daemon=True).start()

    def _set(self, **changes: Any) -> None:
        with self._lock:
            self.state = replace(self.state, **changes)
            self._changed()

    def _live(self, order: RelayOrder) -> None:
        with suppress(OSError):  # if memory runs out after all, the engine is the one to spare
            Path("/proc/self/oom_score_adj").write_text("1000")
        update = order.update
        try:
            report = self._run(order)
        except Exception as error:
            log.exception("The update crashed")
            problem = Problem("StagingFailed", f"the job failed: {error!r}"[:1000])
            outcome = Outcome("Failed" if self.state.loading else "Untouched", problem=problem)
            report = UpdateReport(update, {order.member.key: outcome})
        self.depot.expect(update.attempt, ())
        self.depot.keep_only(self._worth_keeping(order, self.depot.held))
        held, bases = self.depot.held, self.state.bases
        bases = bases | ({update.version.stamp: order.beneath} if order.beneath else {})
        bases = {each.stamp: bases[each.stamp] for each in held if each.stamp in bases}
        self._set(running=None, stocking=None, loading=False, last=report, held=held, bases=bases)

    def _run(self, order: RelayOrder) -> UpdateReport:
        update, started = order.update, time.monotonic()
        deadline, key = started + update.timeout, order.member.key
        fetches = {
            info: Fetch(info, update.attempt, order.routes, deadline, self._stopped)
            for info in order.versions
        }
        try:
            staged = {info: self._stage(order, info, fetch) for info, fetch in fetches.items()}
        except SyncError as error:
            log.warning("%s is not staged: %s", update.version.name, error)
            if error.problem.reason == "InsufficientMemory":
                self.depot.drop_unfinished()
            staged, outcomes = {}, {key: Outcome("Untouched", problem=error.problem)}
        else:
            outcomes = {}
        staging_seconds = time.monotonic() - started
        if staged and order.load:
            outcomes = self._load(order, staged)
        nbytes = sum(fetch.bytes for fetch in fetches.values())
        return UpdateReport(update, outcomes, nbytes, time.monotonic() - started, staging_seconds)

    def _stage(self, order: RelayOrder, info: VersionInfo, fetch: Fetch) -> Version:
        index = self.depot.known_index(info.stamp) or fetch.index()
        if missing := self.depot.begin(info, index, order.staging_dir):
            fetch.chunks(self.depot, index, missing)
        return self.depot.finish()

    def _load(self, order: RelayOrder, staged: dict[VersionInfo, Version]) -> dict[str, Outcome]:
        update, member = order.update, order.member
        with self._lock:
            if self._stopped.is_set():
                return {}
            self._set(loading=True, held=self.depot.held)
        if not self._receiver or self._receiver.member != member:
            self._receiver = Receiver(member, DRIVERS[order.engine](member.url, member.api_key))
        whole = Predictor(staged[update.whole]) if update.whole else None
        cargo = Cargo(whole, staged[update.version] if update.version.adapter else None)
        with closing(handover_for(self._receiver, order.bucket_bytes)) as handover:
            outcomes = (
                Update(update, cargo, None, [self._receiver], handover=handover).run().outcomes
            )
        self._refused &= {each.stamp for each in self.depot.held if each != update.version}
        if outcomes[member.key].result == "Refused":
            self._refused.add(update.version.stamp)
        if outcomes[member.key].result == "Updated":
            self._served = {each.stamp for each in (update.version, order.beneath) if each}
        return outcomes

    def _worth_keeping(self, order: RelayOrder, held: list[VersionInfo]) -> set[str]:
        """A refused version stays for other pods until the next, and takes no good one's place."""
        good = [each for each in held if each.stamp not in self._refused]
        adapters, wholes = ([e.stamp for e in good if e.adapter == kind] for kind in (True, False))
        newest = [each.stamp for each in held[-1:]]
        retained = [*adapters[-order.retain :], *wholes[-order.retain :]]
        return {*retained, *newest, *self._served, *order.keep}
