"""Hands tensors to an engine as torch.multiprocessing's file_system strategy does, without torch.

A bucket is a file in /dev/shm that starts with a count of its users. Whoever maps one also reports
to a manager's socket, and waits for "OK".
"""

import functools
import mmap
import os
import pickle
import shutil
import socketserver
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from weightsync.boxes import strides_of
from weightsync.engines.base import Engine
from weightsync.errors import SyncError
from weightsync.manifest import ITEM_SIZES, TensorSpec
from weightsync.packing import Bucket, pack
from weightsync.store import Version
from weightsync.torchjobs.headroom import require_headroom
from weightsync.torchjobs.receiver import remaining
from weightsync.torchjobs.staging import scratch_folder

_SHM = Path("/dev/shm")
_HEADER_BYTES, _USERS = 64, 1 << 30  # so many that the engine is never the last, and never unlinks
_REPORT = struct.Struct("i?60s0i")  # libshm's AllocInfo: a process, whether it lets go, and a name


class _Manager(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        while len(report := self.rfile.read(_REPORT.size)) == _REPORT.size:
            if not _REPORT.unpack(report)[1]:
                self.wfile.write(b"OK")


@functools.cache
def _start_manager() -> Path:
    """The engine keeps its connection for good, so each job has a socket of its own."""
    path = scratch_folder() / f"shm-{os.urandom(4).hex()}"
    server = socketserver.ThreadingUnixStreamServer(str(path), _Manager)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(60,), daemon=True).start()
    return path


def _manager() -> bytes:
    if not _start_manager().exists():  # something cleaned /tmp, and SGLang would die of it
        _start_manager.cache_clear()
    return bytes(_start_manager())


class SharedTensors:
    """While the engine loads one bucket, the next is filled."""

    def __init__(self, engine: Engine, bucket_bytes: int) -> None:
        self._engine, self._bucket_bytes = engine, bucket_bytes
        self._buckets: list[Bucket] = []
        self._files: list[tuple[Path, memoryview]] = []
        self._pickles: list[bytes] = []
        self._version: Version | None = None

    def prepare(self, version: Version, tensors: Sequence[TensorSpec]) -> None:
        try:
            for path in _SHM.glob(f"{scratch_folder().name}-*"):  # from a job that was killed
                path.unlink()
            # Under a name that it has seen, torch may give back the last version's storage.
            paths = [_SHM / f"{scratch_folder().name}-{os.urandom(8).hex()}" for _ in range(2)]
            capacity = min(self._bucket_bytes, shutil.disk_usage(_SHM).free * 2 // 5)
            self._version, self._buckets = version, pack(tensors, "flattened", capacity)
            sizes = [max((b[-1].end for b in self._buckets[n::2]), default=0) for n in range(2)]
            require_headroom(sum(sizes), "handing the weights to the engine")
            for path, size in zip(paths, sizes, strict=True):
                self._create(path, size)
            manager = _manager()
        except OSError as error:
            raise SyncError(
                "StagingFailed",
                f"cannot hand the weights over in {_SHM}: {error}. Mount a Memory emptyDir there,"
                " with room for twice the largest layer or embedding",
            ) from error
        specs = version.manifest.tensors
        for number, bucket in enumerate(self._buckets):
            path, memory = self._files[number % 2]
            placed = [(specs[piece.tensor], piece.offset) for piece in bucket]
            self._pickles.append(_pickled(manager, path.name, len(memory), placed))
        for number in range(2):
            self._fill(number)

    def load(self, deadline: float) -> None:
        self._engine.begin(remaining(deadline))
        with ThreadPoolExecutor(1) as pool:
            filling: list[Future[None]] = []
            for number, pickled in enumerate(self._pickles):
                if number >= 2:
                    filling.pop(0).result()
                self._engine.load_pickled(pickled, remaining(deadline))
                filling.append(pool.submit(self._fill, number + 2))
        self._engine.finish(remaining(deadline))

    def close(self) -> None:
        for path, _ in self._files:
            path.unlink(missing_ok=True)
        self._files = []

    def _create(self, path: Path, size: int) -> None:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b", 0) as file:
            self._files.append((path, memoryview(b"")))
            os.posix_fallocate(file.fileno(), 0, _HEADER_BYTES + size)
            file.write(struct.pack("i", _USERS))
            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._files[-1] = path, memoryview(memory)[_HEADER_BYTES:]

    def _fill(self, number: int) -> None:
        assert self._version
        tensors, memory = self._version.checkpoint.tensors, self._files[number % 2][1]
        for piece in self._buckets[number] if number < len(self._buckets) else ():
            tensors[piece.tensor].read_into(memory[piece.offset : piece.end])


def _pickled(manager: bytes, name: str, size: int, placed: list[tuple[TensorSpec, int]]) -> bytes:
    """A list of (name, tensor), in which all tensors are views of one shared storage."""
    remember, recall = pickle.BINPUT + b"\xff", pickle.BINGET + b"\xff"
    storage = _call(
        "torch.multiprocessing.reductions.rebuild_storage_filename",
        _named("torch.storage.TypedStorage"),
        *map(_plain, (manager, f"/{name}".encode(), size)),
        _named("torch.uint8"),
    )
    pairs = [
        _plain(spec.name)
        + _call(
            "torch._utils._rebuild_tensor_v3",
            recall,
            _plain(offset // ITEM_SIZES[spec.dtype]),
            *map(_plain, (spec.shape, strides_of(spec.shape), False)),
            _call("collections.OrderedDict"),
            _named(f"torch.{spec.dtype}"),
        )
        + pickle.TUPLE2
        for spec, offset in placed
    ]
    start = pickle.PROTO + b"\x03" + storage + remember + pickle.POP
    return start + pickle.MARK + b"".join(pairs) + pickle.LIST + pickle.STOP


def _named(dotted: str) -> bytes:
    return pickle.GLOBAL + "{0}\n{2}\n".format(*dotted.rpartition(".")).encode()


def _call(function: str, *arguments: bytes) -> bytes:
    return _named(function) + pickle.MARK + b"".join(arguments) + pickle.TUPLE + pickle.REDUCE


def _plain(value: object) -> bytes:
    return pickle.dumps(value, 3)[2:-1]
