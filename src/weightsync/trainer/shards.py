"""Which elements of a tensor this rank holds: all, a DTensor's shard, or ZeRO-3's partition."""

import math
from typing import Any, NamedTuple

import torch

from weightsync.boxes import Box, Index, boxes_of_range
from weightsync.errors import SyncError


class Local(NamedTuple):
    data: torch.Tensor  # the boxes' elements, in order
    shape: Index  # of the whole tensor
    boxes: list[Box]
    group: tuple[int, int] | None = None  # this rank among those that share the tensor out
    is_copy: bool = False  # another rank of that group has the same elements

    def cut_from(self, whole: torch.Tensor) -> torch.Tensor:
        """The same elements of another tensor, in the shape of `data`."""
        pieces = [whole[box.within(Box.whole(self.shape))].reshape(-1) for box in self.boxes]
        return torch.cat([*pieces, whole.new_empty(0)]).view(self.data.shape)


def local_of(name: str, tensor: Any) -> Local:
    if hasattr(tensor, "ds_tensor"):
        return _of_zero3(name, tensor)
    if hasattr(tensor, "device_mesh"):
        return _of_dtensor(tensor)
    plain = type(tensor).__name__ in ("Tensor", "Parameter", "Buffer")
    if not plain or tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        kind = "on the meta device" if plain and tensor.is_meta else f"a {type(tensor).__name__}"
        raise SyncError(
            "InvalidArgument", f"{name} is {kind}: publish a plain, dense tensor for it"
        )
    shape = tuple(tensor.shape)
    return Local(tensor, shape, [Box.whole(shape)])


def gathered(tensor: Any) -> torch.Tensor:
    """All ranks that share the tensor must call this together."""
    if hasattr(tensor, "ds_tensor"):
        partition, group = tensor.ds_tensor.to(tensor.device), tensor.ds_process_group
        parts = [
            torch.empty_like(partition) for _ in range(torch.distributed.get_world_size(group))
        ]
        torch.distributed.all_gather(parts, partition, group)
        return torch.cat(parts)[: tensor.ds_numel].view(tensor.ds_shape)
    whole: torch.Tensor = tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor
    return whole


def _of_zero3(name: str, parameter: Any) -> Local:
    """Each rank has an equal run of the flattened tensor, padded at the end."""
    partition, group, shape = parameter.ds_tensor, parameter.ds_process_group, parameter.ds_shape
    if partition.numel() != partition.ds_numel or hasattr(partition, "ds_quant_scale"):
        raise SyncError("InvalidArgument", f"ZeRO-3 keeps {name} on NVMe or quantised: gather it")
    rank, size = torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
    start, stop = (min(parameter.ds_numel, n * partition.ds_numel) for n in (rank, rank + 1))
    boxes = [*boxes_of_range(tuple(shape), start, stop)]
    return Local(partition.view(-1)[: stop - start], tuple(shape), boxes, (rank, size))


def _of_dtensor(tensor: Any) -> Local:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if (coordinate := mesh.get_coordinate()) is None:
        return Local(tensor.to_local(), shape, [], is_copy=True)
    rank = sum(at * math.prod(mesh.shape[axis + 1 :]) for axis, at in enumerate(coordinate))
    group, splits = (rank, mesh.size()), _splits(tensor.placements, tuple(mesh.shape))
    if splits is None:
        return Local(tensor.full_tensor(), shape, [Box.whole(shape)], group, rank > 0)
    box = Box.whole(shape)
    for mesh_axis, axis in splits:  # as torch.chunk cuts, so the last may be short or empty
        size = box.sizes[axis]
        step = -(-size // mesh.shape[mesh_axis])
        skipped = min(size, step * coordinate[mesh_axis])
        box = box.cut(axis, box.starts[axis] + skipped, min(step, size - skipped))
    data = tensor.to_local()
    if data.numel() != box.elements:
        raise SyncError("InvalidArgument", "a DTensor's shard is not where its placements say")
    is_copy = any(at for n, at in enumerate(coordinate) if tensor.placements[n].is_replicate())
    return Local(data, shape, [box], group, is_copy)


def _splits(placements: Any, mesh: Index) -> list[tuple[int, int]] | None:
    """Mesh and tensor axes, in the order of cutting. None if a rank's elements are not one box."""
    plain, strided = [], []
    for mesh_axis, placement in enumerate(placements):
        kind = type(placement).__name__
        if kind == "Shard":
            plain.append((mesh_axis, placement.dim))
        elif kind == "_StridedShard":
            strided.append((mesh_axis, placement.dim))
        elif kind != "Replicate":
            return None
    # FSDP2 over tensor parallelism cuts within each tensor-parallel shard.
    for mesh_axis, axis in strided:
        before = math.prod(mesh[n] for n, other in plain if other == axis and n > mesh_axis)
        if placements[mesh_axis].split_factor != before or len(strided) > 1:
            return None
    return plain + strided
