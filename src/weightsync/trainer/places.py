"""Works out this rank's place among the trainer's ranks, with no collective call."""

import operator
import os
import secrets
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from weightsync import grid
from weightsync.errors import SyncError
from weightsync.grid import Place

_MEGATRON_AXES = {
    "tensor": "tensor_model",
    "pipeline": "pipeline_model",
    "data": "data",
    "context": "context",
    "expert": "expert_model",
    "expert_tensor": "expert_tensor",
}
_runs: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


def given(part: Any, ranks: Any) -> Place | None:
    if part is None and ranks is None:
        return None
    try:
        pairs = {**(ranks or {}), **({} if part is None else {"pipeline": part})}
        place = {axis: [*map(operator.index, pair)] for axis, pair in pairs.items()}
        fault = grid.fault_of(place)
    except TypeError:
        fault = "part is (rank, size), and ranks is such as {'tensor': (rank, size)}"
    if isinstance(ranks, Mapping) and part is not None and "pipeline" in ranks:
        fault = "part is the same as ranks['pipeline'], so give only one"
    if fault:
        raise SyncError("InvalidArgument", fault)
    return place


def of_megatron() -> Place | None:
    state = sys.modules.get("megatron.core.parallel_state")
    if not (state and state.model_parallel_is_initialized()):
        return None
    return {
        axis: [
            int(getattr(state, f"get_{word}_parallel_{each}")()) for each in ("rank", "world_size")
        ]
        for axis, word in _MEGATRON_AXES.items()
        if hasattr(state, f"get_{word}_parallel_rank")
    }


def of_tensor_group(group: Any) -> Place:
    """DeepSpeed's tensor-parallel groups are runs of consecutive ranks."""
    (rank, world), size = in_world(), torch.distributed.get_world_size(group)
    return {
        "tensor": [torch.distributed.get_rank(group), size],
        "data": [rank // size, world // size],
    }


def in_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def run_of(place: Place) -> str:
    """A word that only the ranks of this run share, so that a restarted run's parts stay apart.

    Empty if the ranks cannot all be in this process group.
    """
    if in_world()[1] < max(2, grid.size_of(place)):
        return ""
    distributed: Any = torch.distributed
    if (world := distributed.group.WORLD) not in _runs:
        _runs[world] = ""
        key = f"weightsync/run/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        with suppress(RuntimeError):  # the store's host has ended
            store = distributed.distributed_c10d._get_default_store()
            _runs[world] = store.compare_set(key, "", secrets.token_hex(6)).decode()
    return _runs[world]
