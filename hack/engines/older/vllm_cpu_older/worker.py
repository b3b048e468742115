"""Gives vLLM's NCCL code a device and streams to name.

Its rendezvous, ctypes calls, warm-up, unpacking and loading then run unchanged, on host memory.
"""

import contextlib

import torch
from vllm.distributed.device_communicators import pynccl
from vllm.distributed.weight_transfer import nccl_engine, packed_tensor
from vllm.platforms.interface import CpuArchEnum
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu_worker import CPUWorker

_HOST = torch.device("cpu")


class _Stream:
    """Has nothing to wait for, as the stand-in for libnccl blocks."""

    cuda_stream = 0

    def __init__(self, device=None):
        pass

    def synchronize(self):
        pass

    def wait_event(self, event):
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
    accelerator = _Overlay(torch.accelerator, current_stream=_Stream)
    for module in (pynccl, nccl_engine, packed_tensor):
        module.torch = _Overlay(torch, cuda=cuda, accelerator=accelerator, empty=_empty_on_host)
    pynccl.current_stream = _Stream
    torch.Tensor.record_stream = lambda self, stream: None
    # pynccl takes an index to mean a GPU, but uses a device as it is.
    torch.accelerator.current_device_index = lambda: _HOST
    torch.accelerator.device_index = _no_context


class HostWorker(CPUWorker):
    def init_device(self):
        super().init_device()
        self.device = _HOST  # 0.17 leaves it unset, and its update_weights needs it
        _use_host()
        # Otherwise 0.17 prefills without reading the KV cache, which is wrong after a cache hit.
        cpu_attn._CPU_ARCH_PREFER_MIXED_BATCH = (CpuArchEnum.OTHER,)
