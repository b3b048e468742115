"""The TCPStore at which a group's ranks meet."""

import socket
from datetime import timedelta
from typing import Any

import torch

from weightsync.errors import SyncError


def host_store(listener: socket.socket, world_size: int, timeout: float) -> Any:
    """Returns once every rank has reached the store."""
    host, port = listener.getsockname()[:2]
    try:
        return torch.distributed.TCPStore(  # type: ignore[attr-defined]
            host,
            port,
            world_size,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            master_listen_fd=listener.detach(),
            use_libuv=False,
        )
    except RuntimeError as error:
        raise SyncError(
            "JoinFailed", f"not every engine reached {host} port {port}: {error}"
        ) from error
