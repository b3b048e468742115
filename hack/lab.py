"""Where the lab keeps things, and how its engines are started."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from weightsync import podhttp

REPO = Path(__file__).parent.parent
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
LAB = Path(os.environ.get("WEIGHTSYNC_LAB") or _CACHE / "weightsync-lab")
RUNTIME = LAB / "runtime"
SMOLLM2 = RUNTIME / "models" / "smollm2"
WEIGHT_TRANSFER = ("--weight-transfer-config", '{"backend":"nccl"}')
SGLANG_LORA = (
    "--enable-lora",
    "--max-lora-rank=16",
    "--lora-target-modules=all",
    "--lora-backend=torch_native",
)


def cpu_environment(interface: str = "lo") -> dict[str, str]:
    """For engines and senders that use the stand-in for libnccl."""
    lines = (REPO / "hack/engines/cpu.env").read_text().splitlines()
    library = str(RUNTIME / "nccl" / "libnccl-cpu.so")
    return dict(line.split("=") for line in lines if not line.startswith("#")) | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": interface,
        "SGLANG_HOST_IP": "127.0.0.1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NCCL_SO_PATH": library,
        "VLLM_SERVER_DEV_MODE": "1",
        "WEIGHTSYNC_NCCL_LIBRARY": library,
    }


def vllm_command(model: Path, host: str, port: int, *flags: str) -> list[str]:
    small = "--max-model-len 4096 --max-num-seqs 4 --kv-cache-memory-bytes 100000000"
    cpu = "--enforce-eager --gpu-memory-utilization 0.1 --served-model-name model"
    address = ["--host", host, "--port", str(port)]
    return [
        str(RUNTIME / "vllm/bin/vllm"),
        "serve",
        str(model),
        *address,
        *small.split(),
        *cpu.split(),
        *flags,
    ]


def sglang_flags(model: Path | str, host: str, port: int) -> list[str]:
    small = "--max-total-tokens 4096 --context-length 2048 --max-running-requests 4 --sleep-on-idle"
    cpu = "--device cpu --attention-backend torch_native --sampling-backend pytorch"
    plain = "--disable-overlap-schedule --grammar-backend none --skip-server-warmup --dtype float32"
    return [
        f"--model-path={model}",
        f"--host={host}",
        f"--port={port}",
        *f"{small} {cpu} {plain}".split(),
    ]


def swift_flags(model: Path | str, host: str, port: int) -> list[str]:
    small = "--vllm_max_model_len 2048 --vllm_max_num_seqs 4 --vllm_gpu_memory_utilization 0.1"
    plain = "--model_type llama --template dummy --torch_dtype float32 --vllm_enforce_eager true"
    return [
        *("--model", str(model), "--host", host, "--port", str(port)),
        *("--external_plugins", str(RUNTIME / "swift/swift_cpu.py")),
        *("--vllm_engine_kwargs", '{"kv_cache_memory_bytes":100000000}'),
        *f"{small} {plain}".split(),
    ]


@contextlib.contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen]:
    """Runs a server, and afterwards ends it with all its children."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition: Callable[[], object], what: str, seconds: float = 120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.25)
    return value


def wait_until_serving(url: str, process: subprocess.Popen, log: Path) -> None:
    def serving() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"the engine ended:\n{log.read_text()[-4000:]}")
        with contextlib.suppress(podhttp.NoAnswerError):
            return podhttp.call("GET", f"{url}/health", 5).status == 200
        return False

    wait_until(serving, url, 600)


def ask(url: str, route: str, body: object = None, **options: object):
    """Calls an engine, and returns its JSON."""
    reply = podhttp.call("GET" if body is None else "POST", url + route, 120, json=body, **options)
    if reply.status != 200:
        raise RuntimeError(f"{url}{route} answered {reply.status}: {reply.body[:500]!r}")
    return reply.json()
