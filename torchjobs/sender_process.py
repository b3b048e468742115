"""The child process that holds one group's communicator. `sender.py` is the other end."""

import errno
import os
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from weightsync.contract import Backend, GroupOrder
from weightsync.engines import DRIVERS
from weightsync.errors import Problem, SyncError

if TYPE_CHECKING:
    import torch


def main(descriptor: int) -> None:
    # If memory runs out, the kernel should take this process and leave the trainer.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # torch warns about every peer that has no reverse DNS name, as most pods do not.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    parent = Connection(descriptor)
    with suppress(EOFError, BrokenPipeError):
        try:
            _serve(parent)
        except SyncError as error:
            parent.send(error.problem)
        except (ImportError, OSError, RuntimeError) as error:
            parent.send(Problem("SenderFailed", f"the sender failed: {error}"[:500]))
    os._exit(1)  # a clean exit could wait on a collective


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes here
    os._exit(1)


def _serve(parent: Connection) -> None:
    order: GroupOrder = parent.recv()
    kind = DRIVERS[order.engine].wire
    listener = None
    if kind == "engine_hosted":
        _require_free(order.host, order.port)
    else:
        listener = _listen(order.host, order.port)
    for name, value in order.environment.items():  # torch reads some as it is imported
        os.environ.setdefault(name, value)

    from weightsync.torchjobs.pipeline import Pipeline
    from weightsync.torchjobs.wires.engine_hosted import EngineHosted
    from weightsync.torchjobs.wires.process_group import ProcessGroup
    from weightsync.torchjobs.wires.raw_nccl import RawNccl

    device, barrier = _device(order.backend), None
    if listener:
        wire = RawNccl(device) if kind == "raw_nccl" else ProcessGroup(device)
        parent.send(listener.getsockname()[1])
        wire.form(listener, order.world_size, order.join_seconds)
    else:
        wire = hosted = EngineHosted(device)
        parent.send(order.port)
        hosted.dial(order.host, order.port, order.world_size, order.join_seconds)
        barrier = hosted.barrier
    pipeline, barrier_each = Pipeline(device, wire.broadcast), True

    def on_sent(nbytes: int) -> None:
        if barrier and barrier_each:
            barrier()
        parent.send(nbytes)

    while True:
        parent.send(None)  # the last step is done
        if work := parent.recv():
            barrier_each = work[2]
            pipeline.load(*work[:2])
        else:
            pipeline.send(on_sent)
            if barrier and not barrier_each:
                barrier()


def _require_free(host: str, port: int) -> None:
    """An engine that cannot listen there would not say so."""
    try:
        socket.create_connection((host, port), timeout=10).close()
    except ConnectionRefusedError:
        return
    except OSError as error:
        raise SyncError("JoinFailed", f"cannot reach {host} port {port}: {error}") from error
    raise SyncError("PortTaken", f"something listens on {host} port {port} already")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise SyncError(
            "PortTaken" if error.errno == errno.EADDRINUSE else "SenderFailed",
            f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}",
        ) from error


def _device(backend: Backend) -> "torch.device":
    import torch

    if backend == "gloo":
        return torch.device("cpu")
    device = torch.device(os.environ.get("WEIGHTSYNC_DEVICE", "cuda:0"))
    if device.type == "cuda":
        if not torch.cuda.is_available():
            message = "the sender needs a GPU for NCCL, and torch sees none (SGLang also has gloo)"
            raise SyncError("SenderFailed", message)
        torch.cuda.set_device(device.index or 0)
    return device
