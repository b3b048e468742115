"""Reads pickles as plain data. No name in one is ever imported or called.

Each allowed name stands for a function here, or for an inert record of what it was given.
"""

import io
import pickle
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

from weightsync.errors import SyncError

MAX_BYTES = 256 << 20
_MAX_DEPTH = 200
# What trainers keep beside their weights: settings, descriptions of shards, and random states.
_RECORDED = re.compile(
    r"(megatron|deepspeed|transformer_engine|torch\.distributed|torch\._C\._distributed)\.[\w.]+"
    r"|torch\.(\w+Storage|Tensor|device|serialization\._get_layout|storage\.UntypedStorage)"
    r"|torch\.(bool|b?float\w+|complex\d+|u?int\d+|nn\.parameter\.Parameter)"
    r"|torch\.(_utils\._rebuild_(wrapper_subclass|meta_tensor_no_storage)|_C\._nn\.gelu)"
    r"|torch\.nn\.functional\.(gelu|relu|silu)"
    r"|numpy\.(dtype|ndarray|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|(builtins|__builtin__)\.(bytearray|bytes|dict|frozenset|int|list|set|slice)"
    r"|(builtins|__builtin__)\.getattr"  # how some Pythons write an enum's member
    r"|argparse\.Namespace|types\.SimpleNamespace|collections\.defaultdict|datetime\.timedelta"
    r"|pathlib\.(_local\.)?\w*Path|_codecs\.encode|_io\.BytesIO"
    r"|signal\.(Signals|SIG[A-Z]+\d?)"
)


class Record:
    """An object as its pickle describes it. A subclass stands for one name."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, values: Any) -> None:
        pass

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def fields(self) -> dict[str, Any]:
        """From its dict and its slots."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}


def _with_state(build: Any, kind: Any, arguments: Any, state: Any) -> Any:
    """For torch's subclasses of Tensor. `build` can only be one of our own."""
    built = build(*arguments)
    if isinstance(built, Record):
        built.name, built.state = kind.name, state
    return built


_PLAIN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": dict,
    "torch.Size": tuple,
    "torch._tensor._rebuild_from_type_v2": _with_state,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
}


class _Reader(pickle._Unpickler):  # the one in C lets a file make it allocate gigabytes
    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012
    stack: list[Any]

    def __init__(self, data: bytes, where: object, builders: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._where, self._builders = where, builders

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if builder := self._builders.get(full):
            return builder
        if _RECORDED.fullmatch(full):
            return type("Record", (Record,), {"name": full})
        raise SyncError(
            "CheckpointInvalid",
            f"{self._where} asks for {full[:200]!r}, which is not on the allow-list for pickles:"
            " nothing was run",
        )

    def persistent_load(self, identity: Any) -> Any:
        return self._builders["storage"](*identity)

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Record):
            target.state = state
        elif not isinstance(target, dict):  # torch gives a state dict attributes
            raise ValueError("it alters a tensor")

    dispatch[pickle.BUILD[0]] = _build  # type: ignore[assignment]

    def _refuse(self) -> None:
        raise ValueError("it has an instruction that no checkpoint needs")

    for _code in (pickle.BYTEARRAY8, pickle.EXT1, pickle.EXT2, pickle.EXT4):
        dispatch[_code[0]] = _refuse  # type: ignore[assignment]


def _limit_tuples(code: bytes) -> None:
    """Hashing a tuple recurses in C, so a deep one would crash or hang the process."""
    build = _Reader.dispatch[code[0]]

    def build_and_measure(reader: Any) -> None:
        build(reader)
        pending, nested = [reader.stack[-1]], 0
        while pending:
            inner = [each for each in pending.pop() if type(each) is tuple]
            pending, nested = pending + inner, nested + len(inner)
            if nested > _MAX_DEPTH:
                raise ValueError("its tuples are nested too deeply")

    _Reader.dispatch[code[0]] = build_and_measure


for _each in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
    _limit_tuples(_each)

# What code that picks through a file's contents raises when they are not as expected.
MALFORMED = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    struct.error,
)


def load(data: bytes, where: object, builders: Mapping[str, Any] | None = None) -> Any:
    try:
        return _Reader(data, where, {**_PLAIN, **(builders or {})}).load()
    except MALFORMED as error:
        message = f"{where} is not a valid pickle: {str(error) or 'it ends early'}"
        raise SyncError("CheckpointInvalid", message) from error


def dtype_of(record: Any) -> str:
    return str(record.name).removeprefix("torch.")
