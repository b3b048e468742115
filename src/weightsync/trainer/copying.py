"""The one thing that a trainer waits for: copying its tensors into a buffer."""

import re
from collections import defaultdict
from typing import Any

import torch

from weightsync.errors import SyncError, some_of
from weightsync.manifest import ITEM_SIZES
from weightsync.trainer.buffers import Buffer
from weightsync.trainer.host_copies import HostCopies
from weightsync.trainer.weights import Item

_CASTABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_NEVER_CAST = re.compile(r"(e_score_correction_bias|expert_bias|_scale|_scale_inv|\.scales)$")
_ROUTER = re.compile(r"\.(gate|router)\.weight$")


class Copier:
    def __init__(self, buffer: Buffer, dtype: torch.dtype | None, *, check: bool) -> None:
        self.rows: list[list[Any]] = []  # the table's tensors
        self._buffer, self._dtype, self._check = buffer, dtype, check
        self._host = HostCopies(buffer.memory)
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
        fixed = item.is_buffer or data.dtype not in _CASTABLE
        if self._dtype is None or fixed or _NEVER_CAST.search(item.name):
            self._copy(item, data.dtype)
        elif len(item.local.shape) > 1 and not _ROUTER.search(item.name):
            self._main_dtype = self._main_dtype or data.dtype
            self._copy(item, self._dtype)
        elif self._main_dtype:
            self._copy_small(item)
        else:
            self._undecided.append(item._replace(local=item.local._replace(data=data.clone())))

    def finish(self) -> None:
        for item in self._undecided:
            self._copy_small(item)
        self._host.run()
        for device in self._devices:
            torch.cuda.synchronize(device)
        suspects = []
        for entries in self._sums.values():
            finite = torch.stack([total.float() for total, _, _ in entries]).isfinite().tolist()
            suspects += [each[1:] for each, fine in zip(entries, finite, strict=True) if not fine]
        # A sum also overflows if its elements are merely large.
        bad = {name for name, copy in suspects if not _summable(copy).isfinite().all()}
        if self._check and (bad := bad | self._host.non_finite):
            cast = f" as {self._dtype}" if self._dtype else ""
            raise SyncError(
                "PublishInvalid",
                f"there is NaN or Inf in {some_of(sorted(bad))}{cast}, so nothing was published"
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
        offset = end = self._buffer.take(source.numel() * dtype.itemsize)
        pieces = []
        for box in item.local.boxes:
            if count := box.elements:
                pieces.append([box.starts, box.sizes, end])
                end += count * dtype.itemsize
        self.rows.append([item.name, dtype_name, item.local.shape, pieces])
        self._rows_of[item.identity] = self.rows[-1]
        if source.dtype == dtype and self._host.can_take(source):
            self._host.add(item.name, source, offset)
            if item.identity is None:  # it may change, or be large and otherwise soon gone
                self._host.run()
            return
        target = self._buffer.memory[offset : self._buffer.used].view(dtype).view(source.shape)
        source = source if source.is_cpu else source.to(dtype)
        target.copy_(source, non_blocking=source.is_cuda)
        if self._check and dtype.is_floating_point:
            total = _summable(target if source.is_cpu else source).sum()
            self._sums[total.device].append((total, item.name, target))


def _summable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype in _CASTABLE else tensor.bfloat16()
