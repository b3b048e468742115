"""Gives an engine the weights that are staged beside it."""

from collections.abc import Sequence

from weightsync.manifest import TensorSpec
from weightsync.store import Version
from weightsync.torchjobs.receiver import Receiver, remaining
from weightsync.torchjobs.relay.shared_tensors import SharedTensors
from weightsync.torchjobs.update import Handover


class _ByPath:
    def __init__(self, receiver: Receiver) -> None:
        self._engine, self._path = receiver.engine, ""

    def prepare(self, version: Version, tensors: Sequence[TensorSpec]) -> None:
        self._engine.require_local_loads()
        self._path = str(version.checkpoint.folder)

    def load(self, deadline: float) -> None:
        self._engine.load_folder(self._path, remaining(deadline))

    def close(self) -> None:
        pass


def handover_for(receiver: Receiver, bucket_bytes: int) -> Handover:
    if receiver.engine.takes_staged_weights_by == "path":
        return _ByPath(receiver)
    return SharedTensors(receiver.engine, bucket_bytes)
