"""`make bench`: a warm update's transfer against a bare collective, on shaped links."""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks import network, results
from benchmarks.baselines import Baselines
from hack import lab
from weightsync import units
from weightsync.cli.checkpoints import newest_version
from weightsync.torchjobs.push import Push


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=lab.SMOLLM2, help="a Llama in one file")
    parser.add_argument("--receivers", type=int, default=2)
    parser.add_argument("--rates", type=int, nargs="+", default=[1000], help="in Mbit/s")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--bucket-size", default=units.DEFAULT_BUCKET)
    # The lab's vLLM has no GPU kernels, so real NCCL is measured with test doubles.
    engine = "double" if torch.cuda.is_available() else "vllm"
    parser.add_argument("--engine", choices=["vllm", "double"], default=engine)
    return parser.parse_args()


def start_receivers(
    options: argparse.Namespace, scratch: Path, stack: contextlib.ExitStack
) -> list[str]:
    started = []
    for address, prefix in network.build(options.receivers).items():
        command = [sys.executable, "-m", "hack.double", str(options.model), f"--host={address}"]
        if options.engine == "vllm":
            extension = "--worker-extension-cls=benchmarks.bare_worker.BareReceiver"
            command = lab.vllm_command(
                options.model, address, 8000, extension, *lab.WEIGHT_TRANSFER
            )
        log, environment = (
            scratch / f"{address}.log",
            {"NCCL_HOSTID": address, "PYTHONPATH": str(lab.REPO)},
        )
        process = stack.enter_context(lab.running([*prefix, *command], environment, log))
        started.append((f"http://{address}:8000", process, log))
    for receiver in started:
        lab.wait_until_serving(*receiver)
    return [url for url, _, _ in started]


def other_weights(model: Path, folder: Path) -> Path:
    """Updates alternate between two versions, so that each one's checksums prove something."""
    folder.mkdir()
    tensors = load_file(model / "model.safetensors")
    save_file(
        {name: tensor * 1.5 for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def measure(
    options: argparse.Namespace, urls: list[str], folders: list[Path], device: torch.device
) -> dict:
    def warm_median(run) -> float:
        return statistics.median([run() for _ in range(options.repeats + 1)][1:])

    baselines = Baselines(urls, options.model, device)
    bare, usual = warm_median(baselines.bare_collective), warm_median(baselines.usual_client)
    with contextlib.closing(
        Push(urls, "vllm", units.bucket_bytes(options.bucket_size), 600)
    ) as push:
        reports = [push.update(newest_version(folders[n % 2])) for n in range(options.repeats + 1)][
            1:
        ]
    if any(
        each.evidence != "Checksummed" for report in reports for each in report.outcomes.values()
    ):
        sys.exit(f"error: an update was not verified: {reports}")
    transfer = statistics.median(report.transfer_seconds for report in reports)
    pauses = [max(each.pause_seconds for each in report.outcomes.values()) for report in reports]
    return {
        "broadcast_vs_bare_collective": transfer / bare,
        "usual_client_vs_bare_collective": usual / bare,
        "bare_collective_seconds": bare,
        "broadcast_seconds": transfer,
        "usual_client_seconds": usual,
        "pause_seconds": statistics.median(pauses),
        "whole_update_seconds": statistics.median(report.seconds for report in reports),
        "bytes": reports[0].bytes,
    }


def main() -> None:
    options = parse_options()
    on_gpu = options.engine == "double" and torch.cuda.is_available()
    # With a host id each, ranks that share a GPU talk over the shaped links and nothing else.
    nccl = {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_IB_DISABLE": "1", "NCCL_HOSTID": network.SENDER}
    os.environ.update(nccl if on_gpu else lab.cpu_environment("eth0"))
    by_rate = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        print(f"Starting {options.receivers} receivers ({options.engine})", flush=True)
        urls = start_receivers(options, Path(scratch), stack)
        folders = [other_weights(options.model, Path(scratch, "other")), options.model]
        for rate in options.rates:
            network.shape(options.receivers, rate)
            figures = measure(options, urls, folders, torch.device("cuda:0" if on_gpu else "cpu"))
            by_rate[rate] = {key: round(value, 3) for key, value in figures.items()}
            print(f"{rate} Mbit/s: {json.dumps(by_rate[rate], indent=2)}", flush=True)
    worst = max(by_rate.values(), key=lambda figures: figures["broadcast_vs_bare_collective"])
    result = {
        **{key: value for key, value in worst.items() if "_vs_" in key},
        "transport": f"NCCL on {torch.cuda.get_device_name()}"
        if on_gpu
        else "CPU stand-in for NCCL",
        "cores": os.cpu_count(),
        **{key: getattr(options, key) for key in ("engine", "receivers", "repeats", "bucket_size")},
        "by_megabits": by_rate,
    }
    results.record(result)


if __name__ == "__main__":
    main()
