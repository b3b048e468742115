"""A level-triggered work queue: one pass per key at a time, however many events ask for one."""

import logging
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)
Key = tuple[str, str]  # namespace and name
_LONGEST_BACKOFF_SECONDS = 30.0


class WorkQueue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Key, float] = {}
        self._running: dict[Key, float] = {}
        self._failures: dict[Key, int] = {}

    def start(self, work: Callable[[Key], float | None], workers: int) -> None:
        """`work` returns the seconds until it wants another pass, or None."""
        for _ in range(workers):
            threading.Thread(target=self._serve, args=(work,), daemon=True).start()

    def add(self, key: Key, delay: float = 0.0) -> None:
        with self._changed:
            due = time.monotonic() + delay
            self._due[key] = min(due, self._due.get(key, due))
            self._changed.notify()

    def depth(self) -> int:
        with self._changed:
            return sum(due <= time.monotonic() for due in self._due.values())

    def longest_pass(self) -> float:
        with self._changed:
            return time.monotonic() - min(self._running.values(), default=time.monotonic())

    def _take(self) -> Key:
        with self._changed:
            while True:
                waiting = [(due, key) for key, due in self._due.items() if key not in self._running]
                due, key = min(waiting, default=(time.monotonic() + 60, None))
                if key and due <= time.monotonic():
                    del self._due[key]
                    self._running[key] = time.monotonic()
                    self._changed.notify()  # someone else now minds the next that is due
                    return key
                self._changed.wait(due - time.monotonic())

    def _serve(self, work: Callable[[Key], float | None]) -> None:
        while True:
            key = self._take()
            try:
                delay = work(key)
                self._failures.pop(key, None)
            except Exception:
                log.exception("%s/%s: the pass failed", *key)
                self._failures[key] = failures = self._failures.get(key, 0) + 1
                delay = min(_LONGEST_BACKOFF_SECONDS, 0.25 * 2 ** min(failures, 10))
            with self._changed:
                del self._running[key]
                if delay is not None:
                    self.add(key, delay)
                self._changed.notify()
