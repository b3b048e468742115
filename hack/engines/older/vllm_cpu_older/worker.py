"""Gives vLLM's NCCL code a device and streams to name.

Its rendezvous, ctypes calls, warm-up, unpacking and loading then run unchanged, on host memory.
"""

import contextlib

import torch
from vllm.distributed.device_communicators import pynccl
from vllm.distributed.weight_transfer import nccl_engine, packed_tensor
from vllm.v1.worker.cpu_worker import CPUWorker

_HOST = torch.device("cpu")


class _Stream:
    """Has nothing to wait for, as the stand-in for libnccl blocks."""

    cuda_stream = 0

    def synchronize(self):
        pass

    def wait_stream(self, stream):
        pass


class _Overlay:
    """A module with some of its names replaced, for one importer only."""

    def __init__(self, module, **replaced):
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def _no_context(_):
    return contextlib.nullcontext()


def _empty_on_host(*shape, **options):
    return torch.empty(*shape, **options | {"device": _HOST})  # 0.17 asks for "cuda" by name


def _use_host() -> None:
    cuda = _Overlay(
        torch.cuda,
        Stream=_Stream,
        current_stream=_Stream,
        current_device=lambda: _HOST,
        device=_no_context,
        stream=_no_context,
    )
    for module in (pynccl, nccl_engine, packed_tensor):
        module.torch = _Overlay(torch, cuda=cuda, empty=_empty_on_host)
    pynccl.current_stream = _Stream
    # pynccl takes an index to mean a GPU, but uses a device as it is.
    torch.accelerator.current_device_index = lambda: _HOST
    torch.accelerator.device_index = _no_context


class HostWorker(CPUWorker):
    def init_device(self):
        super().init_device()
        self.device = _HOST  # 0.17 leaves it unset, and its update_weights needs it
        _use_host()
