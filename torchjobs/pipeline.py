"""Overlaps reading a bucket, copying it to the GPU and broadcasting it, in fixed memory."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from weightsync.packing import Bucket, Piece
from weightsync.store import WORKERS
from weightsync.stored import BLOCK_BYTES, StoredTensor
from weightsync.torchjobs.headroom import require_headroom

Broadcast = Callable[[torch.Tensor], None]
_SLOTS = 2


class _HostSlot:
    """Room for one bucket, which is broadcast from where it lies."""

    def __init__(self, nbytes: int, *, pinned: bool = False) -> None:
        self.host = torch.zeros(nbytes, dtype=torch.uint8, pin_memory=pinned)

    def wait_until_writable(self) -> None:
        pass

    def send(self, nbytes: int, broadcast: Broadcast) -> None:
        broadcast(self.host[:nbytes])

    def wait_until_sent(self) -> None:
        pass


class _GpuSlot(_HostSlot):
    """Its host side can be refilled as soon as it is copied, while its GPU side is still sent."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        super().__init__(nbytes, pinned=True)
        self._gpu = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self._copier = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._copied = self._sent = self._copier.record_event()

    def wait_until_writable(self) -> None:
        self._copied.synchronize()

    def send(self, nbytes: int, broadcast: Broadcast) -> None:
        self._copier.wait_event(self._sent)
        with torch.cuda.stream(self._copier):
            self._gpu[:nbytes].copy_(self.host[:nbytes], non_blocking=True)
        self._copied = self._copier.record_event()
        sender = torch.cuda.current_stream()
        sender.wait_event(self._copied)
        broadcast(self._gpu[:nbytes])
        self._sent = sender.record_event()

    def wait_until_sent(self) -> None:
        self._sent.synchronize()


class Pipeline:
    def __init__(self, device: torch.device, broadcast: Broadcast) -> None:
        self._device, self._broadcast = device, broadcast
        self._slots: list[_HostSlot] = []
        self._filler = ThreadPoolExecutor(1)
        self._readers = ThreadPoolExecutor(WORKERS)
        self._tensors: Mapping[str, StoredTensor] = {}
        self._buckets: list[Bucket] = []

    def load(self, tensors: Mapping[str, StoredTensor], buckets: list[Bucket]) -> None:
        """Fills the first buckets, so that engines need not be paused for that."""
        self._reserve(min(_SLOTS, len(buckets)), max(bucket[-1].end for bucket in buckets))
        self._tensors, self._buckets = tensors, buckets
        for index in range(min(_SLOTS, len(buckets))):
            self._fill(index)

    def send(self, on_sent: Callable[[int], None]) -> None:
        fills: dict[int, Future[None]] = {}
        for index, bucket in enumerate(self._buckets):
            if index in fills:
                fills.pop(index).result()
            self._slots[index % _SLOTS].send(bucket[-1].end, self._broadcast)
            if index + _SLOTS < len(self._buckets):
                fills[index + _SLOTS] = self._filler.submit(self._fill, index + _SLOTS)
            on_sent(bucket[-1].end)
        for slot in self._slots:
            slot.wait_until_sent()
        self._tensors, self._buckets = {}, []  # lets go of the files

    def _reserve(self, count: int, nbytes: int) -> None:
        if len(self._slots) >= count and self._slots[0].host.nbytes >= nbytes:
            return
        self._slots = []
        on_gpu = self._device.type == "cuda"
        # torch rounds pinned allocations up to a power of two.
        each = 1 << (nbytes - 1).bit_length() if on_gpu else nbytes
        require_headroom(count * each, "buffering buckets")
        self._slots = [
            _GpuSlot(nbytes, self._device) if on_gpu else _HostSlot(nbytes) for _ in range(count)
        ]

    def _fill(self, index: int) -> None:
        slot = self._slots[index % _SLOTS]
        slot.wait_until_writable()
        buffer = slot.host.numpy().data

        def read(pieces: list[Piece]) -> None:
            for piece in pieces:
                self._tensors[piece.tensor].read_into(buffer[piece.offset : piece.end], piece.start)

        list(self._readers.map(read, _shares(self._buckets[index])))


def _shares(bucket: Bucket) -> Iterator[list[Piece]]:
    """Deals a bucket out in even shares, whether it holds one huge tensor or thousands."""
    share: list[Piece] = []
    for piece in bucket:
        for start in range(piece.start, piece.stop, BLOCK_BYTES):
            stop = min(start + BLOCK_BYTES, piece.stop)
            share.append(Piece(piece.tensor, start, stop, piece.offset + start - piece.start))
            if share[-1].end - share[0].offset >= BLOCK_BYTES:
                yield share
                share = []
    yield share
