"""Drives a group's collectives in a child process. NCCL never times out, but a child can die."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from weightsync.contract import GroupOrder
from weightsync.errors import Problem, Reason, SyncError
from weightsync.packing import Bucket
from weightsync.stored import StoredTensor
from weightsync.torchjobs.headroom import require_headroom

_START_SECONDS = 180.0  # importing torch from a cold disk, and making a CUDA context
_TORCH_BYTES = 400 << 20
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from weightsync.torchjobs.sender_process import main; main(int(sys.argv[2]))"
)


class Sender:
    """Every failure ends the child, and with it the group."""

    def __init__(self, order: GroupOrder) -> None:
        require_headroom(_TORCH_BYTES, "starting a sender")
        self.order = order
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, json.dumps(sys.path), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # what NCCL prints is no part of a command's output
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self._child = Connection(ours.detach())
        self._tell(order)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_listening(self) -> int:
        """Returns the port. Engines must not be asked to join sooner, or they would block."""
        return int(self._hear(time.monotonic() + _START_SECONDS, "SenderFailed", "start"))

    def wait_until_formed(self) -> None:
        self._hear(time.monotonic() + self.order.join_seconds + 2, "JoinFailed", "form its group")

    def load(
        self,
        tensors: Mapping[str, StoredTensor],
        buckets: Sequence[Bucket],
        deadline: float,
        *,
        request_each: bool = True,
    ) -> None:
        """Unless `request_each`, the engine takes all the buckets in one request."""
        self._tell((tensors, buckets, request_each))
        self._hear(deadline, "SenderFailed", "read its first buckets")

    def send(self, deadline: float, on_sent: Callable[[int], None]) -> None:
        self._tell(None)
        while nbytes := self._hear(deadline, "TransferFailed", "finish the broadcast"):
            on_sent(nbytes)

    def kill(self) -> None:
        """Any thread may call this."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._child.close()
        assert self._process.stdin
        self._process.stdin.close()

    def _tell(self, message: object) -> None:
        try:
            self._child.send(message)
        except OSError as error:
            raise self._died() from error

    def _hear(self, deadline: float, reason: Reason, task: str) -> Any:
        try:
            answered = self._child.poll(max(0.0, deadline - time.monotonic()))
            message = (
                self._child.recv()
                if answered
                else Problem(reason, f"the sender did not {task} in time")
            )
        except (EOFError, OSError) as error:
            raise self._died() from error
        if isinstance(message, Problem):
            self.kill()
            raise SyncError(message.reason, message.message)
        return message

    def _died(self) -> SyncError:
        self.kill()
        return SyncError("SenderFailed", f"the sender ended with status {self._process.returncode}")
