"""Runs in the trainer's pod. For each line that it is sent, publishes a step and waits for it."""

import socket
import time
from pathlib import Path

from safetensors.torch import load_file

import weightsync

steps = {
    path.parent.name: {name: each.clone() for name, each in load_file(path).items()}
    for path in Path("/shared").glob("step-*/model.safetensors")
}
with socket.create_server(("", 9000)) as server:
    connection = server.accept()[0]
    for line in connection.makefile():
        step, name = line.split()
        started = time.monotonic()
        weightsync.publish(steps[step], name).wait(90)
        connection.sendall(f"{time.monotonic() - started}\n".encode())
