"""Turns megatron-core's shards of a Llama or Qwen into whole tensors with Hugging Face's names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from weightsync.manifest import EMBEDDING, HEAD, unwrapped
from weightsync.store import Shard
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layer_sizes import is_known_family
from weightsync.torchjobs.layouts.merging import Merger, halves, invalid, joined, rows
from weightsync.torchjobs.layouts.ranks import Rank, by_tensor_rank
from weightsync.torchjobs.layouts.shapes import Sizes

STREAM_INSTEAD = "convert it in the trainer, and publish() a stream of (name, tensor)"
# With these, the same numbers mean something else than they do to an engine.
_UNCONVERTED = ("apply_layernorm_1p", "layernorm_zero_centered_gamma", "rotary_interleaved")
_OWN_NAME = re.compile(
    r"(model\d+\.)?(embedding\.word_embeddings|output_layer|decoder\.(final_layernorm"
    r"|layers\.(\d+\.)?(self_attention|mlp|input_layernorm|pre_mlp_layernorm)))\."
)
_LAYER = re.compile(r"decoder\.layers\.(?P<number>\d+)\.(?P<rest>.+)")
_EXPERT = re.compile(
    r"mlp\.experts\.(local_experts\.(?P<number>\d+)\.)?(?P<rest>linear_fc[12]\.(weight|bias))"
    r"(?P<suffix>\d*)"
)
_MLP = re.compile(
    r"(?P<block>mlp\.(experts\.\d+\.|shared_experts\.)?)linear_fc(?P<stage>[12])\.(weight|bias)"
)
_WHOLE = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.bias": "self_attn.o_proj.bias",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}
_Named = Iterator[tuple[str, StoredTensor]]


def is_megatron(names: Iterable[str]) -> bool:
    return any(_OWN_NAME.match(_plain(name)) for name in names)


def _plain(name: str) -> str:
    chunk, rest = re.match(r"(model\d+\.)?(.*)", name, re.DOTALL).groups("")  # type: ignore[union-attr]
    return chunk + unwrapped(rest)


def require_convertible(settings: Mapping[str, Any]) -> None:
    for key in _UNCONVERTED:
        if settings.get(key):
            raise invalid(f"Megatron's {key} is not converted: {STREAM_INSTEAD}")


def sizes_for(config: Mapping[str, Any]) -> Sizes:
    if not config:
        raise invalid(
            "Megatron's shards need the model's Hugging Face config.json: put it in the folder, or"
            " give it with --config, source.config or publish(config=...)"
        )
    if not (is_known_family(config) and (sizes := Sizes.of(config))):
        raise invalid(
            "Megatron's shards are converted only for plain Llama, Mistral and Qwen models, and"
            f" this is {config.get('model_type')!r}: {STREAM_INSTEAD}"
        )
    return sizes


def merge(
    ranks: Sequence[Rank], config: Mapping[str, Any], merger: Merger
) -> dict[str, StoredTensor]:
    """A rank's names may start with `model0.`, `model1.` and so on, for its virtual stages."""
    sizes, tensors = sizes_for(config), {}
    for name, shards in by_tensor_rank(_numbered(ranks, config), merger).items():
        for new_name, tensor in _converted(name, shards, sizes, merger):
            if new_name in tensors:
                raise invalid(f"two of Megatron's tensors would both be {new_name}")
            tensors[new_name] = tensor.named(new_name)
    sizes.require_shapes(tensors)
    sizes.require_whole(tensors)
    if config.get("tie_word_embeddings") and HEAD in tensors:
        owners = {"the first stage": tensors[EMBEDDING], "the last stage": tensors.pop(HEAD)}
        merger.one_of([Shard(*each) for each in owners.items()])
    return tensors


def _numbered(
    ranks: Sequence[Rank], config: Mapping[str, Any]
) -> Iterator[tuple[Rank, str, StoredTensor]]:
    """Gives layers and experts their global numbers. Each stage counts its own from 0."""
    held, layers = [], defaultdict(set)
    for rank in ranks:
        for name, tensor in rank.tensors.items():
            chunk = re.match(r"model(\d+)\.", name)
            stage = (int(chunk[1]) if chunk else 0, rank.on("pipeline")[0])
            plain = unwrapped(name[chunk.end() :] if chunk else name)
            held.append((rank, stage, plain, tensor))
            if layer := _LAYER.fullmatch(plain):
                layers[stage].add(int(layer["number"]))
    order = [(stage, number) for stage in sorted(layers) for number in sorted(layers[stage])]
    position = {key: index for index, key in enumerate(order)}
    for rank, stage, name, tensor in held:
        if not (layer := _LAYER.fullmatch(name)):
            yield rank, name, tensor
            continue
        rest = layer["rest"]
        if (expert := _EXPERT.fullmatch(rest)) and (local := expert["number"] or expert["suffix"]):
            index, size = rank.on("expert")
            count = config.get("num_experts") or config.get("num_local_experts") or 0
            rest = f"mlp.experts.{index * (count // size) + int(local)}.{expert['rest']}"
        yield rank, f"decoder.layers.{position[stage, int(layer['number'])]}.{rest}", tensor


def _converted(name: str, shards: list[Shard], sizes: Sizes, merger: Merger) -> _Named:
    tensors = [each.tensor for each in shards]
    if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        padded = joined(tensors, 0)
        kept = rows(padded, 0, min(sizes.vocabulary, padded.spec.shape[0]))
        yield HEAD if name.startswith("output") else EMBEDDING, kept
        return
    if name == "decoder.final_layernorm.weight":
        yield "model.norm.weight", merger.one_of(shards)
        return
    layer = _LAYER.fullmatch(name)
    prefix, rest = (f"model.layers.{layer['number']}.", layer["rest"]) if layer else ("", "")
    kind = rest.rpartition(".")[2]
    if rest in _WHOLE:
        yield prefix + _WHOLE[rest], merger.one_of(shards)
    elif rest == "self_attention.linear_proj.weight":
        yield f"{prefix}self_attn.o_proj.weight", joined(tensors, 1)
    elif rest in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias"):
        for part, tensor in _queries_keys_values(joined(tensors, 0), sizes):
            yield f"{prefix}self_attn.{part}_proj.{kind}", tensor
    elif mlp := _MLP.fullmatch(rest):
        prefix += mlp["block"].replace("shared_experts", "shared_expert")
        if mlp["stage"] == "1":  # each rank has its gate rows, and then its up rows
            gates, ups = zip(*map(halves, tensors), strict=True)
            yield f"{prefix}gate_proj.{kind}", joined(gates, 0)
            yield f"{prefix}up_proj.{kind}", joined(ups, 0)
        else:
            down = joined(tensors, 1) if kind == "weight" else merger.one_of(shards)
            yield f"{prefix}down_proj.{kind}", down
    else:
        raise invalid(f"Megatron's {name} is not converted: {STREAM_INSTEAD}")


def _queries_keys_values(packed: StoredTensor, sizes: Sizes) -> _Named:
    """Each key head lies between its own query heads and its value head."""
    head, queries = sizes.head_size, sizes.heads // sizes.kv_heads * sizes.head_size
    group = queries + 2 * head
    if packed.spec.shape[0] != sizes.kv_heads * group:
        raise invalid(
            f"{packed.spec.name} has {packed.spec.shape[0]} rows, but the heads in config.json"
            f" imply {sizes.kv_heads * group}: a rank is missing, or it is another model's"
        )
    for part, skip, size in (("q", 0, queries), ("k", queries, head), ("v", queries + head, head)):
        starts = range(skip, packed.spec.shape[0], group)
        yield part, joined([rows(packed, start, start + size) for start in starts], 0)
