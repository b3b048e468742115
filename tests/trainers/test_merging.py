"""Shards of random sizes and grids merge to the tensors that they were cut from."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from weightsync import stored
from weightsync.boxes import Box, boxes_of_range, tile
from weightsync.errors import SyncError
from weightsync.manifest import TensorSpec
from weightsync.store import Checkpoint, Shard, seal
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts import megatron, tensor_parallel
from weightsync.torchjobs.layouts.merging import Merger
from weightsync.torchjobs.layouts.ranks import Rank

shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


class InMemory:
    path = Path("memory")

    def __init__(self, data):
        self.data = data

    def intact(self):
        return True

    def read_into(self, buffer, offset):
        buffer[:] = self.data[offset : offset + buffer.nbytes]


def store(array, name="w", order="C"):
    array = np.array(array, np.int32, order=order)
    strides = tuple(each // 4 for each in array.strides)
    file = InMemory(b"junk" + array.tobytes("A"))
    return StoredTensor.at(TensorSpec(name, "int32", array.shape), file, 4, strides)


def read(tensor, size=stored.BLOCK_BYTES):
    data = b"".join(bytes(each) for each in tensor.blocks(0, tensor.spec.nbytes, size))
    return np.frombuffer(data, np.int32).reshape(tensor.spec.shape)


def counted(shape, start=0):
    return np.arange(start, start + math.prod(shape)).reshape(shape)


@st.composite
def tilings(draw, box):
    if not box.sizes or draw(st.integers(0, 2)) == 0 or not box.elements:
        return [box]
    axis = draw(st.integers(0, len(box.sizes) - 1))
    start, size = box.starts[axis], box.sizes[axis]
    cut = draw(st.integers(0, size))
    sides = box.cut(axis, start, cut), box.cut(axis, start + cut, size - cut)
    return [each for side in sides for each in (draw(tilings(side)) if 0 < cut < size else [side])]


@given(shapes, st.data())
def test_any_tiling_reads_back_in_any_blocks(shape, data):
    truth, whole, merger = counted(shape), Box.whole(shape), Merger()
    boxes = data.draw(tilings(whole))
    boxes = data.draw(st.permutations(boxes + data.draw(st.lists(st.sampled_from(boxes)))))
    orders = st.sampled_from("CF")
    placed = [
        (b.starts, Shard("", store(truth[b.within(whole)], "w", data.draw(orders)))) for b in boxes
    ]
    with pytest.MonkeyPatch.context() as patch:  # so that reads are split up, as large ones are
        patch.setattr(stored, "_SMALL_READ_BYTES", data.draw(st.sampled_from([8, 1 << 15])))
        assert (read(merger.tiled(shape, placed), 4 * data.draw(st.integers(1, 50))) == truth).all()


@given(shapes.filter(bool), st.data())
def test_tile_agrees_with_counting(shape, data):
    boxes = data.draw(tilings(Box.whole(shape)))
    for _ in range(data.draw(st.integers(0, 2))):  # a move keeps the count of elements
        box = boxes.pop(data.draw(st.integers(0, len(boxes) - 1)))
        boxes.append(box.cut(0, data.draw(st.integers(0, shape[0])), box.sizes[0]))
    boxes = boxes[data.draw(st.integers(0, 1)) :]
    counts = np.zeros([2 * size for size in shape], int)
    for box in boxes:
        counts[box.within(Box.whole(shape))] += 1
    exact = counts.sum() == math.prod(shape) and (counts[tuple(map(slice, shape))] == 1).all()
    assert tile(boxes, shape) == exact


@given(shapes, st.data())
def test_a_flat_range_is_its_boxes_in_order(shape, data):
    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    boxes = boxes_of_range(shape, start, stop)
    flat = [n for box in boxes for n in np.ravel(counted(shape)[box.within(Box.whole(shape))])]
    assert flat == [*range(start, stop)]


def a_llama(layers, kv_heads, per_group, head, inner, vocabulary, hidden=3):
    config = {
        "model_type": "qwen2",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": kv_heads * per_group,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
    }
    queries, keys = kv_heads * per_group * head, kv_heads * head
    each_layer = {
        "self_attn.o_proj.weight": (hidden, queries),
        "mlp.down_proj.weight": (hidden, inner),
    }
    for name, rows in (("q", queries), ("k", keys), ("v", keys)):
        each_layer |= {
            f"self_attn.{name}_proj.weight": (rows, hidden),
            f"self_attn.{name}_proj.bias": (rows,),
        }
    each_layer |= {f"mlp.{name}_proj.weight": (inner, hidden) for name in ("gate", "up")}
    each_layer |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    sizes = {f"model.layers.{n}.{k}": v for n in range(layers) for k, v in each_layer.items()}
    sizes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (vocabulary, hidden))
    sizes |= {"model.norm.weight": (hidden,)}
    return config, {
        name: counted(shape, 10_000 * n) for n, (name, shape) in enumerate(sizes.items())
    }


def merged(merge, ranks, config):
    merger = Merger()
    ranks = [
        Rank(str(place), place, {k: store(v, k) for k, v in held.items()}) for place, held in ranks
    ]
    checkpoint = Checkpoint(Path(), "", merge(ranks, config, merger), config, copies=merger.copies)
    return {
        name: read(each).tolist() for name, each in seal("v", checkpoint).checkpoint.tensors.items()
    }


def assert_merges_and_detects(merge, ranks, config, truth, data):
    assert merged(merge, data.draw(st.permutations(ranks)), config) == {
        k: v.tolist() for k, v in truth.items()
    }
    place, held = data.draw(st.sampled_from(ranks))
    name = data.draw(st.sampled_from([name for name in held if held[name].size]))
    with pytest.raises(SyncError, match="disagree about"):
        merged(merge, [*ranks, (place, held | {name: held[name] + 1})], config)
    if rest := [each for each in ranks if each[0] != place]:
        with pytest.raises(SyncError, match="has no|is missing|no rank holds"):
            merged(merge, rest, config)


@settings(max_examples=40)
@given(st.data())
def test_megatron_over_any_grid(data):
    tensor, pipeline, virtual, copies = (data.draw(st.integers(1, n)) for n in (4, 3, 2, 2))
    depths = [data.draw(st.integers(1, 2)) for _ in range(virtual * pipeline)]
    groups, per_group, vocabulary = (data.draw(st.integers(1, n)) for n in (3, 2, 9))
    config, truth = a_llama(sum(depths), groups, per_group, tensor, 2 * tensor, vocabulary)

    def layer_of(number, rank):
        def get(name):
            return truth[f"model.layers.{number}.{name}"]

        def mine(array, axis=0):
            return np.split(array, tensor, axis)[rank]

        def packed(kind):
            by_group = zip(
                *(np.split(get(f"self_attn.{p}_proj.{kind}"), groups) for p in "qkv"), strict=True
            )
            return mine(np.concatenate([piece for group in by_group for piece in group]))

        return {
            **{f"self_attention.linear_qkv.{kind}": packed(kind) for kind in ("weight", "bias")},
            "self_attention.linear_qkv.layer_norm_weight": get("input_layernorm.weight"),
            "self_attention.linear_proj.weight": mine(get("self_attn.o_proj.weight"), 1),
            "mlp.linear_fc1.layer_norm_weight": get("post_attention_layernorm.weight"),
            "mlp.linear_fc1.weight": np.concatenate(
                [mine(get(f"mlp.{p}_proj.weight")) for p in ("gate", "up")]
            ),
            "mlp.linear_fc2.weight": mine(get("mlp.down_proj.weight"), 1),
        }

    def padded(name, rank):
        return np.split(np.pad(truth[name], ((0, -vocabulary % (4 * tensor)), (0, 0))), tensor)[
            rank
        ]

    ranks = []
    for rank, stage in itertools.product(range(tensor), range(pipeline)):
        held = {}
        for chunk in range(virtual):
            turn = chunk * pipeline + stage
            for local in range(depths[turn]):
                layer = layer_of(sum(depths[:turn]) + local, rank)
                held |= {f"model{chunk}.decoder.layers.{local}.{k}": v for k, v in layer.items()}
        if stage == 0:
            held["model0.embedding.word_embeddings.weight"] = padded(
                "model.embed_tokens.weight", rank
            )
        if stage == pipeline - 1:
            held[f"model{chunk}.output_layer.weight"] = padded("lm_head.weight", rank)
            held[f"model{chunk}.decoder.final_layernorm.weight"] = truth["model.norm.weight"]
        ranks += [({"tensor": [rank, tensor], "pipeline": [stage, pipeline]}, held)] * copies
    assert_merges_and_detects(megatron.merge, ranks, config, truth, data)


@settings(max_examples=40)
@given(st.data())
def test_autotp_with_any_unequal_shards(data):
    size, per_group, head = (data.draw(st.integers(1, n)) for n in (4, 3, 3))
    kv_heads, widths = ([data.draw(st.integers(1, 3)) for _ in range(size)] for _ in range(2))
    config, truth = a_llama(2, sum(kv_heads), per_group, head, sum(widths), 5 * size)
    keys = [head * each for each in kv_heads]
    queries = [per_group * each for each in keys]
    cuts = {"q_proj": queries, "o_proj": queries, "k_proj": keys, "v_proj": keys}
    cuts |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), widths)
    cuts |= {"lm_head": [5] * size} if data.draw(st.booleans()) else {}

    def shard(name, rank):
        if (module := name.split(".")[-2]) not in cuts:
            return truth[name]
        return np.split(
            truth[name], np.cumsum(cuts[module]), int(module in ("o_proj", "down_proj"))
        )[rank]

    ranks = [({"tensor": [n, size]}, {name: shard(name, n) for name in truth}) for n in range(size)]
    assert_merges_and_detects(
        tensor_parallel.merge, ranks * data.draw(st.integers(1, 2)), config, truth, data
    )


def test_packed_gate_and_up_and_shared_key_heads():
    config, truth = a_llama(1, 1, 2, 2, 4, 5)
    gate, up = (truth.pop(f"model.layers.0.mlp.{each}_proj.weight") for each in ("gate", "up"))
    packed, ranks = "model.layers.0.mlp.gate_up_proj.weight", []
    for rank in range(2):
        held = {
            k: np.split(v, 2, int("q_proj" not in k))[rank]
            for k, v in truth.items()
            if any(m in k for m in ("q_proj", "o_proj", "down"))
        }
        held[packed] = np.concatenate([np.split(each, 2)[rank] for each in (gate, up)])
        ranks.append(({"tensor": [rank, 2]}, truth | held))
    truth[packed] = np.concatenate([gate, up])
    assert merged(tensor_parallel.merge, ranks, config) == {k: v.tolist() for k, v in truth.items()}
