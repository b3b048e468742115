"""One update of one group, from the first check to the last resume."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol, TypeVar

from weightsync.contract import Evidence, Outcome, Result, UpdateOrder, UpdateReport
from weightsync.engines.base import Parcel
from weightsync.errors import Problem, SyncError
from weightsync.manifest import TensorSpec
from weightsync.store import Progress, Version, no_progress
from weightsync.torchjobs import shipments, staging
from weightsync.torchjobs.receiver import Admission, Cargo, Receiver, remaining
from weightsync.torchjobs.rehearsal import Rehearsal
from weightsync.torchjobs.sender import Sender
from weightsync.torchjobs.transfer import Problems, Transfer, blame

log = logging.getLogger(__name__)
_Value = TypeVar("_Value")


def for_each(
    receivers: Sequence[Receiver], step: Callable[[Receiver], _Value]
) -> tuple[dict[Receiver, _Value], Problems]:
    """Takes one step on all engines at once."""
    values, problems = {}, {}
    with ThreadPoolExecutor(max(1, len(receivers))) as pool:
        for receiver, future in [(each, pool.submit(step, each)) for each in receivers]:
            try:
                values[receiver] = future.result()
            except SyncError as error:
                problems[receiver] = error.problem
    return values, problems


class Handover(Protocol):
    """Loads whole weights that lie beside the engine, in place of a broadcast."""

    def prepare(self, version: Version, tensors: Sequence[TensorSpec]) -> None: ...

    def load(self, deadline: float) -> None: ...

    def close(self) -> None: ...


class Update:
    """`sender` may be None if nothing is broadcast. `drain` returns once traffic has stopped."""

    def __init__(
        self,
        order: UpdateOrder,
        cargo: Cargo,
        sender: Sender | None,
        receivers: Sequence[Receiver],
        progress: Progress = no_progress,
        drain: Callable[[float], None] = lambda timeout: None,
        handover: Handover | None = None,
    ) -> None:
        self._handover = handover
        self._order, self._cargo, self._receivers, self._drain = order, cargo, receivers, drain
        self._started = time.monotonic()
        self._deadline = self._started + order.timeout
        self._transfer = Transfer(sender, self._deadline, progress) if sender else None
        self._engine = receivers[0].engine  # all are of one kind
        self._rehearsal = None
        if self._transfer and self._engine.hides_errors:  # such an engine has a group of its own
            self._rehearsal = Rehearsal(receivers[0], self._transfer, self._deadline)
        self._admissions: dict[Receiver, Admission] = {}
        self._weights: shipments.Shipment | None = None
        self._pickled = b""
        self._adapter_bytes: list[int] = []  # for each engine that got it by HTTP

    def run(self) -> UpdateReport:
        outcomes, name = self._run(), self._order.version.name
        for receiver, outcome in outcomes.items():
            detail = outcome.problem.message if outcome.problem else outcome.evidence or ""
            log.info("%s on %s: %s %s", name, receiver.member.name, outcome.result, detail)
        return UpdateReport(
            self._order,
            {receiver.member.key: outcome for receiver, outcome in outcomes.items()},
            (self._transfer.bytes if self._transfer else 0) + sum(self._adapter_bytes),
            time.monotonic() - self._started,
            self._transfer.seconds if self._transfer else 0.0,
        )

    def _run(self) -> dict[Receiver, Outcome]:
        receivers, deadline = self._receivers, self._deadline
        self._admissions, problems = for_each(receivers, self._admit)
        if problems or (problems := self._prepare()):
            return {each: _untouched(problems.get(each)) for each in receivers}

        paused_at, admissions = time.monotonic(), self._admissions
        _, problems = for_each(receivers, lambda r: r.pause(self._order, admissions[r], deadline))
        if problems:
            return self._back_out(problems)
        _, problems = for_each(receivers, self._begin)
        if problems:
            return {each: _failed(problems.get(each) or blame(problems)) for each in receivers}
        if self._transfer and self._weights:
            problems = self._transfer.run(receivers, self._weights)

        def complete(receiver: Receiver) -> Outcome:
            return replace(self._complete(receiver), pause_seconds=receiver.resumed_at - paused_at)

        outcomes, later = for_each([each for each in receivers if each not in problems], complete)
        return outcomes | {each: _failed(problem) for each, problem in (problems | later).items()}

    def _admit(self, receiver: Receiver) -> Admission:
        admission = receiver.admit(self._order, self._cargo, self._deadline)
        if self._cargo.adapter and (stager := self._order.stagers.get(receiver.member.key)):
            staging.stage(stager, self._cargo.adapter, remaining(self._deadline))
        return admission

    def _prepare(self) -> Problems:
        """The last of what can be done while the engines serve."""
        whole, adapter = self._cargo.whole, self._cargo.adapter
        sending = {r: a.placement.tensors for r, a in self._admissions.items() if a.placement}
        tensors = sending.get(self._receivers[0], [])
        different = Problem("JoinFailed", "it runs another model than the rest of its group")
        if odd := {receiver: different for receiver, own in sending.items() if own != tensors}:
            return odd
        try:
            if adapter and self._engine.takes_adapters_by == "pickle":
                ranks = sum(receiver.member.world_size for receiver in self._receivers)
                fillers = self._admissions[self._receivers[0]].fillers
                self._pickled = shipments.pickled(adapter, fillers, ranks)
            if whole and self._handover:
                self._handover.prepare(whole, tensors)
            if whole and self._transfer:
                group = self._transfer.group
                self._weights = shipments.of_weights(whole.checkpoint.tensors, tensors, group)
                if self._rehearsal:
                    self._rehearsal.require_possible(self._weights)
                self._transfer.load(self._weights)
            for version in filter(None, (whole, adapter)):
                version.checkpoint.require_intact()
            if not self._engine.can_pause:
                self._drain(remaining(self._deadline))
        except SyncError as error:
            return dict.fromkeys(self._receivers, error.problem)
        return {}

    def _back_out(self, problems: Problems) -> dict[Receiver, Outcome]:
        """No weight has been written, so engines that were serving go on."""
        lost = [each for each in self._receivers if self._admissions[each].dropping]
        serving = [r for r in self._receivers if self._admissions[r].was_serving and r not in lost]
        _, stuck = for_each(serving, lambda each: each.engine.resume())
        # A pause that got no answer may yet take effect.
        stuck |= {r: p for r, p in problems.items() if p.reason == "EngineUnresponsive"}
        stuck |= {each: problems.get(each) or blame(problems) for each in lost}
        return {
            each: _failed(stuck[each]) if each in stuck else _untouched(problems.get(each))
            for each in self._receivers
        }

    def _begin(self, receiver: Receiver) -> None:
        receiver.mark_torn(self._admissions[receiver])
        if self._weights:
            receiver.engine.begin(remaining(self._deadline))
        if self._rehearsal and self._weights:
            self._rehearsal.try_weights(self._weights)

    def _complete(self, receiver: Receiver) -> Outcome:
        """Resumes the engine only if its weights pass the read-back."""
        engine, admission, cargo = receiver.engine, self._admissions[receiver], self._cargo
        evidence: Evidence = "Labelled"
        if cargo.predictor and admission.placement:
            if self._handover:
                self._handover.load(self._deadline)
            else:
                engine.finish(remaining(self._deadline))
            evidence = receiver.verify(cargo.predictor, admission.placement, self._deadline)
            stale = admission.has_lora and receiver.may_hold_adapter and not cargo.adapter
            if self._rehearsal and stale:
                self._rehearsal.clear_adapter(cargo.predictor.version.manifest)
        receiver.may_hold_adapter = cargo.adapter is not None
        if cargo.adapter:
            evidence = "Labelled"  # no checksum covers an adapter
            try:
                self._load_adapter(receiver, cargo.adapter)
            except SyncError as error:
                untouched = admission.was_serving and not (cargo.whole or admission.dropping)
                if error.problem.reason != "VersionRefused" or not untouched:
                    raise
                receiver.resume(admission.pulse.label or "")
                return Outcome("Refused", problem=error.problem)
        engine.flush(remaining(self._deadline))
        labelled = receiver.resume(self._order.version.name).label is not None
        if cargo.adapter and not admission.shapes_checked:
            engine.try_adapter(self._order.adapter_name, remaining(self._deadline))
        return Outcome("Updated", evidence if labelled else "Acknowledged")

    def _load_adapter(self, receiver: Receiver, adapter: Version) -> None:
        config, timeout = adapter.manifest.config, remaining(self._deadline)
        if self._rehearsal:
            self._rehearsal.load_adapter(adapter)
            adapter.checkpoint.require_intact()
            return
        stager = self._order.stagers.get(receiver.member.key)
        # With no job beside it, as in a push, an engine must share this machine's files.
        path = staging.commit(stager, adapter, timeout) if stager else adapter.checkpoint.folder
        name = self._order.adapter_name
        filled = {each.name.split(".")[-3] for each in self._admissions[receiver].fillers}
        parcel = Parcel(
            adapter_config={
                **config,
                "target_modules": sorted({*config["target_modules"], *filled}),
            },
            adapter_name=name,
            path=os.path.abspath(path),
            pickled=self._pickled,
        )
        receiver.engine.receive(parcel, timeout)
        if not (stager or self._pickled):
            adapter.checkpoint.require_intact()
        support = receiver.engine.adapter_support()
        if not (support and name in support.loaded):
            raise SyncError(
                "EngineError", f"{receiver.member.url} does not list the adapter {name}"
            )
        self._adapter_bytes.append(adapter.manifest.nbytes)


def _failed(problem: Problem) -> Outcome:
    return Outcome("Failed", problem=problem)


def _untouched(problem: Problem | None) -> Outcome:
    result: Result = "Refused" if problem and problem.reason == "VersionRefused" else "Untouched"
    return Outcome(result, problem=problem)
