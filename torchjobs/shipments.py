"""Puts weights and adapters into the form that an engine takes them in."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from weightsync.contract import GroupOrder
from weightsync.engines.base import Parcel
from weightsync.files import PinnedFile
from weightsync.manifest import TensorSpec
from weightsync.packing import pack, sending_order
from weightsync.store import Version
from weightsync.stored import StoredTensor
from weightsync.torchjobs.headroom import require_headroom
from weightsync.torchjobs.layouts.peft import PREFIX

_TORCH_BYTES = 400 << 20


@dataclass(frozen=True, eq=False)
class Shipment:
    """A run of broadcasts: where the bytes lie, and what the engine is told of them."""

    stored: Mapping[str, StoredTensor]
    parcel: Parcel

    @property
    def nbytes(self) -> int:
        return sum(bucket[-1].end for bucket in self.parcel.buckets)


def of_weights(
    stored: Mapping[str, StoredTensor], tensors: Sequence[TensorSpec], group: GroupOrder
) -> Shipment:
    return Shipment(
        stored, Parcel(tensors, pack(tensors, group.packing, group.bucket_bytes), group)
    )


def of_adapter(
    stored: Mapping[str, StoredTensor], config: Mapping[str, object], group: GroupOrder
) -> Shipment:
    named = as_peft_names(stored)
    tensors = sending_order(each.spec for each in named.values())
    buckets = pack(tensors, "flattened", group.bucket_bytes)
    if buckets[1:]:
        buckets = pack(tensors, "per-tensor", group.bucket_bytes)
    return Shipment(named, Parcel(tensors, buckets, group, config))


def as_peft_names(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {PREFIX + name: each.named(PREFIX + name) for name, each in stored.items()}


def zeros(specs: Sequence[TensorSpec]) -> dict[str, StoredTensor]:
    source = PinnedFile(Path("/dev/zero"))
    return {spec.name: StoredTensor.at(spec, source, 0) for spec in specs}


def pickled(adapter: Version, fillers: Sequence[TensorSpec], ranks: int) -> bytes:
    # Each rank of each engine is sent a copy, in base64 and inside JSON.
    require_headroom(
        _TORCH_BYTES + adapter.manifest.nbytes * (2 + 4 * ranks), "sending the adapter"
    )
    from weightsync.torchjobs.tensors import to_torch

    named = as_peft_names({**adapter.checkpoint.tensors, **zeros(fillers)})
    data = pickle.dumps({name: to_torch(each) for name, each in named.items()})
    adapter.checkpoint.require_intact()
    return data
