"""Asks engines how they are, in the background, and keeps their last answers."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, replace

from weightsync.engines.base import Engine
from weightsync.errors import Problem, SyncError
from weightsync.operator.background import in_background
from weightsync.operator.snapshot import Probe

_HEALTHY_SECONDS, _AILING_SECONDS = 15.0, 1.0


@dataclass
class _Entry:
    probe: Probe
    due: float = 0.0
    pending: Future[Probe] | None = None


class Probes:
    def __init__(self, wake: Callable[[float], None]) -> None:
        self._wake = wake
        self._entries: dict[str, _Entry] = {}

    def read(self, key: str, engine: Engine, *, broadcast: bool) -> Probe:
        entry = self._entries.setdefault(key, _Entry(Probe()))
        if entry.pending and entry.pending.done():
            pending, entry.pending = entry.pending, None
            entry.probe = pending.result()
            interval = _AILING_SECONDS if entry.probe.problem else _HEALTHY_SECONDS
            entry.due = time.monotonic() + interval
            self._wake(interval)
        if entry.pending is None and time.monotonic() >= entry.due:
            last = entry.probe
            entry.pending = in_background(
                lambda: _probe(engine, last, broadcast), lambda: self._wake(0.05)
            )
        return entry.probe

    def outdate(self, key: str) -> Probe:
        """For an engine that is being worked on: answers so far say nothing of after."""
        entry = self._entries.setdefault(key, _Entry(Probe()))
        entry.probe, entry.due, entry.pending = replace(entry.probe, pulse=None), 0.0, None
        return entry.probe

    def keep_only(self, keys: Collection[str]) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if key in keys}


def _probe(engine: Engine, last: Probe, broadcast: bool) -> Probe:
    facts = last.facts
    try:
        if facts is None or (last.problem and last.problem.reason != "EngineAsleep"):
            facts = engine.facts(broadcast=broadcast)
        pulse = engine.pulse()
        asleep = Problem("EngineAsleep", "its engine is asleep, and is left so until it is woken")
        return Probe(facts, pulse, asleep if pulse.sleep_level else None)
    except SyncError as error:
        silent = error.problem.reason in ("EngineStarting", "EngineUnresponsive", "EngineError")
        since = (last.silent_since or time.time()) if silent else None
        return Probe(facts, None, error.problem, since)
