"""One engine's side of an update, and what a job has learned about that engine."""

import time
from dataclasses import dataclass

from weightsync.contract import Evidence, InFlight, Member
from weightsync.engines.base import HALF_LOADED, Engine
from weightsync.engines.blueprint import Blueprint
from weightsync.errors import SyncError
from weightsync.manifest import Manifest
from weightsync.store import Version
from weightsync.torchjobs.placement import Placement, place
from weightsync.torchjobs.readback import Predictor, Verifier


def remaining(deadline: float) -> float:
    return max(1.0, deadline - time.monotonic())


@dataclass(frozen=True)
class Admission:
    """Proof that an engine can take a version, and the means to check that it did."""

    placement: Placement
    predictor: Predictor
    verifier: Verifier
    was_serving: bool


class Receiver:
    def __init__(self, member: Member, engine: Engine) -> None:
        self.member, self.engine = member, engine
        self.proven = False  # its last update, in its present group, went through
        self._model: tuple[Blueprint, Verifier] | None = None
        self._loaded: Manifest | None = None

    def admit(self, version: Version, predictor: Predictor, deadline: float) -> Admission:
        """Does all that can be done without touching the engine."""
        if not self.proven:
            self.engine.require_sound()  # also fails in seconds if the engine is frozen
        self.proven = False
        if self._model is None:
            blueprint = self.engine.blueprint(remaining(deadline))
            self._model = blueprint, Verifier(blueprint.dtype, blueprint.checksum_kind)
        blueprint, verifier = self._model
        placement = place(blueprint, version.manifest, self._loaded)
        verifier.prepare(placement.expectations, predictor)
        pulse = self.engine.pulse()
        return Admission(
            placement, predictor, verifier, not pulse.paused and pulse.label != HALF_LOADED
        )

    def pause(self, in_flight: InFlight, deadline: float) -> None:
        self.engine.pause(in_flight, remaining(deadline))

    def begin(self, deadline: float) -> None:
        self.engine.set_label(HALF_LOADED)
        self.engine.begin(remaining(deadline))

    def complete(self, version: Version, admission: Admission, deadline: float) -> Evidence:
        """Resumes the engine only if its weights pass the read-back."""
        self.engine.finish(remaining(deadline))
        actual = self.engine.checksums(remaining(deadline))
        expectations = admission.placement.expectations
        evidence = admission.verifier.verify(expectations, admission.predictor, actual)
        if evidence != "Checksummed":
            version.checkpoint.require_intact()  # nothing else vouches for the unchecked bytes
        self.engine.set_label(version.name)
        self.engine.resume()
        if (pulse := self.engine.pulse()).paused or pulse.label != version.name:
            raise SyncError("EngineError", f"{self.member.url} did not resume on {version.name}")
        self._loaded, self.proven = version.manifest, True
        return evidence
