"""The shapes that config.json implies for a decoder's tensors, under Hugging Face's names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightsync.boxes import Index
from weightsync.errors import some_of
from weightsync.manifest import EMBEDDING, HEAD, natural_order
from weightsync.stored import StoredTensor
from weightsync.torchjobs.experts import expert_faults
from weightsync.torchjobs.layouts.merging import invalid

_NAME = re.compile(
    r"(?:model\.(?:layers\.\d+\.)?)?(?P<block>self_attn\.|mlp\.(experts\.\d+\.|shared_expert\.)?)?"
    r"(?P<module>\w+)\.(?P<kind>weight|bias)"
)


@dataclass(frozen=True)
class Sizes:
    config: Mapping[str, Any]
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Sizes | None":
        """None unless it describes plain attention and unquantised weights."""
        keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
        layers, hidden, heads, vocabulary = given = [config.get(key, 0) for key in keys]
        kv_heads, head_size = config.get("num_key_value_heads") or heads, config.get("head_dim")
        if not all(type(each) is int and each > 0 for each in (*given, kv_heads, head_size or 1)):
            return None
        if heads % kv_heads or config.get("kv_lora_rank") or config.get("quantization_config"):
            return None
        return cls(
            config, layers, hidden, heads, kv_heads, head_size or hidden // heads, vocabulary
        )

    def shape_of(self, name: str) -> Index | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        block, hidden = match["block"] or "", self.hidden
        size = "moe_" if "experts" in block else "shared_expert_" if "shared" in block else ""
        inner = self.config.get(f"{size}intermediate_size")
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes: dict[str, Index] = {"q_proj": (queries, hidden), "o_proj": (hidden, queries)}
        shapes |= dict.fromkeys(("k_proj", "v_proj"), (keys, hidden))
        shapes |= dict.fromkeys(("embed_tokens", "lm_head"), (self.vocabulary, hidden))
        if type(inner) is int:
            shapes |= dict.fromkeys(("gate_proj", "up_proj"), (inner, hidden))
            shapes |= {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
        shape = shapes.get(match["module"])
        return shape[:1] if shape and match["kind"] == "bias" else shape

    def require_shapes(self, tensors: Mapping[str, StoredTensor]) -> None:
        for name, tensor in tensors.items():
            if (wanted := self.shape_of(name)) not in (None, tensor.spec.shape):
                raise invalid(
                    f"{name} has shape {list(tensor.spec.shape)} once merged, but config.json"
                    f" implies {list(wanted or ())}: a rank is missing, or it is another model's"
                )

    def require_whole(self, tensors: Mapping[str, StoredTensor]) -> None:
        """For Llama's and Qwen's names."""
        found = {int(match[1]) for each in tensors if (match := re.search(r"layers\.(\d+)", each))}
        if len(found) != self.layers:
            raise invalid(
                f"the ranks hold {len(found)} layers, but config.json has {self.layers}:"
                " a pipeline stage is missing, or it is another model's"
            )
        needed = {EMBEDDING, "model.norm.weight"}
        needed |= set() if self.config.get("tie_word_embeddings") else {HEAD}
        for layer in (f"model.layers.{number}" for number in range(self.layers)):
            modules = ["input_layernorm", "post_attention_layernorm"]
            modules += [f"self_attn.{each}_proj" for each in "qkvo"]
            sparse = f"{layer}.mlp.gate.weight" in tensors
            mlp = "mlp.experts.0" if sparse else "mlp"
            modules += [f"{mlp}.{each}_proj" for each in ("gate", "up", "down")]
            needed |= {f"{layer}.{each}.weight" for each in modules}
        if missing := sorted(needed - tensors.keys(), key=natural_order):
            raise invalid(f"no rank holds {some_of(missing)}")
        for fault in expert_faults({k: each.spec for k, each in tensors.items()}, gated=True):
            raise invalid(fault)
