"""Brings an adapter into the container of an engine that loads adapters only from a path."""

import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO

from weightsync import contract, podhttp
from weightsync.contract import JobAddress, JobState, StageOrder
from weightsync.errors import Problem, SyncError
from weightsync.packing import sending_order
from weightsync.store import Version, seal
from weightsync.stored import BLOCK_BYTES
from weightsync.torchjobs.headroom import require_headroom
from weightsync.torchjobs.layouts import peft
from weightsync.torchjobs.layouts.detect import open_checkpoint
from weightsync.torchjobs.layouts.safetensors_file import header_for
from weightsync.torchjobs.shipments import as_peft_names


def stage(address: JobAddress, adapter: Version, timeout: float) -> None:
    _call(address, "PUT", "/adapter", timeout, _Upload(adapter))


def commit(address: JobAddress, adapter: Version, timeout: float) -> str:
    """Puts the staged adapter in the place of the last, and returns its path."""
    state = _call(address, "POST", f"/adapter/{adapter.digest}", timeout, None)
    return state.adapter_path or ""


def _call(address: JobAddress, method: str, path: str, timeout: float, body: object) -> JobState:
    try:
        reply = podhttp.call(
            method, address.url + path, timeout, headers=address.headers, data=body
        )
        if reply.status == 200:
            return contract.decode(JobState, reply.body)
        problem = contract.decode(Problem, reply.body)
    except (podhttp.NoAnswerError, ValueError) as error:
        problem = Problem("JobUnreachable", str(error))
    raise SyncError(problem.reason, f"the job at {address.url} staged nothing: {problem.message}")


class _Upload:
    """A request's body. With a length, it is sent as it is read and without chunked encoding."""

    def __init__(self, adapter: Version) -> None:
        self._named = as_peft_names(adapter.checkpoint.tensors)
        self._specs = sending_order(each.spec for each in self._named.values())
        order = StageOrder(adapter.digest, dict(adapter.manifest.config))
        self._start = contract.encode(order) + b"\n" + header_for(self._specs)

    def __len__(self) -> int:
        return len(self._start) + sum(spec.nbytes for spec in self._specs)

    def __iter__(self) -> Iterator[bytes]:
        yield self._start
        for spec in self._specs:
            yield from map(bytes, self._named[spec.name].blocks(0, spec.nbytes))


@dataclass(frozen=True)
class _Staged:
    digest: str
    folder: Path
    memory: BinaryIO

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.memory.close()


class Stage:
    """The receiving end. The bytes lie in memory that dies with the container.

    The path stays the same, since the engine reads it again for requests that it has kept.
    """

    def __init__(self) -> None:
        self.path: str | None = None
        self._lock = threading.Lock()
        self._pending: _Staged | None = None
        self._current: _Staged | None = None

    def receive(self, stream: BufferedIOBase, length: int) -> None:
        line = stream.readline(min(length, contract.MAX_MESSAGE_BYTES))
        order, blocks = contract.decode(StageOrder, line), _blocks(stream, length - len(line))
        with self._lock:
            if self._pending:
                self._pending.discard()
            self._pending = None
            try:
                require_headroom(length, "staging the adapter")
                self._pending = _write(order, blocks)
            except OSError as error:
                raise SyncError("TransferFailed", f"cannot stage it: {error}") from error
            finally:
                for _ in blocks:  # a client reads no reply until it has sent everything
                    pass

    def commit(self, digest: str) -> None:
        with self._lock:
            if not (self._pending and self._pending.digest == digest):
                raise SyncError("CommandRefused", "that adapter is not staged")
            link, path = self._pending.folder / "next", scratch_folder() / "adapter"
            link.symlink_to(self._pending.folder)
            link.replace(path)
            if self._current:
                self._current.discard()
            self._current, self._pending, self.path = self._pending, None, str(path)

    def clear(self) -> None:
        if self._current or self._pending:
            shutil.rmtree(scratch_folder(), ignore_errors=True)


def scratch_folder() -> Path:
    """Containers may share a temporary folder, so the name has the mount namespace in it."""
    root = Path(tempfile.gettempdir(), f"weightsync-{os.stat('/proc/self/ns/mnt').st_ino}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(f"{root} belongs to another user")
    return root


def _blocks(stream: BufferedIOBase, length: int) -> Iterator[bytes]:
    while length > 0 and (block := stream.read(min(length, BLOCK_BYTES))):
        length -= len(block)
        yield block


def _write(order: StageOrder, blocks: Iterator[bytes]) -> _Staged:
    folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
    staged = _Staged(order.digest, folder, os.fdopen(os.memfd_create("adapter"), "wb"))
    try:
        staged.memory.writelines(blocks)
        staged.memory.flush()
        (folder / peft.WEIGHTS).symlink_to(f"/proc/{os.getpid()}/fd/{staged.memory.fileno()}")
        (folder / peft.CONFIG).write_text(json.dumps(order.config))
        if seal("staged", open_checkpoint(folder)).digest != order.digest:
            raise SyncError("ChecksumMismatch", "the bytes that arrived are not the adapter's")
    except BaseException:
        staged.discard()
        raise
    return staged
