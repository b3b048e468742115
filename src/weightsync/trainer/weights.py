"""Turns whatever a trainer hands to publish() into one stream of this rank's tensors."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from weightsync.errors import SyncError
from weightsync.torchjobs.layouts import hf, megatron
from weightsync.trainer import lora
from weightsync.trainer.shards import Local, local_of


class Item(NamedTuple):
    name: str
    local: Local
    is_buffer: bool
    identity: object  # equal for two names of one tensor; None if that cannot be known


@dataclass
class Weights:
    named: Iterator[tuple[str, Any]]
    config: dict[str, Any]
    is_stream: bool = False
    buffers: set[int] = field(default_factory=set)  # by id
    merging: lora.Merging | None = None
    tensor_group: Any = None  # AutoTP's

    def items(self) -> Iterator[Item]:
        seen, alive = set(), []
        for name, tensor in self.named:
            if "_extra_state" in name or tensor is None:  # Megatron leaves these in a state dict
                continue
            if name in seen or not isinstance(tensor, torch.Tensor):
                fault = "comes twice" if name in seen else f"is a {type(tensor).__name__}"
                raise SyncError("InvalidArgument", f"{name} {fault}: give one tensor for each name")
            seen.add(name)
            local, identity = local_of(name, tensor), None
            if self.merging and self.merging.applies_to(name):
                local = self.merging.merged(name, local)
            elif not self.is_stream and local.data.numel():  # a stream may reuse its memory
                data = local.data
                alive.append(data)  # or a later tensor could take its address
                identity = (
                    data.device,
                    data.data_ptr(),
                    data.shape,
                    data.stride(),
                    data.dtype,
                    local.shape,
                )
            yield Item(name, local, id(tensor) in self.buffers, identity)


def read(given: Any, adapter: str | None, config: Any) -> Weights:
    chunks = given if isinstance(given, list | tuple | torch.nn.ModuleList) else [given]
    if len(chunks) and all(isinstance(each, torch.nn.Module) for each in chunks):
        weights = _of_modules([*chunks], adapter)
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes | torch.Tensor):
        pairs = given.items() if isinstance(given, Mapping) else given
        weights = Weights(_pairs(pairs), {}, is_stream=pairs is given)
    else:
        raise SyncError(
            "InvalidArgument",
            "publish() takes a module, a state dict or an iterable of (name, tensor), and not"
            f" a {type(given).__name__}",
        )
    weights.config = weights.config if config is None else _as_dict(config)
    if adapter and "peft_type" not in weights.config:
        message = "adapter= needs a PEFT model, or its tensors and its LoraConfig as config="
        raise SyncError("InvalidArgument", message)
    return weights


def _pairs(given: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for pair in given:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            message = f"publish() needs (name, tensor) pairs, and met a {type(pair).__name__}"
            raise SyncError("InvalidArgument", message)
        yield pair[0], pair[1]


def _of_modules(chunks: list[torch.nn.Module], adapter: str | None) -> Weights:
    """Several modules are a rank's virtual pipeline stages."""
    states = [chunk.state_dict(keep_vars=True) for chunk in chunks]
    numbered = len(chunks) > 1 and megatron.is_megatron(states[0])
    state = {
        f"model{number}.{name}" if numbered else name: tensor
        for number, each in enumerate(states)
        for name, tensor in each.items()
    }
    weights = Weights(iter(state.items()), {})
    pending, seen = [*chunks], {id(None)}
    for module in pending:  # modules() and wrappers' attributes are slow, and the trainer waits
        own = vars(module)
        for child in own["_modules"].values():
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
        weights.buffers.update(map(id, own["_buffers"].values()))
        if not weights.config and hasattr(own.get("config"), "model_type"):
            weights.config = _as_dict(own["config"])
        elif "share_embeddings_and_output_weights" in own and "config" in own:
            megatron.require_convertible(vars(own["config"]))
        if own.get("mp_group") is not None and "tp_world_size" in own:
            weights.tensor_group = own["mp_group"]
    has_adapters = any(".lora_" in name for name in state) or any(
        hasattr(chunk, "peft_config") for chunk in chunks
    )
    if has_adapters and (model := lora.find(chunks)) is not None:
        if adapter:
            state, settings = lora.adapter_of(model, state, adapter)
            weights.named, weights.config = iter(state.items()), _as_dict(settings)
        else:
            weights.merging = lora.Merging(chunks, model)
            weights.named = weights.merging.tensors(state)
    return weights


def _as_dict(config: Any) -> dict[str, Any]:
    if isinstance(config, str | os.PathLike):
        path = Path(config)
        try:
            return hf.read_json(path / hf.CONFIG if path.is_dir() else path)
        except OSError as error:
            message = f"cannot read {error.filename}: {error.strerror}"
            raise SyncError("InvalidArgument", message) from error
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        message = f"config must be a config, a dict or a path, and not a {type(config).__name__}"
        raise SyncError("InvalidArgument", message)
    plain: dict[str, Any] = json.loads(json.dumps(dict(settings), default=str))
    return plain
