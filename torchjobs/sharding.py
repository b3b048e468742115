"""How a tensor-parallel rank cuts and joins whole tensors to make one parameter."""

import re
from dataclasses import dataclass

from weightsync.engines.blueprint import Layer, Parameter
from weightsync.manifest import TensorSpec
from weightsync.torchjobs.experts import STACKS

_Shape = tuple[int, ...]


@dataclass(frozen=True)
class Cut:
    """Indices `start` to `stop` of a tensor along one axis; with no axis, the whole tensor."""

    tensor: str
    axis: int | None = None
    start: int = 0
    stop: int = 0


@dataclass(frozen=True)
class Recipe:
    """A parameter's elements: these cuts one after another, then zeros."""

    cuts: tuple[Cut, ...]
    zeros: int = 0


def shape_faults(parameter: Parameter, parts: list[TensorSpec], *, exact: bool) -> list[str]:
    """Unless `exact`, the engine may transpose a weight or divide a fused one in its own way."""
    if parameter.layer.quantised or (len(parts) > 1 and not exact):
        return []
    shapes = whole_shapes(parameter, parts)
    return [
        f"{part.name} has shape {list(part.shape)}, but the engine needs {list(shape)}"
        for part, shape in zip(parts, shapes or (), strict=shapes is not None)
        if part.shape != shape and (exact or _differs_loosely(parameter.layer, part.shape, shape))
    ]


def _differs_loosely(layer: Layer, given: _Shape, needed: _Shape) -> bool:
    # On several ranks, an unknown model may also copy or split a weight in its own way.
    comparable = layer.kind != "norm" and layer.tp_size == 1 and len(given) == len(needed)
    return comparable and sorted(given) != sorted(needed)


def whole_shapes(parameter: Parameter, parts: list[TensorSpec]) -> list[_Shape] | None:
    layer, attribute = parameter.layer, parameter.name.rpartition(".")[2]
    if layer.kind == "other" or attribute not in ("weight", "bias"):
        return None
    columns = layer.columns * layer.tp_size if layer.kind == "row" else layer.columns
    tail = () if attribute == "bias" or layer.kind == "norm" else (columns,)
    if layer.kind == "embedding":
        return [(layer.vocabulary, *tail)]
    if layer.kind != "column":
        return [(layer.rows, *tail)] if len(parts) == 1 else None
    if (local := _local_rows(layer, len(parts))) is None:
        return None
    rows = [size * layer.tp_size for size in local]
    if layer.attention and layer.attention.kv_heads == 1 and ".qkv_proj." in parameter.name:
        if len(parts) == 1:
            return None if layer.tp_size > 1 else [(rows[0], *tail)]
        # With fewer key heads than ranks, several ranks hold a copy of each.
        given = parts[1].shape[0] if parts[1].shape else 0
        if given and given % local[1] == 0 and rows[1] % given == 0:
            rows[1:] = given, given
    return [(size, *tail) for size in rows]


def _local_rows(layer: Layer, parts: int) -> list[int] | None:
    if parts < 3:
        return [layer.rows // parts] * parts
    if layer.attention is None:
        return None
    queries = layer.attention.heads * layer.attention.head_size
    keys = layer.attention.kv_heads * layer.attention.head_size
    return [queries, keys, layer.rows - queries - keys]


def recipe_for(parameter: Parameter, parts: list[TensorSpec]) -> Recipe | None:
    layer, rank = parameter.layer, parameter.tp_rank % parameter.layer.tp_size
    if layer.quantised:
        return None
    if ".experts." in parameter.name and parts[0].name != parameter.name:
        return _experts_recipe(parameter, parts)
    if layer.kind == "other" and layer.tp_size > 1:
        return None
    if layer.kind == "embedding":
        start = min(rank * layer.rows, layer.vocabulary)
        stop = min(start + layer.rows, layer.vocabulary)
        width = layer.columns if len(parts[0].shape) == 2 else 1
        return Recipe((_cut(parts[0], 0, start, stop),), (layer.rows - stop + start) * width)
    if layer.tp_size == 1 or (layer.kind == "row" and len(parts[0].shape) == 1):
        return Recipe(tuple(Cut(part.name) for part in parts))
    if layer.kind == "row":
        return Recipe((_cut(parts[0], 1, rank * layer.columns, (rank + 1) * layer.columns),))
    local = _local_rows(layer, len(parts))
    if local is None or (len(parts) == 1 and re.search(r"\.(qkv|gate_up)_proj\.", parameter.name)):
        return None  # fused in the checkpoint already, so the cut points are the model's secret
    cuts = []
    for part, rows in zip(parts, local, strict=True):
        shards = part.shape[0] // rows if part.shape and rows else 0
        start = rank * shards // layer.tp_size * rows
        cuts.append(_cut(part, 0, start, start + rows))
    return Recipe(tuple(cuts))


def _experts_recipe(parameter: Parameter, parts: list[TensorSpec]) -> Recipe | None:
    """Right for unsplit experts, unless the engine's kernels rearrange them."""
    if not (pattern := STACKS.get(parameter.name.rpartition(".")[2])):
        return None
    names = [part.name for part in parts if re.search(rf"\.({pattern})(\.weight)?$", part.name)]
    return Recipe(tuple(Cut(name) for name in names)) if names else None


def _cut(tensor: TensorSpec, axis: int, start: int, stop: int) -> Cut:
    size = tensor.shape[axis] if axis < len(tensor.shape) else 0
    if not size or (start == 0 and stop >= size):
        return Cut(tensor.name)
    return Cut(tensor.name, axis, min(start, size), min(stop, size))
