"""Gives a model's tensors the names under which transformers would save them."""

import re
from collections.abc import Mapping
from typing import Any

from weightsync.errors import some_of
from weightsync.manifest import EMBEDDING, HEAD, unwrapped
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts.merging import halves, invalid, unstacked

# transformers 5 keeps these families' experts stacked in memory, and saves them one by one.
_STACKING = {
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "olmoe"),
    *("qwen2_moe", "qwen3_moe", "qwen3_next"),
}
_STACK = re.compile(r"(.+\.mlp\.experts)\.(gate_up|down)_proj")
MODEL_KEYS = ("model", "module", "model_state", "model_state_dict", "state_dict")
_AVERAGE = re.compile(r"(?<![a-z])ema(?![a-z])")


def the_model_among(where: object, keys: list[str]) -> str:
    """Of the state dicts in a save. Only a running average is known not to be the one to serve."""
    if len(chosen := [key for key in keys if not _AVERAGE.search(key)] or keys) != 1:
        several = f"several models ({some_of([*map(repr, keys)])}): save the one to serve by itself"
        raise invalid(f"{where} holds {several if keys else 'no model'}")
    return chosen[0]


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
    # Of two names for one tensor, safetensors' save_model() keeps the head's.
    is_tied_llama = config.get("tie_word_embeddings") and "model.norm.weight" in tensors
    if is_tied_llama and HEAD in tensors and not any("embed" in name for name in tensors):
        tensors[EMBEDDING] = tensors.pop(HEAD).named(EMBEDDING)
    return tensors
