import contextlib
import json

import pytest

from hack import lab
from tests.engines.subject import KEY
from tests.models import free_port, with_tokenizer
from weightsync.engines.sglang import Sglang
from weightsync.podhttp import base_url

LOOPBACK = "127.0.0.1"
# Each takes a minute, and its engine is in `make test` in another form.
EXTENDED_SERVERS = {"older_sglang", "sglang_lora", "vllm_tp2"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if EXTENDED_SERVERS & {*item.fixturenames, *(e for e in parameters if isinstance(e, str))}:
            item.add_marker(pytest.mark.extended)


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """Runs a real engine on loopback, for as long as the returned context lasts."""

    @contextlib.contextmanager
    def start(command_at, environment, host):
        port, log = free_port(), tmp_path_factory.mktemp("engine") / "log"
        url = base_url(host, port)
        with lab.running(command_at(port), lab.cpu_environment() | environment, log) as process:
            lab.wait_until_serving(url, process, log)
            yield url

    return start


@pytest.fixture(scope="session")
def start_vllm(serve):
    def start(model, *flags, home="vllm", host=LOOPBACK, **environment):
        flags = ("--dtype=float32", "--skip-tokenizer-init", *flags)
        program = lab.RUNTIME / home / "bin/vllm"
        return serve(
            lambda port: [program, *lab.vllm_command(model, host, port, *flags)[1:]],
            environment,
            host,
        )

    return start


@pytest.fixture(scope="session")
def start_sglang(serve):
    def start(home, model, *flags, host=LOOPBACK, **environment):
        command = [lab.RUNTIME / home / "bin/python", "-m", "sglang.launch_server"]
        command += ["--skip-tokenizer-init", f"--admin-api-key={KEY}"]
        return serve(
            lambda port: [*command, *lab.sglang_flags(model, host, port), *flags],
            {**Sglang.environment, **environment},
            host,
        )

    return start


@pytest.fixture(scope="session")
def start_swift(serve):
    def start(model, *flags, host=LOOPBACK):
        command = [lab.RUNTIME / "swift/bin/swift", "rollout", "--api_key", KEY]
        return serve(lambda port: [*command, *lab.swift_flags(model, host, port), *flags], {}, host)

    return start


@pytest.fixture(scope="session")
def sglang(start_sglang, models):
    with start_sglang("sglang/1.0.1", models / "boot") as url:
        yield url


@pytest.fixture(scope="session")
def older_sglang(start_sglang, models):
    with start_sglang("sglang/0.5.23", models / "boot") as url:
        yield url


@pytest.fixture(scope="session")
def sglang_lora(start_sglang, models):
    with start_sglang("sglang/1.0.1", models / "boot", *lab.SGLANG_LORA) as url:
        yield url


@pytest.fixture(scope="session")
def vllm(start_vllm, models):
    with start_vllm(models / "boot", *lab.WEIGHT_TRANSFER) as url:
        yield url


@pytest.fixture(scope="session")
def vllm_lora(start_vllm, models):
    """With LoRA on, vLLM reloads layer by layer, and not straight into its parameters."""
    flags = (*lab.WEIGHT_TRANSFER, "--enable-lora")
    with start_vllm(models / "boot", *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as url:
        yield url


@pytest.fixture(scope="session")
def vllm_tp2(start_vllm, models):
    with start_vllm(models / "boot", *lab.WEIGHT_TRANSFER, "--tensor-parallel-size=2") as url:
        yield url


@pytest.fixture(scope="session")
def swift(start_swift, models):
    with start_swift(models / "boot", "--vllm_enable_lora", "true") as url:
        yield url


@pytest.fixture
def start_any(start_vllm, start_sglang, start_swift):
    def start(kind, model, **options):
        if kind == "vllm":
            return start_vllm(model, *lab.WEIGHT_TRANSFER, **options)
        if kind == "sglang":
            return start_sglang("sglang/1.0.1", model, **options)
        family = json.loads((model / "config.json").read_text())["model_type"]
        return start_swift(with_tokenizer(model), "--model_type", family, **options)

    return start
