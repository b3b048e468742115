import contextlib

import pytest

from hack import lab
from tests.engines.subject import KEY
from tests.models import free_port
from weightsync.engines.sglang import Sglang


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
def start_sglang(tmp_path_factory):
    @contextlib.contextmanager
    def start(release, model, *flags, **extra):
        port, log = free_port(), tmp_path_factory.mktemp("sglang") / "log"
        command = [lab.RUNTIME / "sglang" / release / "bin/python", "-m", "sglang.launch_server"]
        command += [*lab.sglang_flags(model, "127.0.0.1", port), "--skip-tokenizer-init", *flags]
        environment = {**lab.cpu_environment(), **Sglang.environment, "SGLANG_ADMIN_API_KEY": KEY}
        with lab.running(command, environment | extra, log) as process:
            lab.wait_until_serving(f"http://127.0.0.1:{port}", process, log)
            yield f"http://127.0.0.1:{port}"

    return start


@pytest.fixture(scope="session")
def sglang(start_sglang, models):
    with start_sglang("1.0.1", models / "boot") as url:
        yield url


@pytest.fixture(scope="session")
def older_sglang(start_sglang, models):
    with start_sglang("0.5.23", models / "boot", f"--admin-api-key={KEY}") as url:
        yield url


@pytest.fixture(scope="session")
def vllm(start_vllm, models):
    with start_vllm(models / "boot", *lab.WEIGHT_TRANSFER) as url:
        yield url


@pytest.fixture(scope="session")
def vllm_tp2(start_vllm, models):
    with start_vllm(models / "boot", *lab.WEIGHT_TRANSFER, "--tensor-parallel-size=2") as url:
        yield url
