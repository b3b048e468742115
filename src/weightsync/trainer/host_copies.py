"""Copies floats within host memory, and looks for NaN and Inf in the same pass.

With torch's own operations, that look takes half as long again as the copy.
"""

import ctypes
import os
from array import array
from concurrent.futures import ThreadPoolExecutor

import torch

from weightsync import native

_BLOCK_BYTES, _BYTES_PER_THREAD, _MAX_THREADS = 1 << 20, 4 << 20, 16
_EXPONENTS = {torch.bfloat16: 0x7F807F80, torch.float16: 0x7C007C00, torch.float32: 0x7F800000}
_FIELDS = 5  # of `struct block` in copy.c, whose last is the result


class HostCopies:
    def __init__(self, memory: torch.Tensor) -> None:
        self.non_finite: set[str] = set()
        self._address, self._library = memory.data_ptr(), native.library()
        self._blocks, self._nbytes = array("Q"), 0
        self._sources: list[tuple[str, torch.Tensor]] = []  # one for each block

    def can_take(self, source: torch.Tensor) -> bool:
        plain = source.is_cpu and source.is_contiguous() and not source.is_neg()
        return plain and source.dtype in _EXPONENTS and self._library is not None

    def add(self, name: str, source: torch.Tensor, offset: int) -> None:
        target, address, size = self._address + offset, source.data_ptr(), source.nbytes
        for at in range(0, size, _BLOCK_BYTES):
            words = min(_BLOCK_BYTES, size - at) // 2
            self._blocks.extend((target + at, address + at, words, _EXPONENTS[source.dtype], 0))
            self._sources.append((name, source))
        self._nbytes += size

    def run(self) -> None:
        if not (self._library and self._sources):
            return
        threads = min(self._nbytes // _BYTES_PER_THREAD, len(os.sched_getaffinity(0)), _MAX_THREADS)
        arguments = (self._blocks.buffer_info()[0], len(self._sources), (ctypes.c_uint64 * 1)())
        with ThreadPoolExecutor(max(1, threads)) as pool:
            for _ in range(threads - 1):
                pool.submit(self._library.copy_blocks, *arguments)
            self._library.copy_blocks(*arguments)
        results = zip(self._sources, self._blocks[_FIELDS - 1 :: _FIELDS], strict=True)
        self.non_finite |= {name for (name, _), found in results if found}
        self._blocks, self._nbytes, self._sources = array("Q"), 0, []
