"""What a version holds, apart from the bytes: tensor names, dtypes, shapes, and their digest."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Dtypes go by their names in torch.
ITEM_SIZES = {
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("int8", "uint8", "bool", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 1),
}
PLAIN_FLOATS = ("bfloat16", "float16", "float32")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_WRAPPERS = re.compile(
    r"^(module\.|base_model\.model\.)"
    r"|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


@dataclass(frozen=True)
class Manifest:
    tensors: Mapping[str, TensorSpec]
    sha256: Mapping[str, str]  # of each tensor's bytes
    config: Mapping[str, Any]  # config.json, or an adapter's settings; empty if there is none

    @property
    def is_adapter(self) -> bool:
        return "peft_type" in self.config

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def repeats_embedding(self) -> bool:
        """Whether the head is only a copy, which some trainers save and others leave out."""
        head, embedding = (
            (each.dtype, each.shape, self.sha256[name])
            if (each := self.tensors.get(name))
            else None
            for name in (HEAD, EMBEDDING)
        )
        return head is not None and head == embedding

    @property
    def digest(self) -> str:
        """Covers names, dtypes, shapes and bytes, and an adapter's scale; not files or order."""
        rows: list[object] = [
            [name, tensor.dtype, tensor.shape, self.sha256[name]]
            for name, tensor in sorted(self.tensors.items())
            if not (name == HEAD and self.repeats_embedding)
        ]
        if self.is_adapter:
            rows.append([float(self.config["lora_alpha"]), self.config["use_rslora"]])
        text = json.dumps(rows, separators=(",", ":"))
        return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def unwrapped(name: str) -> str:
    """Drops what DDP, torch.compile, FSDP and PEFT add to a parameter's name."""
    shorter = _WRAPPERS.sub("", name)
    return name if shorter == name else unwrapped(shorter)


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def version_name(text: str) -> str:
    """The nearest valid label value that is not `latest`."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", text)[-63:].strip("._-")
    return "checkpoint" if name in ("", "latest") else name
