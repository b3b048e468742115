"""Gives vLLM's NCCL code a device and a stream to name.

Its rendezvous, ctypes calls, warm-up and unpacking then run unchanged, on host memory, against the
library that VLLM_NCCL_SO_PATH names.
"""

import contextlib
from types import SimpleNamespace

import torch


def install() -> None:
    from vllm.distributed.device_communicators import pynccl

    communicator = pynccl.PyNcclCommunicator
    if getattr(communicator, "on_host", False):
        return
    communicator.on_host = True
    init_comm, broadcast = communicator._init_comm, communicator.broadcast
    communicator._init_comm = lambda self, device: init_comm(self, torch.device("cpu"))
    communicator.broadcast = lambda self, tensor, src, stream=None: broadcast(self, tensor, src)
    pynccl.current_stream = lambda: SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    torch.cuda.synchronize = lambda device=None: None  # ms-swift's workers call it
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.device_index = lambda index: contextlib.nullcontext()
