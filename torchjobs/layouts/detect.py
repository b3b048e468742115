"""Tells which layout a checkpoint has, and opens it if it is finished."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightsync.errors import SyncError
from weightsync.store import Checkpoint
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts import autotp, dcp, fsdp, hf, megatron_files, naming, peft
from weightsync.torchjobs.layouts.merging import Merger, invalid
from weightsync.torchjobs.layouts.pickles import MALFORMED


@dataclass(frozen=True)
class _Layout:
    name: str
    marks: tuple[str, ...]  # any of these files shows it
    read: Callable[[Path, Mapping[str, Any], Merger], dict[str, StoredTensor]]
    needs_config: bool = False


_LAYOUTS = (
    *(
        _Layout(name, (each.index, each.single, each.shards), each.read)
        for name, each in (("hf", hf.SAFETENSORS), ("hf-bin", hf.PICKLED))
    ),
    _Layout("autotp", (autotp.FILES,), autotp.read, needs_config=True),
    _Layout("fsdp", (fsdp.FILES,), fsdp.read),
    _Layout("megatron", (megatron_files.RANK_FOLDERS,), megatron_files.read_rank_files, True),
    _Layout("dcp", (dcp.METADATA, dcp.FILES), dcp.read),
)
_NOT_READ = {
    "*.gguf": "a GGUF file",
    **dict.fromkeys(("*_model_states.pt", "*/*_model_states.pt"), "DeepSpeed's own checkpoint"),
    "*/.zarray": "a zarr checkpoint",
}
_ADAPTERS = {peft.WEIGHTS: hf.SAFETENSORS, peft.PICKLED: hf.PICKLED}


def saved_at(folder: Path) -> int | None:
    """None if it holds no weights of its own."""
    for pattern in (*_ADAPTERS, *(mark for layout in _LAYOUTS for mark in layout.marks)):
        for path in _matches(folder, pattern):
            with contextlib.suppress(FileNotFoundError):
                return path.stat().st_mtime_ns
    return None


def is_whole(folder: Path) -> bool:
    return _layout_of(folder) is not None


def adapter_file(path: Path) -> Path | None:
    if path.name in _ADAPTERS:
        return path
    return next((path / name for name in _ADAPTERS if os.path.lexists(path / name)), None)


def _matches(folder: Path, pattern: str) -> Iterator[Path]:
    if "*" in pattern:
        yield from folder.glob(pattern)
    elif os.path.lexists(folder / pattern):
        yield folder / pattern


def _layout_of(folder: Path) -> _Layout | None:
    found = (each for each in _LAYOUTS for mark in each.marks if any(_matches(folder, mark)))
    layout = next(found, None)
    if layout and layout.name == "dcp" and megatron_files.wrote(folder):
        return _Layout("megatron-dist", layout.marks, megatron_files.read_distributed, True)
    return layout


def open_checkpoint(path: Path, configs: Sequence[Path] = ()) -> Checkpoint:
    """`path` is a folder, or a lone file. The first of `configs` that exists is its config."""
    if any(path.match(each) for each in (hf.SAFETENSORS.shards, hf.PICKLED.shards)) or any(
        path.match(each) for each in (autotp.FILES, fsdp.FILES, dcp.FILES, megatron_files.RANK_FILE)
    ):
        raise invalid(f"{path} is only one shard: name its folder")
    try:
        if weights := adapter_file(path):
            return _open_adapter(path, weights)
        return _open_whole(path, configs)
    except FileNotFoundError as error:
        raise SyncError("CheckpointUnfinished", f"{error.filename} is missing") from error
    except OSError as error:
        raise invalid(f"cannot read {error.filename}: {error.strerror}") from error
    except (*MALFORMED, StopIteration) as error:
        raise invalid(f"{path} is not as its layout should be: {error!r}") from error


def _open_adapter(path: Path, weights: Path) -> Checkpoint:
    folder = weights.parent
    stored = naming.unwrap(path, _ADAPTERS[weights.name].read_file(weights))
    config = hf.read_json(folder / peft.CONFIG)
    if not stored:
        raise invalid(f"{path} holds no tensors")
    if _layout_of(path) in _LAYOUTS[:2]:
        raise invalid(f"{folder} holds both a whole model and an adapter: give each a folder")
    tensors, settings = peft.read_adapter(folder, stored, config)
    base = config.get("base_model_name_or_path")
    return Checkpoint(folder, "peft", tensors, settings, base if isinstance(base, str) else None)


def _open_whole(path: Path, configs: Sequence[Path]) -> Checkpoint:
    folder, merger = path.parent if path.is_file() else path, Merger()
    layout = _lone_file(path) if path.is_file() else _layout_of(path)
    if layout is None:
        raise _nothing_in(folder)
    config_file = next((each for each in (*configs, folder / hf.CONFIG) if each.exists()), None)
    config = hf.read_json(config_file) if config_file else {}
    config.pop("peft_type", None)  # which marks a manifest as an adapter's
    if layout.needs_config and not config:
        raise invalid(
            f"{folder} holds {layout.name} shards, which need the model's Hugging Face"
            " config.json: put it in the folder, or give it with --config or source.config"
        )
    tensors = naming.as_saved(path, layout.read(folder, config, merger), config)
    if not tensors:
        raise invalid(f"{path} holds no tensors")
    return Checkpoint(folder, layout.name, tensors, config, None, config_file, merger.copies)


def _lone_file(path: Path) -> _Layout:
    pickled = path.suffix in (".bin", ".pt", ".pth")
    name, kind = ("hf-bin", hf.PICKLED) if pickled else ("hf", hf.SAFETENSORS)
    return _Layout(name, (), lambda *_: kind.read_file(path))


def _nothing_in(folder: Path) -> SyncError:
    for pattern, description in _NOT_READ.items():
        if any(folder.glob(pattern)):
            advice = "save a Hugging Face model beside it, or use publish()"
            return invalid(f"{folder} holds {description}, which is not read: {advice}")
    message = f"{folder} has no {hf.SINGLE} and no {hf.INDEX}, nor another layout's files"
    return SyncError("CheckpointUnfinished", message)
