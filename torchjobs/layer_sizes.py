"""Takes from a version's config.json what an engine does not reveal about its model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightsync.engines.blueprint import Attention, Blueprint, Layer, Parameter
from weightsync.manifest import HEAD, Manifest

_FAMILIES = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_VOCABULARY_PADDING = 64
_MAX_LAYERS = 1024


def is_known_family(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in _FAMILIES


def filled_in(blueprint: Blueprint, manifest: Manifest, previous: Manifest | None) -> Blueprint:
    config = manifest.config
    if not blueprint.parameters:
        names = _usual_names(config)
        listed = (
            Parameter(name, name, 0, Layer()) for name in names or (previous or manifest).tensors
        )
        blueprint = replace(blueprint, parameters=tuple(listed), tied=None, complete=bool(names))
    tied = blueprint.tied
    if tied is None:
        tied = config.get("tie_word_embeddings", HEAD not in manifest.tensors)
    if tied:
        untied = tuple(each for each in blueprint.parameters if each.name != HEAD)
        blueprint = replace(blueprint, parameters=untied)
    return blueprint if blueprint.sized else _sized(blueprint, config)


def _usual_names(config: Mapping[str, Any]) -> list[str]:
    """The parameters of a plain model of a known family. For any other, none."""
    family, count = config.get("model_type"), config.get("num_hidden_layers")
    plain = is_known_family(config) and not config.get("quantization_config")
    if not (plain and isinstance(count, int) and count <= _MAX_LAYERS):
        return []
    family = str(family)
    biased = ["self_attn.qkv_proj"] if family.startswith("qwen2") else []
    biased += ["self_attn.qkv_proj", "self_attn.o_proj"] if config.get("attention_bias") else []
    dense = ["mlp.gate_up_proj", "mlp.down_proj"]
    biased += dense if config.get("mlp_bias") else []
    modules = [
        "self_attn.qkv_proj",
        "self_attn.o_proj",
        "input_layernorm",
        "post_attention_layernorm",
    ]
    modules += ["self_attn.q_norm", "self_attn.k_norm"] if family.startswith("qwen3") else []
    common = [f"{each}.weight" for each in modules] + [f"{each}.bias" for each in {*biased}]
    sparse = ["mlp.gate.weight", "mlp.experts.w13_weight", "mlp.experts.w2_weight"]
    if family == "qwen2_moe":
        shared = ("shared_expert.gate_up_proj", "shared_expert.down_proj", "shared_expert_gate")
        sparse += [f"mlp.{each}.weight" for each in shared]
    mlp = sparse if family.endswith("_moe") else [f"{each}.weight" for each in dense]
    names = [f"model.layers.{layer}.{name}" for layer in range(count) for name in common + mlp]
    return [*names, "model.embed_tokens.weight", "model.norm.weight", HEAD]


def _sized(blueprint: Blueprint, config: Mapping[str, Any]) -> Blueprint:
    """Stays unsized unless the config is of a family whose layers are known."""
    tp_size = blueprint.parameters[0].layer.tp_size
    try:
        layers = _layers(config, tp_size) if is_known_family(config) else {}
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
