"""Finds the tensors in one safetensors file.

The safetensors library maps files and does not tell offsets, so the header is read here.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from weightsync.errors import SyncError
from weightsync.files import PinnedFile
from weightsync.manifest import TensorSpec
from weightsync.stored import StoredTensor

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    file = PinnedFile(path)
    try:
        header, start = _header(file)
        header.pop("__metadata__", None)
        tensors, position = {}, 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            spec = _spec(name, entry)
            if entry["data_offsets"] != [position, position + spec.nbytes]:
                raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
            tensors[name] = StoredTensor.at(spec, file, start + position)
            position += spec.nbytes
        _require_size(file, start + position)
        if file.size > start + position:
            raise ValueError(f"{file.size - start - position} bytes follow its last tensor")
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        message = f"{path} is not a valid safetensors file: {error}"
        raise SyncError("CheckpointInvalid", message) from error
    return tensors


def _header(file: PinnedFile) -> tuple[Any, int]:
    prefix = _read(file, 0, 8)
    if prefix == b"version ":
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    length = int.from_bytes(prefix, "little")
    if not 0 < length <= _MAX_HEADER_BYTES:
        raise ValueError(f"its header claims to be {length} bytes long")
    return json.loads(_read(file, 8, length)), 8 + length


def _spec(name: str, entry: Any) -> TensorSpec:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"{name} has the unsupported dtype {entry['dtype']}")
    shape = tuple(entry["shape"])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{name} has the shape {entry['shape']}")
    return TensorSpec(name, _DTYPES[entry["dtype"]], shape)


def _read(file: PinnedFile, offset: int, size: int) -> bytearray:
    _require_size(file, offset + size)
    data = bytearray(size)
    file.read_into(memoryview(data), offset)
    return data


def _require_size(file: PinnedFile, size: int) -> None:
    if file.size < size:
        message = f"{file.path} is truncated: it has {file.size} bytes and needs at least {size}"
        raise SyncError("CheckpointUnfinished", message)


def header_for(specs: Iterable[TensorSpec]) -> bytes:
    """The start of a file in which these tensors follow back to back."""
    codes, position = {name: code for code, name in _DTYPES.items()}, 0
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for spec in specs:
        offsets = [position, position := position + spec.nbytes]
        entries[spec.name] = {
            "dtype": codes[spec.dtype],
            "shape": spec.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
