"""Patches, which turn one chunk's bytes into another's. native/delta.c has the coding."""

import ctypes
import hashlib
import mmap
import threading

import numpy as np

from weightsync import native
from weightsync.errors import SyncError

CHUNK_BYTES = 1 << 20  # the most that delta.c takes
CHECKSUM_BYTES = 8
MAX_PATCH_BYTES = 1 + CHUNK_BYTES
# A patch's first byte. Undo lists never leave the job that made them.
WHOLE, _DELTA, _UNDO_LIST = b"W", b"D", b"U"

_KEY = hashlib.shake_128(b"weightsync chunk checksum").digest(4096 + 32)
_DENSE = 4  # with more than one word in this many changed, coding takes longer than it saves

Bytes = bytes | bytearray | memoryview


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.sums = ctypes.create_string_buffer(CHUNK_BYTES // 256)
        # Pages that are never written cost nothing.
        self.places = mmap.mmap(-1, 2 * CHUNK_BYTES // _DENSE + 256, mmap.MAP_PRIVATE)
        self.output = mmap.mmap(-1, 2 * CHUNK_BYTES, mmap.MAP_PRIVATE)


_scratch = _Scratch()


def checksum(data: Bytes) -> bytes:
    _require_chunk(data)
    size = _library().block_sums(_address(data), len(data), _KEY, _scratch.sums)
    return hashlib.sha256(_scratch.sums.raw[:size]).digest()[:CHECKSUM_BYTES]


def encode(old: Bytes | None, new: Bytes, dtype: str) -> bytes:
    """The smaller of a delta and the whole."""
    _require_chunk(new)
    if old is not None and len(old) == len(new) and len(new) % 2 == 0:
        words, exponent_shift = len(new) // 2, 10 if dtype == "float16" else 7
        places, output = _address(_scratch.places), _address(_scratch.output)
        if size := _library().encode(
            _address(old), _address(new), words, exponent_shift, places, words // _DENSE, output
        ):
            return _DELTA + _scratch.output[:size]
    return WHOLE + new


def apply(data: memoryview, patch: Bytes, expected: bytes, *, undoable: bool = True) -> bytes:
    """Returns what undoes it. Raises ValueError, with `data` as it was, unless all goes well."""
    _require_chunk(data)
    kind, body = patch[:1], memoryview(patch)[1:]
    if kind == WHOLE and len(body) == len(data) and checksum(body) == expected:
        before = WHOLE + data if undoable else b""
        ctypes.memmove(_address(data), _address(body), len(body))  # which lets go of the GIL
        return before
    if kind == _DELTA and body and data:
        size = _library().apply(
            _address(data), len(data) // 2, _address(body), len(body), _address(_scratch.output)
        )
        before = _UNDO_LIST + _scratch.output[:size]
        if checksum(data) == expected:
            return before
        undo(data, before)
    raise ValueError("a chunk does not match its checksum")


def undo(data: memoryview, before: bytes) -> None:
    if before[:1] == WHOLE:
        data[:] = memoryview(before)[1:]
    else:
        _library().undo(_address(data), _address(before) + 1, len(before) - 1)


def _require_chunk(data: Bytes) -> None:
    if len(data) > CHUNK_BYTES:
        raise ValueError(f"{len(data)} bytes are more than a chunk")


def _address(data: Bytes | mmap.mmap) -> int:
    return int(np.frombuffer(data, np.uint8).__array_interface__["data"][0])


def _library() -> ctypes.CDLL:
    if not (library := native.library()):
        raise SyncError("JobLaunchFailed", "Relay needs an x86-64 or arm64 CPU")
    return library
