"""`make bench`: a real engine's pause in Relay, against the least that a local load takes."""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import results
from benchmarks.jobs import Process
from benchmarks.steps import trained_steps
from hack import lab
from tests.relay.crew import relay
from weightsync.engines import DRIVERS

HOST, PORT, KEY = "127.0.0.1", 8000, "benchmark"
URL = f"http://{HOST}:{PORT}"
COMMANDS = {
    "vllm": lab.vllm_command(lab.SMOLLM2, HOST, PORT),
    "sglang": [
        *(lab.RUNTIME / "sglang/1.0.1/bin/python", "-m", "sglang.launch_server"),
        *lab.sglang_flags(lab.SMOLLM2, HOST, PORT),
        *("--dtype=bfloat16", f"--admin-api-key={KEY}"),
    ],
}


def bare_pause(kind: str, folder: Path) -> float:
    """The engine's own pause, load from the page cache, read-back and resume."""
    engine = DRIVERS[kind](URL, KEY)
    engine.facts(broadcast=False)
    started = time.monotonic()
    engine.pause("Keep", 60)
    if kind == "vllm":
        engine.load_folder(str(folder), 60)
    else:
        headers = {"Authorization": f"Bearer {KEY}"}
        lab.ask(URL, "/update_weights_from_disk", {"model_path": str(folder)}, headers=headers)
    engine.checksums(60)
    engine.resume()
    return time.monotonic() - started


def measure(kind: str, steps: list[Path], source: Process) -> dict:
    ours, bare, last = [], [], []
    own_folders = ["unshare", "--mount"]  # as another container's job has
    with contextlib.closing(Process("127.0.0.2", own_folders, kind, URL, KEY)) as pod:
        idle = pod.memory()
        for folder in [*steps, *steps[-2::-1]]:
            last = [source.take(folder, last)]
            (outcome,) = relay(last[0], [pod], [source])[0].outcomes.values()
            assert outcome.evidence == "Checksummed", outcome
            ours.append(outcome.pause_seconds)
            bare.append(bare_pause(kind, folder))
        grown = pod.memory() - idle
    pause, least = median(ours[2:]), median(bare[2:])
    return {
        "pause_vs_local_load": pause / least,
        "pause_seconds": pause,
        "local_load_seconds": least,
        "staged_copies": grown / (steps[0] / "model.safetensors").stat().st_size,
    }


def main() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    steps, by_engine = trained_steps(), {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Process(HOST)) as source:
        for kind, command in COMMANDS.items():
            log, environment = (
                Path(scratch, kind),
                lab.cpu_environment() | DRIVERS[kind].environment,
            )
            with lab.running(command, environment, log) as process:
                lab.wait_until_serving(URL, process, log)
                by_engine[kind] = measure(kind, steps, source)
            print(kind, results.rounded(by_engine[kind]), flush=True)
    earlier = results.recorded()
    worst = {
        key: max(each[key] for each in by_engine.values())
        for key in ("pause_vs_local_load", "staged_copies")
    }
    worst["staged_copies"] = max(worst["staged_copies"], earlier.get("staged_copies", 0))
    results.record(worst | {"pause": by_engine})


if __name__ == "__main__":
    main()
