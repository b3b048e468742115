"""Joins tensor-parallel shards that have Hugging Face's names, as DeepSpeed's AutoTP makes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from weightsync.store import Shard
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layer_sizes import is_known_family
from weightsync.torchjobs.layouts.merging import Merger, halves, invalid, joined
from weightsync.torchjobs.layouts.naming import unwrap
from weightsync.torchjobs.layouts.ranks import Rank, by_tensor_rank
from weightsync.torchjobs.layouts.shapes import Sizes

_BY_ROWS = {f"{each}_proj" for each in ("q", "k", "v", "gate", "up", "gate_up", "q_b", "kv_b")}
_BY_COLUMNS = {"o_proj", "down_proj"}


def merge(
    ranks: Sequence[Rank], config: Mapping[str, Any], merger: Merger
) -> dict[str, StoredTensor]:
    sizes = Sizes.of(config)
    held = ((rank, *each) for rank in ranks for each in unwrap(rank.owner, rank.tensors).items())
    split = by_tensor_rank(held, merger)
    checked = sizes if is_known_family(config) and ranks[0].on("tensor")[1] > 1 else None
    if checked:
        _require_whole_heads(split, checked)
    tensors = {name: _join(name, shards, sizes, merger) for name, shards in split.items()}
    if checked:
        checked.require_shapes(tensors)
    return tensors


def _join(name: str, shards: list[Shard], sizes: Sizes | None, merger: Merger) -> StoredTensor:
    """Shapes decide where config.json gives them, since DeepSpeed leaves some layers whole."""
    *_, module, kind = ["", *name.split(".")]
    wanted, shape = sizes and sizes.shape_of(name), shards[0].tensor.spec.shape
    if len(shards) == 1 or all(each.tensor.spec.shape == wanted for each in shards):
        return merger.one_of(shards)
    if "qkv" in module or "lora_" in name:
        raise invalid(f"{name} is split in an unknown way: publish whole tensors as a stream")
    if wanted:
        axis = int(shape[1:] != wanted[1:])
    elif module in _BY_ROWS or (module in _BY_COLUMNS and kind == "weight"):
        axis = int(module in _BY_COLUMNS)
    else:
        return merger.one_of(shards)
    tensors = [each.tensor for each in shards]
    if sizes and module in ("k_proj", "v_proj") and shape[:1] == (sizes.head_size,):
        sharing, left = divmod(len(shards), sizes.kv_heads)
        if sharing > 1 and not left and all(each.spec.shape == shape for each in tensors):
            tensors = [
                merger.one_of(shards[n : n + sharing]) for n in range(0, len(shards), sharing)
            ]
    if module == "gate_up_proj":
        gates, ups = zip(*map(halves, tensors), strict=True)
        tensors = [*gates, *ups]
    return joined(tensors, axis)


def _require_whole_heads(split: Mapping[str, list[Shard]], sizes: Sizes) -> None:
    """A rank must have whole heads, and take in as many features as it puts out."""
    for name, shards in split.items():
        block, _, module = name.removesuffix(".weight").rpartition(".")
        for index, shard in enumerate(shards):
            shape, ranks = shard.tensor.spec.shape, len(shards)
            if module in ("q_proj", "k_proj", "v_proj") and shape[0] % sizes.head_size:
                raise invalid(
                    f"{shard.owner} has {shape[0]} rows of {name}, which are not whole heads of"
                    f" {sizes.head_size}: {sizes.heads} heads and {sizes.kv_heads} key heads do"
                    f" not fit a tensor-parallel size of {ranks} in that way"
                )
            feeder = {"o_proj": "q_proj", "down_proj": "up_proj"}.get(module)
            feeders = split.get(f"{block}.{feeder}.weight", [])
            if len(feeders) == ranks and shape[1:] != feeders[index].tensor.spec.shape[:1]:
                raise invalid(f"in {shard.owner}, the size of {name} does not fit its {feeder}")
