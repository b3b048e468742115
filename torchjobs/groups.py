"""A group's life inside a job: it forms, takes updates one at a time, and closes."""

import dataclasses
import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from weightsync.contract import GroupOrder, GroupState, Outcome, UpdateOrder, UpdateReport
from weightsync.errors import Problem, SyncError
from weightsync.torchjobs.receiver import Cargo, Receiver
from weightsync.torchjobs.sender import Sender
from weightsync.torchjobs.update import Update, for_each

log = logging.getLogger(__name__)
_Work = tuple[UpdateOrder, Cargo]
_DRAIN_SECONDS = 60.0


class Group:
    """Callers hold `lock`, which is the job's. `changed` is called under it."""

    def __init__(
        self,
        order: GroupOrder,
        receivers: list[Receiver],
        changed: Callable[[], None],
        lock: threading.Condition,
    ) -> None:
        self.state = GroupState(order, "Starting")
        self.closed = False
        self._receivers, self._changed, self._lock = receivers, changed, lock
        self._work: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self._sender: Sender | None = None
        for receiver in receivers:
            receiver.proven = False
        threading.Thread(target=self._live, daemon=True).start()

    def update(self, order: UpdateOrder, cargo: Cargo) -> None:
        self._require(self.state.phase == "Ready")
        self._set(phase="Updating", running=order)
        self._work.put((order, cargo))

    def drained(self) -> None:
        if self.state.drain:
            self._set(drain="Done")

    def _await_drain(self, timeout: float) -> None:
        with self._lock:
            self._set(drain="Asked")
            if not self._lock.wait_for(
                lambda: self.state.drain == "Done", min(timeout, _DRAIN_SECONDS)
            ):
                self._set(drain=None)
                raise SyncError("UpdateInterrupted", "the operator did not drain the pod in time")

    def close(self) -> None:
        self._require(self.state.phase != "Updating")
        self._set(phase="Closing")
        self._work.put(None)
        if self._sender:
            self._sender.kill()

    def _require(self, allowed: bool) -> None:
        if not allowed:
            raise SyncError("CommandRefused", f"the group is {self.state.phase}")

    def _set(self, **changes: Any) -> None:
        with self._lock:
            if self.state.phase != "Closing":
                self.state = dataclasses.replace(self.state, **changes)
                self._changed()

    def _live(self) -> None:
        joined = False
        try:
            self._sender = sender = Sender(self.state.order)
            sender.wait_until_listening()
            self._set(phase="Listening")
            if self.state.phase == "Listening":
                sender.wait_until_formed()
                joined = True
                self._set(phase="Ready")
                self._serve(sender)
        except SyncError as error:
            self._set(phase="Broken", problem=error.problem)
        except OSError as error:
            self._set(phase="Broken", problem=Problem("SenderFailed", f"no sender: {error}"))
        if self._sender:
            self._sender.close()
        with self._lock:  # the operator reads what happened before it closes the group
            self._lock.wait_for(lambda: self.state.phase == "Closing")
        if joined:
            for_each(self._receivers, lambda receiver: receiver.engine.leave())
        with self._lock:
            self.closed = True
            self._changed()

    def _serve(self, sender: Sender) -> None:
        while self.state.phase in ("Ready", "Updating"):
            with suppress(queue.Empty):
                self._run(sender, self._work.get(timeout=1))
            with self._lock:
                if self.state.phase == "Ready" and not sender.alive:
                    raise SyncError("SenderFailed", "the sender ended while it was idle")

    def _run(self, sender: Sender, work: _Work | None) -> None:
        if work is None:
            return
        try:
            report = Update(*work, sender, self._receivers, drain=self._await_drain).run()
        except Exception as error:
            log.exception("The update crashed")
            sender.kill()
            unknown = Outcome(
                "Failed", problem=Problem("SenderFailed", f"the job failed: {error!r}")
            )
            report = UpdateReport(work[0], {each.member.key: unknown for each in self._receivers})
        self._set(
            phase="Ready" if sender.alive else "Broken", running=None, last=report, drain=None
        )
