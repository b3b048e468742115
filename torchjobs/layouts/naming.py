"""Gives a model's tensors the names under which transformers would save them."""

import re
from collections.abc import Mapping
from typing import Any

from weightsync.manifest import unwrapped
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts.merging import halves, invalid, unstacked

# transformers 5 keeps these families' experts stacked in memory, and saves them one by one.
_STACKING = {
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "olmoe"),
    *("qwen2_moe", "qwen3_moe", "qwen3_next"),
}
_STACK = re.compile(r"(.+\.mlp\.experts)\.(gate_up|down)_proj")


def unwrap(where: object, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    tensors = {}
    for original, tensor in stored.items():
        if (name := unwrapped(original)) in tensors:
            raise invalid(f"{where} holds {name} twice, under different wrapper prefixes")
        tensors[name] = tensor.named(name)
    return tensors


def as_saved(
    where: object, stored: Mapping[str, StoredTensor], config: Mapping[str, Any]
) -> dict[str, StoredTensor]:
    tensors = {}
    for name, tensor in unwrap(where, stored).items():
        if re.search(r"\.lora_[AB]\.", name):
            raise invalid(
                f"{where} holds LoRA matrices such as {name}, but is not an adapter: save or"
                " publish the PEFT model itself, or merge it"
            )
        stack = _STACK.fullmatch(name) if str(config.get("model_type")) in _STACKING else None
        if not stack or len(tensor.spec.shape) != 3:
            tensors[name] = tensor
            continue
        for number, expert in enumerate(unstacked(tensor)):
            parts = [expert] if stack[2] == "down" else halves(expert)
            for kind, part in zip(stack[2].split("_"), parts, strict=True):
                own = f"{stack[1]}.{number}.{kind}_proj.weight"
                tensors[own] = part.named(own)
    return tensors
