"""Decides whether an adapter fits a running engine. Some engines die of one that does not."""

from weightsync.engines.base import AdapterSupport
from weightsync.engines.blueprint import FUSED, Blueprint
from weightsync.errors import SyncError, some_of
from weightsync.manifest import PLAIN_FLOATS, Manifest, TensorSpec
from weightsync.torchjobs.layouts.peft import MATRIX
from weightsync.torchjobs.placement import Finder, role_of
from weightsync.torchjobs.sharding import whole_shapes

# For a module, others that have an axis as long as its rows.
_SAME_SIZE = {
    "q_proj": [("o_proj", 1)],
    "k_proj": [("v_proj", 0)],
    "v_proj": [("k_proj", 0)],
    "gate_proj": [("up_proj", 0)],
    "up_proj": [("gate_proj", 0)],
}


def require_fit(
    blueprint: Blueprint, support: AdapterSupport, adapter: Manifest, base: Manifest | None
) -> None:
    """`base` is the whole version beneath it, unless that is the engine's boot weights."""
    faults = [
        f"{tensor.name} is {tensor.dtype}"
        for tensor in adapter.tensors.values()
        if tensor.dtype not in PLAIN_FLOATS
    ]
    if support.max_rank and adapter.config["r"] > support.max_rank:
        faults.append(
            f"the adapter has rank {adapter.config['r']}, but the engine was started with a"
            f" highest LoRA rank of {support.max_rank}"
        )
    if not support.fractional_alpha and (alpha := adapter.config["lora_alpha"]) % 1:
        faults.append(f"the engine takes only a whole number as lora_alpha, and not {alpha}")
    if support.modules is not None:
        allowed = {part for each in support.modules for part in _siblings(each)}
        if extra := sorted({*adapter.config["target_modules"]} - allowed):
            faults.append(f"the engine's LoRA target modules leave out {some_of(extra)}")
    weights = _adapted_weights(adapter)
    needed = {name: each.shape for name, each in base.tensors.items()} if base else {}
    if base is None and blueprint.parameters:
        shapes = _shapes_in(blueprint, weights)
    else:
        shapes = {name: needed.get(name) for name in needed or weights}
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        if name not in shapes and ".experts." not in name:
            faults.append(f"the engine has no {module} to adapt")
        elif (shape := shapes.get(name)) and shape != weight.shape and _is_plain(base, name):
            faults.append(
                f"the adapter is for a {module} of shape {list(weight.shape)}, but the engine's"
                f" is {list(shape)}"
            )
    if faults:
        raise SyncError("VersionRefused", some_of(faults, separator="; "))


def fillers(blueprint: Blueprint, adapter: Manifest, base: Manifest | None) -> list[TensorSpec]:
    """Matrices that, as zeros, complete each fused layer of which the adapter has only parts."""
    weights, unfused = _adapted_weights(adapter), {each.name for each in blueprint.parameters}
    shapes = {role_of(name): each.shape for name, each in weights.items()}
    missing = {}
    for name, weight in weights.items():
        block, _, module = name.removesuffix(".weight").rpartition(".")
        for sibling in () if name in unfused else _siblings(module):
            if (absent := f"{block}.{sibling}.weight") in weights or module in FUSED:
                continue
            if base and absent in base.tensors and _is_plain(base, absent):
                rows = base.tensors[absent].shape[0]
            else:
                like = [(sibling, 0), *_SAME_SIZE.get(sibling, ())]
                found = ((shapes.get(role_of(f"{block}.{m}.weight")), axis) for m, axis in like)
                rows = next((shape[axis] for shape, axis in found if shape), 0)
            if not rows:
                raise SyncError(
                    "VersionRefused",
                    f"the engine needs LoRA on {sibling} wherever it is on {module}, and does not"
                    f" reveal the size to fill in: add {sibling} to target_modules",
                )
            rank, prefix = adapter.config["r"], f"{block}.{sibling}.lora_"
            for side, shape in (("A", (rank, weight.shape[1])), ("B", (rows, rank))):
                missing[prefix + side] = TensorSpec(f"{prefix}{side}.weight", weight.dtype, shape)
    return [*missing.values()]


def _siblings(module: str) -> tuple[str, ...]:
    return FUSED.get(module) or next((p for p in FUSED.values() if module in p), (module,))


def _is_plain(base: Manifest | None, name: str) -> bool:
    """Quantised weights may be packed into another shape."""
    return base is None or name not in base.tensors or base.tensors[name].dtype in PLAIN_FLOATS


def _adapted_weights(adapter: Manifest) -> dict[str, TensorSpec]:
    """The weight that each pair of matrices multiplies out to."""
    weights = {}
    for name, tensor in adapter.tensors.items():
        if (match := MATRIX.fullmatch(name)) and match["side"] == "B":
            columns = adapter.tensors[f"{match['module']}.lora_A.weight"].shape[1]
            weight = f"{match['module']}.weight"
            weights[weight] = TensorSpec(weight, tensor.dtype, (tensor.shape[0], columns))
    return weights


def _shapes_in(
    blueprint: Blueprint, weights: dict[str, TensorSpec]
) -> dict[str, tuple[int, ...] | None]:
    """The engine's linear weights under the adapter's names, with their shapes where known."""
    finder = Finder(weights, {parameter.name for parameter in blueprint.parameters})
    shapes: dict[str, tuple[int, ...] | None] = {}
    for parameter in blueprint.parameters:
        if parameter.name.endswith(".bias") or ".experts." in parameter.name:
            continue
        # A quantised layer may call its weight something else.
        names = finder.sources(parameter.name.rpartition(".")[0] + ".weight")
        # Keys and values have one shape, so either can stand in for the other.
        given = [weights[name] for name in reversed(names) if name in weights]
        parts = [weights.get(name) or given[0] for name in names] if given else []
        exact = parts and (len(names) == 1 or parameter.name.split(".")[-2] != "fused_qkv_a_proj")
        known = whole_shapes(parameter, parts) if exact else None
        shapes |= dict(zip(names, known, strict=True)) if known else dict.fromkeys(names)
    return shapes
