"""The C library that setup.py builds. Its functions release the GIL."""

import ctypes
import functools
import os
import pkgutil
import platform
from pathlib import Path

_AVX2_LEVEL = {"avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe"}
_ADDRESS, _NUMBER = ctypes.c_void_p, ctypes.c_int64
_ARGUMENTS = {
    "copy_blocks": (_ADDRESS, _NUMBER, _ADDRESS),
    "block_sums": (_ADDRESS, _NUMBER, _ADDRESS, _ADDRESS),
    "encode": (_ADDRESS, _ADDRESS, _NUMBER, _NUMBER, _ADDRESS, _NUMBER, _ADDRESS),
    "apply": (_ADDRESS, _NUMBER, _ADDRESS, _NUMBER, _ADDRESS),
    "undo": (_ADDRESS, _ADDRESS, _NUMBER),
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """None on a CPU that it is not built for."""
    if (name := platform.machine()) not in ("x86_64", "aarch64"):
        return None
    has_avx2 = _AVX2_LEVEL.issubset(Path("/proc/cpuinfo").read_text()[:8192].split())
    return load(f"{name}-avx2" if has_avx2 else name)


def load(name: str) -> ctypes.CDLL:
    """By way of memory, since a job's code lies in an archive."""
    descriptor = os.memfd_create("weightsync-native")  # never closed: the loader goes by its path
    os.write(descriptor, pkgutil.get_data(__name__, f"{name}.so") or b"")
    loaded = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    for function, arguments in _ARGUMENTS.items():
        getattr(loaded, function).argtypes = arguments
        getattr(loaded, function).restype = _NUMBER
    return loaded
