"""Opens a LoRA adapter as PEFT saves it."""

import math
import re
from collections.abc import Mapping
from typing import Any

from weightsync.errors import SyncError, some_of
from weightsync.stored import StoredTensor

WEIGHTS = "adapter_model.safetensors"
PICKLED = "adapter_model.bin"
CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
MATRIX = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_ADAPTER_NAME = re.compile(r"(?<=\.lora_[AB])\.[^.]+(?=\.weight$)")
# Each changes what the adapter computes, and some engine ignores it or refuses it too late.
_VARIANTS = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "layer_replication",
    "lora_bias",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_ALTERS_BASE = ("corda", "loftq", "lora_ga", "olora", "pissa")


def read_adapter(
    where: object, stored: Mapping[str, StoredTensor], config: Mapping[str, Any]
) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """Returns the tensors under plain names, and the settings that an engine needs."""
    renamed = (each.named(_ADAPTER_NAME.sub("", name)) for name, each in stored.items())
    tensors = {each.spec.name: each for each in renamed}
    fault = "holds several adapters" if len(tensors) < len(stored) else None
    if fault := fault or _config_fault(config) or _tensor_fault(tensors, config):
        raise SyncError("CheckpointInvalid", f"the adapter in {where} {fault}")
    return tensors, {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": config["r"],
        "lora_alpha": config["lora_alpha"],
        "use_rslora": bool(config.get("use_rslora")),
        "bias": "none",
        "target_modules": sorted({name.split(".")[-3] for name in tensors}),
    }


def _config_fault(config: Mapping[str, Any]) -> str | None:
    if str(config.get("peft_type")).upper() != "LORA":
        return f"is of type {config.get('peft_type')}, and only LORA is served"
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if type(rank) is not int or rank < 1:
        return f"has r {rank!r} in {CONFIG}"
    if not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        return f"has lora_alpha {alpha!r} in {CONFIG}"
    if used := [key for key in _VARIANTS if config.get(key)]:
        return f"uses {some_of(used)}, which is not served: merge it, and save the whole model"
    if str(start := config.get("init_lora_weights")).lower().startswith(_ALTERS_BASE):
        return f"began with {start}, which alters the base model: convert it to plain LoRA"
    return None


def _tensor_fault(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> str | None:
    if others := sorted(name for name in tensors if not MATRIX.fullmatch(name)):
        return f"holds {some_of(others)}, but only linear layers' LoRA matrices are served"
    if heads := sorted(name for name in tensors if name.split(".")[-3] == "lm_head"):
        return f"holds {heads[0]}, which some engines ignore: merge it, and save the whole model"
    for name, tensor in tensors.items():
        side = name.split(".")[-2]
        twin = name.replace(side, "lora_B" if side == "lora_A" else "lora_A")
        if twin not in tensors:
            return f"lacks {twin}"
        shape = tensor.spec.shape
        if len(shape) != 2 or 0 in shape or shape[side == "lora_B"] != config["r"]:
            return f"has {name} in shape {list(shape)}, which does not fit r {config['r']}"
    return None
