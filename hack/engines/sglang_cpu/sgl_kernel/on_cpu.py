"""Removes what forks and adapters ask of a GPU: NCCL, a CUDA device, and pinned memory."""

import functools
import importlib.abc
import importlib.machinery
import sys

import torch
from torch.distributed import distributed_c10d as c10d

_CONNECTOR = "sglang.srt.connector.remote_instance"


def _over_gloo(create):
    @functools.wraps(create)
    def create_group(size, rank, ranks, backend, *rest, **options):
        if "send_weights" in str(options.get("group_name")):
            backend, options["device_id"] = c10d.Backend("gloo"), None
        return create(size, rank, ranks, backend, *rest, **options)

    return create_group


def _claim_cuda(module):
    connect = module.RemoteInstanceConnector.__init__
    module.RemoteInstanceConnector.__init__ = lambda self, url, device=None: connect(
        self, url, torch.device("cuda")
    )


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path=None, target=None):
        if name != _CONNECTOR:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: execute(module) or _claim_cuda(module)
        return spec


def _unpinned(create):
    def create_unpinned(*arguments, **options):
        return create(*arguments, **options | {"pin_memory": False})

    return create_unpinned


def install():
    c10d._new_process_group_helper = _over_gloo(c10d._new_process_group_helper)
    if hasattr(sys.modules.get(_CONNECTOR), "RemoteInstanceConnector"):
        _claim_cuda(sys.modules[_CONNECTOR])
    else:
        sys.meta_path.insert(0, _AfterImport())
    if "--enable-lora" in sys.argv:  # TorchScript cannot compile calls to the wrappers
        for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
            setattr(torch, name, _unpinned(getattr(torch, name)))
        torch.Tensor.pin_memory = lambda self: self
