"""One update of one group, from the first check to the last resume."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from weightsync.contract import Outcome, Result, UpdateOrder, UpdateReport
from weightsync.errors import Problem, SyncError
from weightsync.manifest import TensorSpec
from weightsync.packing import Bucket, pack
from weightsync.store import Progress, Version, no_progress
from weightsync.torchjobs.readback import Predictor
from weightsync.torchjobs.receiver import Admission, Receiver, remaining
from weightsync.torchjobs.sender import Sender

log = logging.getLogger(__name__)
_Value = TypeVar("_Value")
_Problems = dict[Receiver, Problem]
# How long engines get to notice that the sender is gone. Inside NCCL they may never do.
_GRACE_SECONDS = 5.0


def for_each(
    receivers: Sequence[Receiver], step: Callable[[Receiver], _Value]
) -> tuple[dict[Receiver, _Value], _Problems]:
    """Takes one step on all engines at once."""
    values, problems = {}, {}
    with ThreadPoolExecutor(max(1, len(receivers))) as pool:
        for receiver, future in [(each, pool.submit(step, each)) for each in receivers]:
            try:
                values[receiver] = future.result()
            except SyncError as error:
                problems[receiver] = error.problem
    return values, problems


class Update:
    def __init__(
        self,
        order: UpdateOrder,
        version: Version,
        predictor: Predictor,
        sender: Sender,
        receivers: Sequence[Receiver],
        progress: Progress = no_progress,
    ) -> None:
        self._order, self._version, self._predictor = order, version, predictor
        self._sender, self._receivers, self._progress = sender, receivers, progress
        self._started = time.monotonic()
        self._deadline = self._started + order.timeout
        self._buckets: list[Bucket] = []
        self._bytes = self._total = 0
        self._transfer_seconds = 0.0

    def run(self) -> UpdateReport:
        outcomes = self._run()
        for receiver, outcome in outcomes.items():
            detail = outcome.problem.message if outcome.problem else outcome.evidence or ""
            log.info(
                "%s on %s: %s %s", self._version.name, receiver.member.name, outcome.result, detail
            )
        return UpdateReport(
            self._order,
            {receiver.member.key: outcome for receiver, outcome in outcomes.items()},
            self._bytes,
            time.monotonic() - self._started,
            self._transfer_seconds,
        )

    def _run(self) -> dict[Receiver, Outcome]:
        admissions, problems = for_each(
            self._receivers, lambda each: each.admit(self._version, self._predictor, self._deadline)
        )
        if problems or (problems := self._load_sender(admissions)):
            return {each: _untouched(problems.get(each)) for each in self._receivers}

        paused_at = time.monotonic()
        _, problems = for_each(
            self._receivers, lambda each: each.pause(self._order.in_flight, self._deadline)
        )
        if problems:
            return self._back_out(admissions, problems)

        _, problems = for_each(self._receivers, lambda each: each.begin(self._deadline))
        if problems:
            return {
                each: _failed(problems.get(each) or _blame(problems)) for each in self._receivers
            }
        problems = self._transfer(admissions[self._receivers[0]].placement.tensors)

        def complete(receiver: Receiver) -> Outcome:
            evidence = receiver.complete(self._version, admissions[receiver], self._deadline)
            return Outcome("Updated", evidence, pause_seconds=time.monotonic() - paused_at)

        whole = [receiver for receiver in self._receivers if receiver not in problems]
        outcomes, later = for_each(whole, complete)
        return outcomes | {each: _failed(problem) for each, problem in (problems | later).items()}

    def _load_sender(self, admissions: dict[Receiver, Admission]) -> _Problems:
        tensors = admissions[self._receivers[0]].placement.tensors
        different = Problem("JoinFailed", "it runs another model than the rest of its group")
        if odd := {r: different for r, a in admissions.items() if a.placement.tensors != tensors}:
            return odd
        self._buckets = buckets = pack(
            tensors, self._sender.order.packing, self._sender.order.bucket_bytes
        )
        self._total = sum(bucket[-1].end for bucket in buckets)
        try:
            self._sender.load(self._version.checkpoint.tensors, buckets, self._deadline)
            self._version.checkpoint.require_intact()
        except SyncError as error:
            return dict.fromkeys(self._receivers, error.problem)
        return {}

    def _back_out(
        self, admissions: dict[Receiver, Admission], problems: _Problems
    ) -> dict[Receiver, Outcome]:
        """No weight has been written, so engines that were serving go on."""
        serving = [receiver for receiver in self._receivers if admissions[receiver].was_serving]
        _, stuck = for_each(serving, lambda each: each.engine.resume())
        # A pause that got no answer may yet take effect.
        stuck |= {r: p for r, p in problems.items() if p.reason == "EngineUnresponsive"}
        return {
            each: _failed(stuck[each]) if each in stuck else _untouched(problems.get(each))
            for each in self._receivers
        }

    def _transfer(self, tensors: list[TensorSpec]) -> _Problems:
        started = time.monotonic()
        causes: list[Problem] = []  # the first is the root of the rest
        received: set[Receiver] = set()

        def receive(receiver: Receiver) -> None:
            try:
                receiver.engine.receive(tensors, self._buckets, remaining(self._deadline))
            except SyncError as error:
                causes.append(_blame({receiver: error.problem}))
                self._sender.kill()  # the others would wait for this engine for ever
            else:
                received.add(receiver)

        threads = [
            threading.Thread(target=receive, args=(r,), daemon=True) for r in self._receivers
        ]
        for thread in threads:
            thread.start()
        patience = self._deadline
        try:
            self._sender.send(self._deadline, self._on_sent)
        except SyncError as error:
            own = error.problem.reason == "CheckpointChanged" or not causes
            causes.insert(0 if own else len(causes), error.problem)
            patience = time.monotonic() + _GRACE_SECONDS
        for thread in threads:
            thread.join(max(0.0, patience - time.monotonic()))
        self._transfer_seconds = time.monotonic() - started
        if not (unfinished := [each for each in self._receivers if each not in received]):
            return {}
        self._sender.kill()
        cause = (
            causes[0] if causes else Problem("TransferFailed", "the engine did not load in time")
        )
        return dict.fromkeys(unfinished, cause)

    def _on_sent(self, nbytes: int) -> None:
        self._bytes += nbytes
        self._progress(self._bytes, self._total)


def _blame(problems: _Problems) -> Problem:
    receiver, problem = next(iter(problems.items()))
    return Problem("TransferFailed", f"{receiver.member.name} broke the update: {problem.message}")


def _failed(problem: Problem) -> Outcome:
    return Outcome("Failed", problem=problem)


def _untouched(problem: Problem | None) -> Outcome:
    result: Result = "Refused" if problem and problem.reason == "VersionRefused" else "Untouched"
    return Outcome(result, problem=problem)
