import contextlib

import pytest

from hack import lab
from tests.models import free_port


@pytest.fixture(scope="session")
def start_vllm(tmp_path_factory):
    """Starts real vLLM on loopback, for as long as the returned context lasts."""

    @contextlib.contextmanager
    def start(model, *flags, **environment):
        port, log = free_port(), tmp_path_factory.mktemp("vllm") / "log"
        command = lab.vllm_command(
            model, "127.0.0.1", port, "--dtype=float32", "--skip-tokenizer-init", *flags
        )
        with lab.running(command, lab.cpu_environment() | environment, log) as process:
            lab.wait_until_serving(f"http://127.0.0.1:{port}", process, log)
            yield f"http://127.0.0.1:{port}"

    return start


@pytest.fixture(scope="session")
def vllm(start_vllm, models):
    with start_vllm(models / "boot", *lab.WEIGHT_TRANSFER) as url:
        yield url


@pytest.fixture(scope="session")
def vllm_tp2(start_vllm, models):
    with start_vllm(models / "boot", *lab.WEIGHT_TRANSFER, "--tensor-parallel-size=2") as url:
        yield url
