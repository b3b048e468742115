"""Opens Megatron's two kinds of checkpoint: a file for each rank, and a distributed one."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from weightsync import grid
from weightsync.errors import SyncError, some_of
from weightsync.files import PinnedFile
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts import dcp, megatron, torch_file
from weightsync.torchjobs.layouts.merging import Merger, invalid, joined, unstacked
from weightsync.torchjobs.layouts.ranks import Rank

RANK_FOLDERS, RANK_FILE, COMMON = "mp_rank_[0-9][0-9]*/", "model_optim_rng.pt", "common.pt"
_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?")
_SIZES = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "expert": "expert_model_parallel_size",
}


def read_rank_files(
    folder: Path, config: Mapping[str, Any], merger: Merger
) -> dict[str, StoredTensor]:
    megatron.sizes_for(config)
    numbers = {
        path: [int(each) for each in match.groups() if each]
        for path in sorted(folder.glob(RANK_FOLDERS))
        if (match := _FOLDER.fullmatch(path.name))
    }
    saved = {path: torch_file.load(PinnedFile(path / RANK_FILE)) for path in numbers}
    settings, *_ = map(_settings, saved.values())
    sizes = _grid_sizes(folder, settings, [*numbers.values()], config)
    axes = [axis for axis in _SIZES if axis == "tensor" or sizes[axis] > 1]
    ranks = []
    for path, state in saved.items():
        place = {axis: [rank, sizes[axis]] for axis, rank in zip(axes, numbers[path], strict=False)}
        place["expert_tensor"] = [numbers[path][0] % sizes["expert_tensor"], sizes["expert_tensor"]]
        if len(numbers[path]) != len(axes) or grid.fault_of(place):
            raise invalid(f"{path} does not fit the saved sizes: it is from another save")
        tensors = {
            (f"{key}." if key != "model" else "") + name: tensor
            for key in state
            if isinstance(key, str) and re.fullmatch(r"model\d*", key)
            for name, tensor in torch_file.tensors_of(_filled(state[key]), path / RANK_FILE).items()
        }
        ranks.append(Rank(path.name, place, tensors))
    if missing := grid.missing_from([rank.place for rank in ranks]):
        raise SyncError("CheckpointUnfinished", f"{folder} is missing {some_of(missing)}")
    return megatron.merge(ranks, config, merger)


def _filled(state: Mapping[str, Any]) -> dict[str, Any]:
    if "language_model" in state:
        raise invalid(f"Megatron's legacy model is not converted: {megatron.STREAM_INSTEAD}")
    return {name: value for name, value in state.items() if value is not None}


def _settings(state: Mapping[str, Any]) -> Mapping[str, Any]:
    settings: Mapping[str, Any] = getattr(state.get("args"), "fields", {})
    megatron.require_convertible(settings)
    return settings


def _grid_sizes(
    folder: Path, settings: Mapping[str, Any], numbers: list[list[int]], config: Mapping[str, Any]
) -> dict[str, int]:
    if settings.get(_SIZES["tensor"]):
        sizes = {axis: int(settings.get(key) or 1) for axis, key in _SIZES.items()}
    elif "moe" in config["model_type"] and len(numbers[0]) == 2:
        raise invalid(f"{folder} has no saved args to tell pipeline ranks from expert ranks")
    else:
        counts = [max(ranks) + 1 for ranks in zip(*numbers, strict=False)]
        sizes = dict.fromkeys(_SIZES, 1) | dict(zip(_SIZES, counts, strict=False))
    own = settings.get("expert_tensor_parallel_size")
    return sizes | {"expert_tensor": int(own or sizes["tensor"])}


def wrote(folder: Path) -> bool:
    """Whether a torch distributed checkpoint is Megatron's."""
    return any((folder / name).exists() for name in (COMMON, "metadata.json"))


def read_distributed(
    folder: Path, config: Mapping[str, Any], merger: Merger
) -> dict[str, StoredTensor]:
    """Its offsets are global, so it is like one rank that has everything."""
    megatron.sizes_for(config)
    if (folder / COMMON).exists():
        _settings(torch_file.load(PinnedFile(folder / COMMON)))
    stored, tensors = dcp.read(folder, config, merger), {}
    for key, tensor in stored.items():
        if key.endswith("_w") and (up := stored.get(key[:-1] + "v")):
            tensors[key[:-2]] = joined([tensor, up], 0)
        elif not (key.endswith("_v") and key[:-1] + "w" in stored):
            tensors[key] = tensor
    named = dict(each for key, tensor in tensors.items() for each in _unstack(key, tensor))
    return megatron.merge([Rank(folder.name, {}, named)], config, merger)


def _unstack(key: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Layers, and then experts, lie along leading axes where the key has no number for them."""
    if stack := re.search(r"decoder\.layers\.(?!\d)|mlp\.experts\.(experts\.)", key):
        before = key[: stack.start(1)] if stack[1] else key[: stack.end()]
        for number, each in enumerate(unstacked(tensor)):
            yield from _unstack(f"{before}{number}.{key[stack.end() :]}", each)
    else:
        yield key, tensor
