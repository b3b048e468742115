"""A PEFT model's tensors: its adapter alone, or its weights with the adapter merged in."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from weightsync.errors import SyncError
from weightsync.manifest import unwrapped
from weightsync.trainer.shards import Local, gathered

_OF_ADAPTERS = re.compile(r"\.(lora_\w+|modules_to_save|token_adapter)\.")


def find(chunks: list[torch.nn.Module]) -> Any:
    """The PEFT model, beneath any wrappers."""
    modules = (each for chunk in chunks for each in chunk.modules())
    return next((each for each in modules if getattr(each, "peft_config", None)), None)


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

    def __init__(self, chunks: list[torch.nn.Module], model: Any) -> None:
        for name, config in model.peft_config.items():
            unplain = ("target_parameters", "trainable_token_indices", "alora_invocation_tokens")
            if config.peft_type != "LORA" or any(getattr(config, key, None) for key in unplain):
                raise SyncError(
                    "InvalidArgument",
                    f"publish() cannot merge the adapter {name}: if PEFT can, publish"
                    " copy.deepcopy(model).merge_and_unload()",
                )
        # Both go by name, since layers that share one tensor each have their own update.
        self._layers: dict[str, Any] = {}
        self._replacements: dict[str, Any] = {}
        for name, layer in (each for chunk in chunks for each in chunk.named_modules()):
            if hasattr(layer, "lora_A") and hasattr(layer, "base_layer") and _pending(layer):
                variants = getattr(layer, "lora_variant", None) or any(layer.use_dora.values())
                variants = variants or any(layer.lora_bias.values()) or len(layer.lora_embedding_A)
                if variants or not hasattr(layer, "fan_in_fan_out"):
                    raise _unmergeable(name)
                self._layers[unwrapped(f"{name}.weight")] = layer
            elif hasattr(layer, "original_module") and hasattr(layer, "modules_to_save"):
                self._note_replacements(name, layer)

    def _note_replacements(self, name: str, layer: Any) -> None:
        for adapter in [] if layer.disable_adapters else layer.active_adapters:
            if adapter in layer.modules_to_save:
                trained = layer.modules_to_save[adapter].state_dict(keep_vars=True)
                self._replacements |= {unwrapped(f"{name}.{k}"): v for k, v in trained.items()}

    def tensors(self, state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        named = {
            name.replace(".original_module.", "."): tensor
            for name, tensor in state.items()
            if not _OF_ADAPTERS.search(name)
        }
        for name in {*self._layers, *self._replacements}.difference(map(unwrapped, named)):
            raise _unmergeable(name)
        for name, tensor in named.items():
            yield name, self._replacements.get(unwrapped(name), tensor)

    def applies_to(self, name: str) -> bool:
        return unwrapped(name) in self._layers

    def merged(self, name: str, local: Local) -> Local:
        layer, data = self._layers[unwrapped(name)], local.data.clone()
        for adapter in _pending(layer):
            down, up = (gathered(each[adapter].weight) for each in (layer.lora_A, layer.lora_B))
            if down.ndim != 2 or not data.is_floating_point():
                raise _unmergeable("a layer that is quantised or not linear")
            wide = torch.promote_types(up.dtype, torch.float32) if up.is_cpu else up.dtype
            delta = (up.to(wide) @ down.to(wide) * layer.scaling[adapter]).to(up.dtype)
            data += local.cut_from(delta.T if layer.fan_in_fan_out else delta).to(data.device)
        return local._replace(data=data)


def _pending(layer: Any) -> list[str]:
    """As in PEFT's forward pass, a layer that has merged any adapter adds no other."""
    if layer.merged and layer.disable_adapters:
        message = "the adapters are disabled but still merged: call model.unmerge_adapter() first"
        raise SyncError("InvalidArgument", message)
    active = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    return [each for each in active if each in layer.lora_A or each in layer.lora_embedding_A]


def _unmergeable(what: str) -> SyncError:
    return SyncError(
        "InvalidArgument",
        f"{what} is not plain LoRA on a linear layer, so publish() cannot merge it: call"
        " model.merge_adapter() first, and model.unmerge_adapter() afterwards",
    )
