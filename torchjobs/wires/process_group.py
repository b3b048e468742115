"""SGLang's wire: a torch process group, over NCCL or gloo."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch

from weightsync.engines.sglang import GROUP_NAME
from weightsync.errors import SyncError
from weightsync.torchjobs.wires.store import host_store

_distributed: Any = torch.distributed  # its backends are not typed
_NEVER = timedelta(days=2)  # the parent process keeps the deadlines


class ProcessGroup:
    """Rank 0 of a group. It uses gloo on the CPU, and NCCL on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def form(self, listener: socket.socket, world_size: int, timeout: float) -> None:
        host = listener.getsockname()[0]
        store = host_store(listener, world_size, timeout)
        # SGLang adds the first prefix to the store's keys, and torch the other two.
        for prefix in (GROUP_NAME, f"{GROUP_NAME}/", f"{self._device.type}/"):
            store = _distributed.PrefixStore(prefix, store)
        if self._device.type == "cuda":
            # Both ends connect at the first broadcast.
            options = _distributed.ProcessGroupNCCL.Options()
            options._timeout = _NEVER
            self._group = _distributed.ProcessGroupNCCL(store, 0, world_size, options)
        else:
            gloo = _distributed.ProcessGroupGloo
            options = gloo._Options()
            # Both ends must use one address family, which on a dual-stack host may not be `host`'s.
            interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
            where = {"interface": interface} if interface and ":" in host else {"hostname": host}
            options._devices, options._timeout = [gloo.create_device(**where)], _NEVER
            self._group = gloo(store, 0, world_size, options)

    def broadcast(self, data: torch.Tensor) -> None:
        """On a GPU, this only makes the current stream wait for the broadcast."""
        try:
            self._group.broadcast(data, 0).wait()
        except RuntimeError as error:
            raise SyncError("TransferFailed", f"the broadcast failed: {error}") from error
