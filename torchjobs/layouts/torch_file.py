"""Finds the tensors in what torch.save wrote, without torch and without reading their bytes."""

import io
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightsync.errors import SyncError
from weightsync.files import PinnedFile
from weightsync.manifest import ITEM_SIZES, TensorSpec
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts import naming, pickles

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
}
_ZIP_HEADER = struct.Struct("<4s22xHH")
_MAX_DIMENSIONS = 8


class _Window(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, file: PinnedFile, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        data = bytearray(left if size < 0 else min(size, left))
        self._file.read_into(memoryview(data), self._start + self._position)
        self._position += len(data)
        return bytes(data)


@dataclass(frozen=True)
class _Storage:
    dtype: str | None
    offset: int
    nbytes: int


def load(file: PinnedFile, start: int = 0, size: int | None = None) -> Any:
    """The saved object, with a nameless StoredTensor for each tensor."""
    size = file.size if size is None else size
    window = _Window(file, start, size)
    _require_archive(file, window.read(64), whole=start + size <= file.size)
    try:
        archive = zipfile.ZipFile(window)
        entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if any(each.compress_type != zipfile.ZIP_STORED for each in entries.values()):
            raise ValueError("it has been compressed")
        if entries["data.pkl"].compress_size > pickles.MAX_BYTES:
            raise ValueError(f"its pickle is over {pickles.MAX_BYTES >> 20} MiB")
        if "byteorder" in entries and archive.open(entries["byteorder"]).read(8) != b"little":
            raise ValueError("it is not little-endian")
        pickled = archive.read(entries["data.pkl"])
    except zipfile.BadZipFile as error:
        message = f"{file.path} is truncated or damaged: {error}"
        raise SyncError("CheckpointUnfinished", message) from error
    except (*pickles.MALFORMED, RuntimeError) as error:
        message = f"{file.path} is not as torch.save writes it: {error}"
        raise SyncError("CheckpointInvalid", message) from error

    def storage(_: str, kind: Any, key: str, *__: Any) -> _Storage:
        entry = entries[f"data/{key}"]
        window.seek(entry.header_offset)
        magic, *lengths = _ZIP_HEADER.unpack(window.read(_ZIP_HEADER.size))
        offset = entry.header_offset + _ZIP_HEADER.size + sum(lengths)
        if magic != b"PK\3\4" or offset + entry.file_size > size:
            raise ValueError(f"the storage {key} is not where the archive says")
        dtype = _STORAGES.get(pickles.dtype_of(kind).removesuffix("Storage"))
        return _Storage(dtype, start + offset, entry.file_size)

    def typed(stored: _Storage, *layout: Any) -> StoredTensor:
        return _tensor(file, stored, stored.dtype, *layout[:3], *layout[5:])

    def untyped(stored: _Storage, *layout: Any) -> StoredTensor:
        return _tensor(file, stored, pickles.dtype_of(layout[5]), *layout[:3], *layout[6:])

    builders = {
        "storage": storage,
        "torch._utils._rebuild_tensor_v2": typed,
        "torch._utils._rebuild_tensor_v3": untyped,
    }
    return pickles.load(pickled, file.path, builders)


def _require_archive(file: PinnedFile, head: bytes, *, whole: bool) -> None:
    if not whole or len(head) < 4:
        raise SyncError("CheckpointUnfinished", f"{file.path} is truncated")
    if head.startswith(b"version "):
        message = f"{file.path} is a Git LFS pointer; run `git lfs pull`"
        raise SyncError("CheckpointInvalid", message)
    if not head.startswith(b"PK"):
        message = f"{file.path} is not an archive as torch.save has written since torch 1.6"
        raise SyncError("CheckpointInvalid", message)


def _tensor(
    file: PinnedFile,
    stored: _Storage,
    dtype: str | None,
    first: int,
    shape: Any,
    strides: Any,
    flags: Any = None,
) -> StoredTensor:
    if dtype is None or dtype not in ITEM_SIZES:
        raise ValueError(f"a tensor has the unsupported dtype {dtype}")
    numbers = (first, *shape, *strides)
    if not all(type(each) is int and each >= 0 for each in numbers) or len(shape) != len(strides):
        raise ValueError("a tensor's shape or strides are not counts")
    if len(shape) > _MAX_DIMENSIONS or (flags and any(flags.values())):
        raise ValueError("a tensor has too many dimensions, or is a negated or conjugate view")
    spec, item_size = TensorSpec("", dtype, tuple(shape)), ITEM_SIZES[dtype]
    tensor = StoredTensor.at(spec, file, stored.offset + first * item_size, tuple(strides))
    if spec.nbytes and first * item_size + tensor.chunks[0].span(item_size) > stored.nbytes:
        raise ValueError("a tensor reaches past its storage")
    if spec.nbytes > max(stored.nbytes, 64 << 20):  # a few bytes could claim to be terabytes
        raise ValueError("a tensor is far larger than its storage")
    return tensor


def tensors_of(state: Any, where: object) -> dict[str, StoredTensor]:
    """Names the tensors of a state dict."""
    if not isinstance(state, Mapping):
        raise SyncError("CheckpointInvalid", f"{where} does not hold a state dict")
    tensors = {}
    for name, value in state.items():
        if isinstance(name, str) and "_extra_state" in name:
            continue
        if not (isinstance(name, str) and isinstance(value, StoredTensor)):
            kind = value.kind if isinstance(value, pickles.Record) else type(value).__name__
            label = name[:200] if isinstance(name, str) else "an entry"
            message = f"in {where}, {label} is a {kind.strip('_')} and not a plain tensor"
            raise SyncError("CheckpointInvalid", message)
        tensors[name] = value.named(name)
    return tensors


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    state = load(PinnedFile(path))
    nested = state.items() if isinstance(state, dict) and not _is_model(state) else ()
    if models := {str(key): each for key, each in nested if _is_model(each)}:
        state = models[naming.the_model_among(path, [*models])]
    return tensors_of(state, path)


def _is_model(state: object) -> bool:
    return isinstance(state, dict) and any(
        str(key).endswith("weight") and isinstance(each, StoredTensor)
        for key, each in state.items()
    )
