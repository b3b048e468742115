"""Sizes a blueprint from a version's config.json, for engines that reveal only parameter names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightsync.engines.blueprint import Attention, Blueprint, Layer

_FAMILIES = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_VOCABULARY_PADDING = 64


def sized(blueprint: Blueprint, config: Mapping[str, Any]) -> Blueprint:
    """Stays unsized unless the config is of a family whose layers are known."""
    tp_size = blueprint.parameters[0].layer.tp_size
    try:
        layers = _layers(config, tp_size) if config.get("model_type") in _FAMILIES else {}
    except (ArithmeticError, KeyError, TypeError):
        layers = {}
    names = [parameter.name.rpartition(".") for parameter in blueprint.parameters]
    quantised = {path for path, _, last in names if "weight_scale" in last or last == "qweight"}
    parameters = []
    for parameter, (path, _, _) in zip(blueprint.parameters, names, strict=True):
        module = path.rpartition(".")[2]
        layer = parameter.layer
        if module.endswith("norm") or module == "gate":  # every rank has these whole
            layer = Layer()
        if "expert" not in path:
            layer = layers.get(module, layer)
        parameters.append(replace(parameter, layer=replace(layer, quantised=path in quantised)))
    return replace(blueprint, parameters=tuple(parameters), sized=bool(layers))


def _layers(config: Mapping[str, Any], tp_size: int) -> dict[str, Layer]:
    hidden, heads, vocabulary = (
        config["hidden_size"],
        config["num_attention_heads"],
        config["vocab_size"],
    )
    head_size = config.get("head_dim") or hidden // heads
    kv_heads = max(1, (config.get("num_key_value_heads") or heads) // tp_size)
    attention = Attention(head_size, heads // tp_size, kv_heads)
    inner = config["intermediate_size"] // tp_size
    padded = vocabulary + -vocabulary % _VOCABULARY_PADDING
    embedding = Layer("embedding", padded // tp_size, hidden, tp_size, vocabulary)
    qkv_rows = (attention.heads + 2 * kv_heads) * head_size
    return {
        **dict.fromkeys(("embed_tokens", "lm_head"), embedding),
        **dict.fromkeys(
            ("norm", "input_layernorm", "post_attention_layernorm"), Layer("norm", hidden)
        ),
        "qkv_proj": Layer("column", qkv_rows, hidden, tp_size, attention=attention),
        "o_proj": Layer("row", hidden, attention.heads * head_size, tp_size),
        "gate_up_proj": Layer("column", 2 * inner, hidden, tp_size),
        "down_proj": Layer("row", hidden, inner, tp_size),
    }
