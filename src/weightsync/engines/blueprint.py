"""A running model as its engine describes it, in terms that do not depend on the engine."""

from dataclasses import dataclass
from typing import Literal

# Modules that engines fuse, and the checkpoint's modules that each is made of.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}

# An opaque checksum cannot be predicted, but equal bytes give equal checksums.
ChecksumKind = Literal["sha256", "sha256-prefix", "opaque", "none"]


@dataclass(frozen=True)
class Attention:
    head_size: int
    heads: int  # on one rank
    kv_heads: int


@dataclass(frozen=True)
class Layer:
    """The module that owns a parameter. Sizes are those of its weight on one rank."""

    kind: Literal["column", "row", "replicated", "embedding", "norm", "other"] = "other"
    rows: int = 0
    columns: int = 0
    tp_size: int = 1
    vocabulary: int = 0  # before padding
    epsilon: float | None = None
    attention: Attention | None = None
    quantised: bool = False


@dataclass(frozen=True)
class Parameter:
    key: str  # unique across ranks
    name: str
    tp_rank: int
    layer: Layer


@dataclass(frozen=True)
class Blueprint:
    parameters: tuple[Parameter, ...]  # empty if the engine does not even reveal names
    dtype: str | None  # of most parameters, if the engine says
    pipelined: bool = False
    sized: bool = True  # if not, layers tell only the TP size
    checksum_kind: ChecksumKind = "sha256"
    tied: bool | None = False  # its lm_head is listed but is the embedding; None if it does not say
    complete: bool = True  # if not, it lists only the weights and biases of ordinary layers
