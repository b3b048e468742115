"""A running model as its engine describes it, in terms that do not depend on the engine."""

from dataclasses import dataclass
from typing import Literal

# An opaque checksum cannot be predicted, but equal bytes give equal checksums.
ChecksumKind = Literal["sha256", "sha256-prefix", "opaque"]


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
    parameters: tuple[Parameter, ...]
    dtype: str | None  # of most parameters, if the engine says
    pipelined: bool = False
    sized: bool = True  # if not, layers tell only the TP size
    checksum_kind: ChecksumKind = "sha256"
