"""The few NCCL calls that a sender needs, through ctypes."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p

from weightsync.errors import SyncError

_UINT8, _FLOAT32, _SUM = 1, 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_SIGNATURES = {
    "ncclGetUniqueId": [POINTER(_UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclBroadcast": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclCommAbort": [c_void_p],
}


class Nccl:
    """One communicator. Import torch first: that loads the copy of NCCL which it ships with."""

    def __init__(self) -> None:
        name = os.environ.get("WEIGHTSYNC_NCCL_LIBRARY", "libnccl.so.2")
        try:
            self._library = ctypes.CDLL(name)
        except OSError as error:
            message = f"cannot load NCCL ({error}); WEIGHTSYNC_NCCL_LIBRARY can name its path"
            raise SyncError("SenderFailed", message) from error
        for function, arguments in _SIGNATURES.items():
            getattr(self._library, function).argtypes = arguments
        self._library.ncclGetErrorString.restype = c_char_p
        self._communicator = c_void_p()

    def unique_id(self) -> bytes:
        unique_id = _UniqueId()
        self._call("ncclGetUniqueId", ctypes.byref(unique_id))
        return bytes(unique_id)

    def join(self, unique_id: bytes, rank: int, world_size: int) -> None:
        structure = _UniqueId.from_buffer_copy(unique_id)
        self._call(
            "ncclCommInitRank", ctypes.byref(self._communicator), world_size, structure, rank
        )

    def sum_one_float(self, address: int, stream: int) -> None:
        self._call("ncclAllReduce", address, address, 1, _FLOAT32, _SUM, self._communicator, stream)

    def broadcast(self, address: int, nbytes: int, root: int, stream: int) -> None:
        self._call(
            "ncclBroadcast", address, address, nbytes, _UINT8, root, self._communicator, stream
        )

    def abort(self) -> None:
        self._call("ncclCommAbort", self._communicator)

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            detail = self._library.ncclGetErrorString(code).decode()
            raise SyncError("TransferFailed", f"{function} failed: {detail}")
