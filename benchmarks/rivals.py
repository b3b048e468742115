"""The usual ways to get a model to many servers. Each is timed until the last has it in memory.

Run as a program, this is one receiver, which takes its orders on standard input.
"""

import contextlib
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from benchmarks.network import SENDER

_STORE_PORT, _FILE_PORT, _BUCKET_BYTES = 29400, 29401, 128 << 20


class Rivals:
    def __init__(self, hosts: list[list[str]], tensors: dict[str, torch.Tensor]):
        self._tensors, self._groups = tensors, itertools.count()
        self._memory = torch.cat([each.view(-1).view(torch.uint8) for each in tensors.values()])
        self._store = dist.TCPStore(SENDER, _STORE_PORT, is_master=True, wait_for_workers=False)
        self._files = socket.create_server((SENDER, _FILE_PORT))
        command = [sys.executable, "-m", "benchmarks.rivals", str(len(self._memory))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self._receivers = [subprocess.Popen([*prefix, *command], **pipes) for prefix in hosts]
        self._hear(len(hosts))

    def close(self) -> None:
        for each in self._receivers:
            each.communicate()
        self._files.close()
        del self._store

    def one_copy(self) -> float:
        """One TCP connection, from memory."""
        return self._downloads(1, lambda connection: connection.sendall(self._memory.numpy()))

    def save_and_download(self, count: int) -> float:
        def send(connection: socket.socket) -> None:
            with path.open("rb") as file:  # all but its header
                connection.sendfile(file, path.stat().st_size - len(self._memory))

        with tempfile.TemporaryDirectory() as scratch:
            started = time.monotonic()
            save_file(self._tensors, path := Path(scratch, "model.safetensors"))
            return time.monotonic() - started + self._downloads(count, send)

    def group_per_server(self, count: int) -> float:
        return self._broadcast([[number] for number in range(count)], self._buckets())

    def per_tensor_gloo(self, count: int) -> float:
        return self._broadcast([[*range(count)]], [each.nbytes for each in self._tensors.values()])

    def bucketed_gloo(self, count: int) -> float:
        return self._broadcast([[*range(count)]], self._buckets())

    def _buckets(self) -> list[int]:
        return [len(each) for each in self._memory.split(_BUCKET_BYTES)]

    def _downloads(self, count: int, send) -> float:
        def serve(_: int) -> None:
            with self._files.accept()[0] as connection:
                send(connection)

        started = time.monotonic()
        for number in range(count):
            self._tell(number, None)
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(serve, range(count)))
        self._hear(count)
        return time.monotonic() - started

    def _broadcast(self, groups: list[list[int]], sizes: list[int]) -> float:
        """Forming the groups is not timed."""
        formed = []
        for members in groups:
            name = str(next(self._groups))
            for rank, number in enumerate(members, 1):
                self._tell(number, [name, rank, len(members) + 1, sizes])
            formed.append(_join(self._store, name, 0, len(members) + 1))
        self._hear(count := sum(map(len, groups)))
        started = time.monotonic()
        with ThreadPoolExecutor(len(formed)) as pool:
            list(pool.map(lambda group: _take_part(group, self._memory, sizes), formed))
        self._hear(count)
        return time.monotonic() - started

    def _tell(self, number: int, order: object) -> None:
        print(json.dumps(order), file=self._receivers[number].stdin)

    def _hear(self, count: int) -> None:
        for each in self._receivers[:count]:
            assert each.stdout.readline() == "done\n"


def _join(store, name: str, rank: int, size: int):
    return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size)


def _take_part(group, memory: torch.Tensor, sizes: list[int]) -> None:
    for piece in memory.split(sizes):
        group.broadcast(piece, 0).wait()


def _receive(nbytes: int) -> None:
    memory, store = torch.zeros(nbytes, dtype=torch.uint8), dist.TCPStore(SENDER, _STORE_PORT)
    print("done", flush=True)
    for order in map(json.loads, sys.stdin):
        if order:
            group = _join(store, *order[:3])
            print("done", flush=True)
            _take_part(group, memory, order[3])
        else:
            with contextlib.closing(socket.create_connection((SENDER, _FILE_PORT))) as connection:
                assert connection.makefile("rb").readinto(memory.numpy()) == nbytes
        print("done", flush=True)


if __name__ == "__main__":
    _receive(int(sys.argv[1]))
