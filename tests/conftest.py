import contextlib
import os
import threading

import pytest
from hypothesis import settings

from hack import lab

pytest_plugins = ["tests.relay.fixtures"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.pop("KUBECONFIG", None)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Three tiny Llamas of one architecture, saved by transformers: boot, a and b."""
    from tests.models import save_llama, with_tokenizer

    root = tmp_path_factory.mktemp("models")
    with_tokenizer(save_llama(root / "boot", seed=0))
    save_llama(root / "a", seed=1, max_shard_size="100KB")
    save_llama(root / "b", seed=2)
    return root


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, models):
    """Saved by PEFT: x on every linear layer, and y with another rank and scale on a few."""
    from tests.models import save_adapter

    root = tmp_path_factory.mktemp("adapters")
    save_adapter(root / "x", models / "boot", seed=1)
    few = {"target_modules": ["q_proj", "v_proj"], "r": 16, "use_rslora": True}
    save_adapter(root / "y", models / "boot", seed=2, **few)
    return root


@pytest.fixture
def on_cpu(monkeypatch):
    """Senders and doubles use host memory, and the stand-in for libnccl."""
    for name, value in lab.cpu_environment().items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def start_double(models, on_cpu):
    """Starts a test double in this process. Its `url` is on loopback."""
    from hack.double.engine import Engine
    from hack.double.server import Server
    from weightsync.podhttp import base_url

    def start(model=None, host="127.0.0.1", **options):
        engine = Engine(model or models / "boot", **options)
        server = stack.enter_context(Server(engine, host, 0))
        engine.url = base_url(host, server.server_address[1])
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        stack.callback(engine.thaw.set)
        return engine

    with contextlib.ExitStack() as stack:
        yield start
