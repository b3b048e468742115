from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from weightsync.manifest import ITEM_SIZES, TensorSpec
from weightsync.packing import Piece, pack, sending_order

shapes = st.lists(st.integers(0, 9), max_size=3).map(tuple)
tensor_lists = st.lists(st.tuples(st.sampled_from(sorted(ITEM_SIZES)), shapes), max_size=20).map(
    lambda rows: sending_order(TensorSpec(f"t{i}", *row) for i, row in enumerate(rows))
)
packings = st.sampled_from(["aligned", "unpadded", "per-tensor"])
sizes = st.integers(16, 600)


def of_bytes(*counts):
    return [
        TensorSpec(name, "uint8", (count,)) for name, count in zip("abcd", counts, strict=False)
    ]


@given(tensor_lists, packings, sizes)
def test_every_byte_is_sent_once_in_order_and_aligned_for_its_dtype(tensors, packing, size):
    buckets = pack(tensors, packing, size)
    sent = [
        (p.tensor, byte) for bucket in buckets for p in bucket for byte in range(p.start, p.stop)
    ]
    assert sent == [(tensor.name, byte) for tensor in tensors for byte in range(tensor.nbytes)]
    item_size = {tensor.name: ITEM_SIZES[tensor.dtype] for tensor in tensors}
    for bucket in buckets:
        assert all(left.end <= right.offset for left, right in pairwise(bucket))
        assert all(piece.offset % item_size[piece.tensor] == 0 for piece in bucket)


@given(tensor_lists, sizes)
def test_aligned_buckets_never_pass_their_size(tensors, size):
    assert all(bucket[-1].end <= size for bucket in pack(tensors, "aligned", size))


@pytest.mark.parametrize(
    ("packing", "expected"),
    [
        ("aligned", [[("a", 0, 5, 0), ("b", 0, 16, 16)], [("b", 16, 35, 0)], [("d", 0, 4, 0)]]),
        ("unpadded", [[("a", 0, 5, 0), ("b", 0, 35, 5), ("d", 0, 4, 40)]]),
        ("per-tensor", [[("a", 0, 5, 0)], [("b", 0, 35, 0)], [("d", 0, 4, 0)]]),
    ],
)
def test_known_layouts(packing, expected):
    buckets = pack(of_bytes(5, 35, 0, 4), packing, 40)
    assert buckets == [[Piece(*piece) for piece in bucket] for bucket in expected]


def test_ten_thousand_tiny_tensors_share_one_bucket():
    tensors = [TensorSpec(f"t{index}", "float32", (3,)) for index in range(10_000)]
    assert len(pack(tensors, "aligned", 1 << 20)) == 1


def test_layers_go_in_numeric_order():
    names = ["layers.10.w", "layers.2.w", "layers.1.w"]
    ordered = sending_order(TensorSpec(name, "float32", (4,)) for name in names)
    assert [tensor.name for tensor in ordered] == names[::-1]


@given(tensor_lists, st.randoms(), sizes)
def test_flattened_buckets_hold_whole_blocks_back_to_back_and_aligned(tensors, rng, size):
    specs = {
        spec.name: spec
        for spec in (
            replace(t, name=f"layers.{rng.randrange(4)}.mlp.{t.name}.weight") for t in tensors
        )
        if spec.nbytes
    }
    buckets = pack(sending_order(specs.values()), "flattened", size)
    assert sorted(piece.tensor for bucket in buckets for piece in bucket) == sorted(specs)
    blocks = [{piece.tensor.split(".")[1] for piece in bucket} for bucket in buckets]
    assert sum(map(len, blocks)) == len(set().union(*blocks))
    for bucket, held in zip(buckets, blocks, strict=True):
        assert bucket[-1].end == sum(specs[piece.tensor].nbytes for piece in bucket)
        assert bucket[-1].end <= size or len(held) == 1
        assert all(piece.offset % ITEM_SIZES[specs[piece.tensor].dtype] == 0 for piece in bucket)
