"""One engine's side of an update, and what a job has learned about that engine."""

import time
from dataclasses import dataclass

from weightsync.contract import Evidence, Member, UpdateOrder
from weightsync.engines.base import ADAPTER_HALF_LOADED, HALF_LOADED, Engine, Pulse
from weightsync.engines.blueprint import Blueprint
from weightsync.errors import SyncError
from weightsync.manifest import Manifest, TensorSpec
from weightsync.store import Version
from weightsync.torchjobs.adapter_fit import fillers, require_fit
from weightsync.torchjobs.placement import Placement, place
from weightsync.torchjobs.readback import Predictor, Verifier


def remaining(deadline: float) -> float:
    return max(1.0, deadline - time.monotonic())


@dataclass(frozen=True)
class Cargo:
    """What one update loads: whole weights, an adapter, or both."""

    predictor: Predictor | None
    adapter: Version | None = None

    @property
    def whole(self) -> Version | None:
        return self.predictor.version if self.predictor else None


@dataclass(frozen=True)
class Admission:
    """Proof that an engine can take a cargo."""

    placement: Placement | None  # of the whole weights
    pulse: Pulse
    has_lora: bool
    dropping: list[str]  # adapters to unload
    fillers: list[TensorSpec]  # zeros that the engine needs beside the adapter
    shapes_checked: bool  # the adapter's

    @property
    def was_serving(self) -> bool:
        return not (self.pulse.paused or self.pulse.torn)


class Receiver:
    def __init__(self, member: Member, engine: Engine) -> None:
        self.member, self.engine = member, engine
        self.proven = False  # its last update, in its present group, went through
        self.may_hold_adapter, self.resumed_at = True, 0.0
        self.rehearsed: set[frozenset[TensorSpec]] = set()
        self._model: tuple[Blueprint, Verifier] | None = None
        self._loaded: Manifest | None = None

    def admit(self, order: UpdateOrder, cargo: Cargo, deadline: float) -> Admission:
        """Does all that can be done without touching the engine."""
        if not self.proven:
            self.engine.require_sound()  # also fails in seconds if the engine is frozen
        self.proven = False
        pulse = self.engine.pulse()
        if pulse.sleep_level:  # reading its weights would crash it, let alone writing them
            raise SyncError("EngineAsleep", f"{self.member.url} is asleep: call its /wake_up")
        if self._model is None:
            blueprint = self.engine.blueprint(remaining(deadline))
            self._model = blueprint, Verifier(blueprint.dtype, blueprint.checksum_kind)
        blueprint, verifier = self._model
        placement, base, support = None, self._loaded, self.engine.adapter_support()
        if cargo.predictor:
            base = cargo.predictor.version.manifest
            placement = place(blueprint, base, self._loaded)
            verifier.prepare(placement.expectations, cargo.predictor)
        elif pulse.label == HALF_LOADED:
            raise SyncError("VersionRefused", "its weights are half loaded, so it needs whole ones")
        zeros: list[TensorSpec] = []
        names = {order.adapter_name, *order.old_adapter_names}
        if cargo.adapter:
            if support is None:
                message = f"it takes no adapters: start {self.engine.product} with"
                raise SyncError("VersionRefused", f"{message} {self.engine.lora_flags}")
            require_fit(blueprint, support, cargo.adapter.manifest, base)
            zeros = fillers(blueprint, cargo.adapter.manifest, base) if support.fuses else []
            names -= {order.adapter_name} if support.swaps_in_place else set()
        dropping = sorted(names.intersection(support.loaded)) if support else []
        return Admission(placement, pulse, support is not None, dropping, zeros, base is not None)

    def pause(self, order: UpdateOrder, admission: Admission, deadline: float) -> None:
        if admission.dropping:
            self.mark_torn(admission)
        self.engine.pause(order.in_flight, remaining(deadline), admission.dropping)

    def mark_torn(self, admission: Admission) -> None:
        self.engine.set_label(HALF_LOADED if admission.placement else ADAPTER_HALF_LOADED)

    def verify(self, predictor: Predictor, placement: Placement, deadline: float) -> Evidence:
        assert self._model
        verifier = self._model[1]
        evidence: Evidence = "Labelled"
        if verifier.kind != "none":
            actual = self.engine.checksums(remaining(deadline))
            evidence = verifier.verify(placement.expectations, predictor, actual)
        if evidence != "Checksummed":  # nothing else vouches for the unchecked bytes
            predictor.version.checkpoint.require_intact()
        self._loaded = predictor.version.manifest
        return evidence

    def resume(self, label: str) -> Pulse:
        self.engine.set_label(label)
        self.engine.resume()
        self.resumed_at = time.monotonic()
        if (pulse := self.engine.pulse()).paused or pulse.label not in (label, None):
            raise SyncError("EngineError", f"{self.member.url} did not resume on {label}")
        self.proven = True
        return pulse
