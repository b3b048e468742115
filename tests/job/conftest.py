import tempfile
import threading

import pytest

from tests.models import free_port
from weightsync.contract import JobIdentity
from weightsync.operator.job_client import JobClient
from weightsync.operator.pods import Container
from weightsync.torchjobs.job import Job
from weightsync.torchjobs.server import JobServer

CONTAINER = Container("default", "trainer", "main", "key", "127.0.0.1")


@pytest.fixture
def job(on_cpu, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    identity = JobIdentity("owner", "build", "127.0.0.1", free_port(), "secret")
    with JobServer(identity) as server:
        server.job = Job()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        client = JobClient(CONTAINER, identity, lambda delay: None)
        yield client
        for group in client.state().groups:
            client.close(group.order.attempt)
        client.stop()
        client.forget()
        server.shutdown()
