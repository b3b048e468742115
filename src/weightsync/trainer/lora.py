"""A PEFT model's tensors: its adapter alone, or its weights with the adapter merged in."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from weightsync.errors import SyncError
from weightsync.trainer.shards import Local, gathered

_OF_ADAPTERS = re.compile(r"\.(lora_\w+|modules_to_save|token_adapter)\.")


def find(module: torch.nn.Module) -> Any:
    """The PEFT model, beneath any wrappers."""
    return next((each for each in module.modules() if getattr(each, "peft_config", None)), None)


def adapter_of(model: Any, state: Mapping[str, Any], served_as: str) -> tuple[dict[str, Any], Any]:
    """The adapter of that name, or else the active one, and its config."""
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    names = [served_as] if served_as in model.peft_config else active
    if len(names) != 1:
        message = f"the adapters {names} are active: give adapter= the name of one of them"
        raise SyncError("InvalidArgument", message)
    own = re.compile(rf"{_OF_ADAPTERS.pattern}(\w+\.)?{re.escape(names[0])}(\.|$)")
    return {k: v for k, v in state.items() if own.search(k)}, model.peft_config[names[0]]


class Merging:
    """Adds each layer's update to a copy of its weight, as PEFT's merge would in place."""

    def __init__(self, module: torch.nn.Module, model: Any) -> None:
        for name, config in model.peft_config.items():
            unplain = ("target_parameters", "trainable_token_indices", "lora_bias")
            if config.peft_type != "LORA" or any(getattr(config, key, None) for key in unplain):
                raise _unmergeable(f"the adapter {name}")
        self._layers: dict[int, Any] = {}  # by the id of the base weight
        self._replacements: dict[int, Any] = {}
        for name, layer in module.named_modules():
            if hasattr(layer, "lora_A") and hasattr(layer, "base_layer") and _pending(layer):
                variants = getattr(layer, "lora_variant", None) or any(layer.use_dora.values())
                if variants or len(layer.lora_embedding_A) or not hasattr(layer, "fan_in_fan_out"):
                    raise _unmergeable(name)
                self._layers[id(layer.get_base_layer().weight)] = layer
            elif hasattr(layer, "original_module") and hasattr(layer, "modules_to_save"):
                self._note_replacements(layer)

    def _note_replacements(self, layer: Any) -> None:
        for adapter in [] if layer.disable_adapters else layer.active_adapters:
            if adapter in layer.modules_to_save:
                trained = layer.modules_to_save[adapter].state_dict(keep_vars=True)
                for key, tensor in layer.original_module.state_dict(keep_vars=True).items():
                    self._replacements[id(tensor)] = trained[key]

    def tensors(self, state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, tensor in state.items():
            if ".original_module." in name:
                replacement = self._replacements.get(id(tensor), tensor)
                yield name.replace(".original_module.", "."), replacement
            elif not _OF_ADAPTERS.search(name):
                yield name, tensor

    def applies_to(self, name: str, tensor: Any) -> bool:
        # A head that has an adapter may share its tensor with an embedding that has none.
        return name.endswith(".base_layer.weight") and id(tensor) in self._layers

    def merged(self, tensor: Any, local: Local) -> Local:
        layer, data = self._layers[id(tensor)], local.data.clone()
        for adapter in _pending(layer):
            down, up = (gathered(each[adapter].weight) for each in (layer.lora_A, layer.lora_B))
            if down.ndim != 2 or not data.is_floating_point():
                raise _unmergeable("a layer that is quantised or not linear")
            wide = torch.promote_types(up.dtype, torch.float32) if up.is_cpu else up.dtype
            delta = (up.to(wide) @ down.to(wide) * layer.scaling[adapter]).to(up.dtype)
            data += local.cut_from(delta.T if layer.fan_in_fan_out else delta).to(data.device)
        return local._replace(data=data)


def _pending(layer: Any) -> list[str]:
    active = [] if layer.disable_adapters else layer.active_adapters
    present = {*layer.lora_A, *layer.lora_embedding_A}
    return [each for each in active if each in present and each not in layer.merged_adapters]


def _unmergeable(what: str) -> SyncError:
    return SyncError(
        "InvalidArgument",
        f"{what} is not plain LoRA on a linear layer, so publish() cannot merge it: call"
        " model.merge_adapter() first, and model.unmerge_adapter() afterwards",
    )
