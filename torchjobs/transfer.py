"""Runs the sender's broadcasts and the engines' receiving calls side by side."""

import threading
import time
from collections.abc import Sequence

from weightsync.errors import Problem, SyncError
from weightsync.store import Progress
from weightsync.torchjobs.receiver import Receiver, remaining
from weightsync.torchjobs.sender import Sender
from weightsync.torchjobs.shipments import Shipment

Problems = dict[Receiver, Problem]
# How long engines get to notice that the sender is gone. Inside NCCL they may never do.
_GRACE_SECONDS = 5.0


class Transfer:
    def __init__(self, sender: Sender, deadline: float, progress: Progress) -> None:
        self.group, self.bytes, self.seconds = sender.order, 0, 0.0
        self._sender, self._deadline, self._progress = sender, deadline, progress
        self._loaded: Shipment | None = None

    def load(self, shipment: Shipment) -> None:
        parcel = shipment.parcel
        self._sender.load(
            shipment.stored, parcel.buckets, self._deadline, request_each=not parcel.adapter_config
        )
        self._loaded = shipment

    def run_for(self, receiver: Receiver, shipment: Shipment) -> None:
        """For a group of one."""
        for problem in self.run([receiver], shipment).values():
            raise SyncError(problem.reason, problem.message)

    def run(self, receivers: Sequence[Receiver], shipment: Shipment) -> Problems:
        try:
            if self._loaded is not shipment:
                self.load(shipment)
        except SyncError as error:
            return dict.fromkeys(receivers, error.problem)
        started, before = time.monotonic(), self.bytes
        causes: list[Problem] = []  # the first is the root of the rest
        received: set[Receiver] = set()

        def receive(receiver: Receiver) -> None:
            try:
                receiver.engine.receive(shipment.parcel, remaining(self._deadline))
            except SyncError as error:
                causes.append(blame({receiver: error.problem}))
                self._sender.kill()  # the others would wait for this engine for ever
            else:
                received.add(receiver)

        def on_sent(nbytes: int) -> None:
            self.bytes += nbytes
            self._progress(self.bytes - before, total)

        total, patience, sent = shipment.nbytes, self._deadline, True
        threads = [threading.Thread(target=receive, args=(r,), daemon=True) for r in receivers]
        for thread in threads:
            thread.start()
        try:
            self._sender.send(self._deadline, on_sent)
        except SyncError as error:
            own = error.problem.reason == "CheckpointChanged" or not causes
            causes.insert(0 if own else len(causes), error.problem)
            patience, sent = time.monotonic() + _GRACE_SECONDS, False
        for thread in threads:
            thread.join(max(0.0, patience - time.monotonic()))
        self.seconds += time.monotonic() - started
        unfinished = [
            each
            for each in receivers
            if each not in received or (each.engine.hides_errors and not sent)
        ]
        if unfinished:
            self._sender.kill()
        late = Problem("TransferFailed", "the engine did not load in time")
        return dict.fromkeys(unfinished, causes[0] if causes else late)


def blame(problems: Problems) -> Problem:
    receiver, problem = next(iter(problems.items()))
    return Problem("TransferFailed", f"{receiver.member.name} broke the update: {problem.message}")
