"""vLLM's wire: a raw NCCL communicator whose id is handed out through a TCPStore."""

import pickle
import socket

import torch

from weightsync.torchjobs.wires.libnccl import Nccl
from weightsync.torchjobs.wires.store import host_store

ID_KEY = "broadcast_from/0/0"


def pickled_id(unique_id: bytes) -> bytes:
    """What pickle makes of vLLM's ncclUniqueId structure, written without importing vLLM."""
    return b"".join(
        (
            pickle.PROTO + b"\x03",
            pickle.GLOBAL + b"_ctypes\n_unpickle\n",
            pickle.GLOBAL + b"vllm.distributed.device_communicators.pynccl_wrapper\nncclUniqueId\n",
            pickle.EMPTY_DICT + pickle.SHORT_BINBYTES + bytes([len(unique_id)]) + unique_id,
            pickle.TUPLE2 + pickle.TUPLE2 + pickle.REDUCE + pickle.STOP,
        )
    )


class RawNccl:
    """The root of a group's broadcasts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._nccl = Nccl()

    def form(self, listener: socket.socket, world_size: int, timeout: float) -> None:
        # The id is given out only once every rank has reached the store. If one never comes, the
        # others wait there, where our exit frees them, and not inside NCCL, where nothing does.
        unique_id = self._nccl.unique_id()
        self._store = host_store(listener, world_size, timeout)
        self._store.set(ID_KEY, pickled_id(unique_id))
        self._join(unique_id, 0, world_size)

    def _join(self, unique_id: bytes, rank: int, world_size: int) -> None:
        self._rank = rank
        self._nccl.join(unique_id, rank, world_size)
        # vLLM warms every new communicator up, and would wait for us for ever.
        one = torch.zeros(1, dtype=torch.float32, device=self._device)
        self._nccl.sum_one_float(one.data_ptr(), self._stream())
        one.item()

    def broadcast(self, data: torch.Tensor) -> None:
        """On a GPU, this only queues the broadcast on the current stream."""
        self._nccl.broadcast(data.data_ptr(), data.nbytes, self._rank, self._stream())

    def _stream(self) -> int:
        return torch.cuda.current_stream().cuda_stream if self._device.type == "cuda" else 0
