"""What a broadcast is compared with. Both baselines start with the weights on the device."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.network import SENDER
from hack.lab import ask
from weightsync.contract import GroupOrder, Member
from weightsync.engines.base import Parcel
from weightsync.engines.invite import invite
from weightsync.engines.vllm import Vllm
from weightsync.manifest import TensorSpec
from weightsync.torchjobs.wires.raw_nccl import RawNccl


class Baselines:
    def __init__(self, urls: list[str], checkpoint: Path, device: torch.device):
        self._urls, self._device = urls, device
        self._pool = ThreadPoolExecutor(len(urls))
        tensors = load_file(checkpoint / "model.safetensors", str(device))
        self._tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        self._whole = torch.cat([each.view(-1).view(torch.uint8) for each in tensors.values()])
        self._wire = RawNccl(device)
        listener = socket.create_server((SENDER, 0))
        members = [Member(url, url, url, 1) for url in urls]
        order = GroupOrder(1, "vllm", *listener.getsockname(), members, "per-tensor", 1 << 30, 120)
        self._order, self._engines = order, {url: Vllm(url) for url in urls}
        joining = self._pool.submit(invite, order)
        self._wire.form(listener, order.world_size, order.join_seconds)
        assert not joining.result()

    def bare_collective(self) -> float:
        """One broadcast of all the bytes, into buffers that already exist."""
        call = {"method": "bare_receive", "args": [str(self._whole.nbytes)]}
        started = time.monotonic()
        self._exchange(lambda url: ask(url, "/collective_rpc", call), self._whole)
        return time.monotonic() - started

    def usual_client(self) -> float:
        """One request and one broadcast for each tensor."""
        with self._updating():
            started = time.monotonic()
            for name, tensor in self._tensors.items():
                specs = [
                    TensorSpec(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
                ]
                parcel = Parcel(specs, group=self._order)
                self._exchange(lambda url, p=parcel: self._engines[url].receive(p, 120), tensor)
            return time.monotonic() - started

    def _exchange(self, request: Callable[[str], object], data: torch.Tensor) -> None:
        replies = self._pool.map(request, self._urls)
        self._wire.broadcast(data)
        list(replies)

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        engines = [Vllm(url) for url in self._urls]
        for engine in engines:
            engine.pause("Keep", 120)
            engine.begin(120)
        yield
        for engine in engines:
            engine.finish(120)
            engine.resume()
