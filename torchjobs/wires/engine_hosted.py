"""ms-swift's wire: raw NCCL, with the engine hosting the store and the sender as last rank."""

import pickletools
from datetime import timedelta
from typing import TypeVar

import torch

from weightsync.errors import SyncError
from weightsync.torchjobs.wires.raw_nccl import ID_KEY, RawNccl

_Value = TypeVar("_Value", bytes, str)
_NEVER = timedelta(days=2)  # the parent process keeps the deadlines


class EngineHosted(RawNccl):
    def dial(self, host: str, port: int, world_size: int, timeout: float) -> None:
        self._world_size, self._barriers = world_size, 0
        try:
            self._store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
                host, port, world_size, timeout=timedelta(seconds=timeout), use_libuv=False
            )
            unique_id = _last_value(self._store.get(ID_KEY), bytes)
        except RuntimeError as error:
            message = f"the engine opened no group at {host} port {port}: {error}"
            raise SyncError("JoinFailed", message) from error
        self._store.set_timeout(_NEVER)
        self._join(unique_id, world_size - 1, world_size)

    def barrier(self) -> None:
        """Workers wait here after each request, before they load what it brought."""
        self._barriers += 1
        try:
            name = _last_value(self._store.get(f"broadcast_from/0/{self._barriers}"), str)
            self._store.set(f"arrival_{name}_{self._rank}", b"1")
            self._store.wait([f"arrival_{name}_{rank}" for rank in range(self._world_size)])
            self._store.set(f"departure_{name}_{self._rank}", b"1")
        except RuntimeError as error:
            raise SyncError("TransferFailed", f"the engine left its group: {error}") from error


def _last_value(pickled: bytes, kind: type[_Value]) -> _Value:
    """The last value of that type in a pickle, which is read and never run."""
    try:
        return [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, kind)][-1]
    except (IndexError, ValueError) as error:
        raise SyncError("TransferFailed", "the engine's store is not ms-swift's") from error
