import contextlib
import dataclasses
import socket
import socketserver
import tempfile
import threading
import time
from urllib.parse import urlsplit

import pytest

from tests.relay.crew import Hand
from weightsync.contract import JobIdentity
from weightsync.torchjobs.job import Job
from weightsync.torchjobs.server import JobServer


@pytest.fixture
def serving():
    def serve(server):
        stack.enter_context(server)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)

    with contextlib.ExitStack() as stack:
        yield serve


@pytest.fixture
def hire(serving, monkeypatch):
    """Starts a job in this process."""

    def start(*engine):
        server = JobServer(JobIdentity("owner", "build", "127.0.0.1", 0, f"secret-{len(hands)}"))
        identity = dataclasses.replace(server.identity, port=server.server_address[1])
        server.job = Job()
        serving(server)
        hands.append(hand := Hand(identity, *engine))
        hand.job = server.job
        return hand

    hands = []
    with tempfile.TemporaryDirectory() as short:  # a socket's path must be
        monkeypatch.setattr(tempfile, "tempdir", short)
        yield start
        for hand in hands:
            hand.client.forget()
            hand.job.stopped.set()


@pytest.fixture
def tap(serving):
    """Comes between a job and its peers. It counts, and can spoil what passes after some bytes."""

    def install(hand, fault=None, after=0):
        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with contextlib.suppress(OSError), socket.create_connection(real) as job:
                    threading.Thread(target=forward, args=(self.request, job), daemon=True).start()
                    while data := job.recv(1 << 14):
                        server.bytes += len(data)
                        if server.bytes > after and not (data := spoiled(data)):
                            return
                        self.request.sendall(data)

        def forward(peer, job):
            with contextlib.suppress(OSError):
                while data := peer.recv(1 << 16):
                    job.sendall(data)

        def spoiled(data):
            time.sleep({"slow": 0.4, "frozen": 60}.get(fault, 0))
            if fault == "corrupt":
                return data[:-1] + bytes([data[-1] ^ 1])
            return None if fault == "cut" else data

        url = urlsplit(hand.client.address.url)
        real, server = (
            (url.hostname, url.port),
            socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler),
        )
        server.daemon_threads, server.bytes = True, 0
        serving(server)
        hand.address = dataclasses.replace(
            hand.address, url=f"http://127.0.0.1:{server.server_address[1]}"
        )
        return server

    return install
