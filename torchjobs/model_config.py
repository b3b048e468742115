"""Finds settings in a version's config.json that new weights alone cannot bring to an engine."""

import math
from collections.abc import Mapping
from typing import Any

from weightsync.engines.blueprint import Blueprint
from weightsync.manifest import Manifest


def config_faults(
    blueprint: Blueprint, manifest: Manifest, previous: Manifest | None, *, usual: bool
) -> list[str]:
    """Engines reveal only some of their settings. The rest are held to the last version's."""
    known = _settings(previous.config) if previous else {}
    if usual:
        known |= _revealed(blueprint)
    return [
        f"config.json has {key} {value!r}, but the engine runs with {known[key]!r}"
        for key, value in _settings(manifest.config).items()
        if key in known and not _same(value, known[key])
    ]


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    keys = ("model_type", "hidden_act", "num_attention_heads", "rms_norm_eps", "rope_theta")
    settings = {key: config.get(key) for key in keys}
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if isinstance(rope, dict):  # transformers 5 moved rope_theta in here
        settings["rope_theta"] = rope.get("rope_theta", settings["rope_theta"])
    if config:
        settings["a RoPE scaling factor of"] = (
            rope.get("factor", 1) if isinstance(rope, dict) else 1
        )
    return {key: value for key, value in settings.items() if value is not None}


def _revealed(blueprint: Blueprint) -> dict[str, Any]:
    revealed: dict[str, Any] = {}
    for parameter in blueprint.parameters:
        layer = parameter.layer
        if parameter.name == "model.norm.weight" and layer.epsilon is not None:
            revealed["rms_norm_eps"] = layer.epsilon
        if parameter.name == "model.layers.0.self_attn.qkv_proj.weight" and layer.attention:
            revealed["num_attention_heads"] = layer.attention.heads * layer.tp_size
    return revealed


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, int | float) and isinstance(right, int | float):
        return math.isclose(left, right, rel_tol=1e-6)
    return bool(left == right)
