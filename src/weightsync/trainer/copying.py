"""The one thing that a trainer waits for: copying its tensors into a buffer."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from weightsync.errors import SyncError, some_of
from weightsync.manifest import ITEM_SIZES
from weightsync.trainer.buffers import Buffer
from weightsync.trainer.weights import Item

_BLOCK_BYTES = 4 << 20  # checked while it is still in the CPU's cache
_CASTABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_NEVER_CAST = re.compile(r"(e_score_correction_bias|expert_bias|_scale|_scale_inv|\.scales)$")
_ROUTER = re.compile(r"\.(gate|router)\.weight$")


class Copier:
    def __init__(self, buffer: Buffer, dtype: torch.dtype | None, *, check: bool) -> None:
        self.rows: list[list[Any]] = []  # the table's tensors
        self._buffer, self._dtype, self._check = buffer, dtype, check
        self._main_dtype: torch.dtype | None = None
        self._undecided: list[Item] = []
        self._rows_of: dict[object, list[Any]] = {}
        self._devices: set[torch.device] = set()
        # By device: sums that are finite if all elements are, and what they are sums of.
        self._sums: dict[torch.device, list[tuple[torch.Tensor, str, torch.Tensor]]]
        self._sums = defaultdict(list)

    def add(self, item: Item) -> None:
        """`dtype` applies to the model's bulk. What the model keeps wider than that stays wide."""
        data = item.local.data
        if data.is_cuda and data.device not in self._devices:
            torch.cuda.synchronize(data.device)  # the optimizer may still run on another stream
            self._devices.add(data.device)
        fixed = item.is_buffer or data.dtype not in _CASTABLE or _NEVER_CAST.search(item.name)
        if fixed or self._dtype is None:
            self._copy(item, data.dtype)
        elif len(item.local.shape) > 1 and not _ROUTER.search(item.name):
            self._main_dtype = self._main_dtype or data.dtype
            self._copy(item, self._dtype)
        elif self._main_dtype:
            self._copy_small(item)
        else:
            self._undecided.append(replace(item, local=replace(item.local, data=data.clone())))

    def finish(self) -> None:
        for item in self._undecided:
            self._copy_small(item)
        for device in self._devices:
            torch.cuda.synchronize(device)
        suspects = []
        for entries in self._sums.values():
            finite = torch.stack([total.float() for total, _, _ in entries]).isfinite().tolist()
            suspects += [each[1:] for each, fine in zip(entries, finite, strict=True) if not fine]
        # A sum also overflows if its elements are merely large.
        if bad := [*{name: 0 for name, copy in suspects if not _summable(copy).isfinite().all()}]:
            raise SyncError(
                "PublishInvalid",
                f"there is NaN or Inf in {some_of(bad)}, so nothing was published"
                " (allow_non_finite=True would publish it)",
            )
        if self._devices:
            self._buffer.pin()

    def _copy_small(self, item: Item) -> None:
        own = item.local.data.dtype
        self._copy(item, (self._dtype or own) if self._main_dtype in (None, own) else own)

    def _copy(self, item: Item, dtype: torch.dtype) -> None:
        if item.identity is not None and item.identity in self._rows_of:
            self.rows.append([item.name, *self._rows_of[item.identity][1:]])
            return
        if (dtype_name := str(dtype).removeprefix("torch.")) not in ITEM_SIZES:
            raise SyncError(
                "InvalidArgument", f"{item.name} has the unsupported dtype {dtype_name}"
            )
        source = item.local.data
        offset, target = self._buffer.take(source.shape, dtype)
        pieces = []
        for box in (each for each in item.local.boxes if each.count):
            pieces.append([box.starts, box.sizes, offset])
            offset += box.count * dtype.itemsize
        self.rows.append([item.name, dtype_name, item.local.shape, pieces])
        self._rows_of[item.identity] = self.rows[-1]
        check = self._check and dtype.is_floating_point
        if not source.is_cpu:
            source = source.to(dtype)
            target.copy_(source, non_blocking=source.is_cuda)
            if check:
                self._sums[source.device].append((_summable(source).sum(), item.name, target))
            return
        blocks = [(target, source)]
        if check and target.nbytes > 2 * _BLOCK_BYTES:
            count = target.nbytes // _BLOCK_BYTES
            blocks = [*zip(target.chunk(count), source.chunk(count), strict=True)]
        for into, block in blocks:
            into.copy_(block)
            if check:
                self._sums[into.device].append((_summable(into).sum(), item.name, into))


def _summable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype in _CASTABLE else tensor.bfloat16()
