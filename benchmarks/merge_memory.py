"""`make bench`: the anonymous memory that merging a sharded checkpoint takes, at two sizes."""

import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks import results
from hack import lab
from weightsync import units
from weightsync.cli.checkpoints import newest_version
from weightsync.packing import pack, sending_order
from weightsync.store import no_progress
from weightsync.torchjobs.export import export
from weightsync.torchjobs.pipeline import Pipeline

BUCKET_BYTES, RANKS = units.bucket_bytes(units.DEFAULT_BUCKET), 3


def write_shards(folder: Path, times: int) -> int:
    """SmolLM2 with a layer repeated, cut as AutoTP cuts. Returns the largest tensor's size."""
    config, model = (
        json.loads((lab.SMOLLM2 / "config.json").read_text()),
        load_file(lab.SMOLLM2 / "model.safetensors"),
    )
    layer = {k.split(".", 3)[3]: v for k, v in model.items() if k.startswith("model.layers.0.")}
    rest = {k: v for k, v in model.items() if ".layers." not in k}
    total, each, fixed = (sum(t.nbytes for t in some.values()) for some in (model, layer, rest))
    count = round((times * total - fixed) / each)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))
    for rank in range(RANKS):
        own = {
            name: tensor.chunk(RANKS, int(name.endswith(("o_proj.weight", "down_proj.weight"))))[
                rank
            ]
            if "proj" in name
            else tensor
            for name, tensor in layer.items()
        }
        tensors = {
            f"model.layers.{n}.{k}": v.contiguous().clone()
            for n in range(count)
            for k, v in own.items()
        }
        save_file(tensors | rest, folder / f"rank_{rank:02}_model.safetensors")
    return max(tensor.nbytes for tensor in model.values())


def merge(folder: Path, task: str, channel) -> None:
    channel.send(None)
    channel.recv()
    version = newest_version(folder)
    if task == "export":
        with tempfile.TemporaryDirectory(dir=folder.parent) as out:
            export(version.checkpoint, Path(out), no_progress)
    else:
        pipeline = Pipeline(torch.device("cpu"), lambda bucket: None)
        order = sending_order(version.manifest.tensors.values())
        pipeline.load(version.checkpoint.tensors, pack(order, "aligned", BUCKET_BYTES))
        pipeline.send(lambda nbytes: None)
    channel.send(version.manifest.nbytes)
    channel.recv()


def measure(folder: Path, task: str) -> dict:
    """Sampled every millisecond from outside, from when a new process has done its imports."""

    def anonymous() -> int:
        status = Path(f"/proc/{process.pid}/status").read_text()
        return sum(int(each) << 10 for each in re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=merge, args=(folder, task, theirs))
    process.start()
    theirs.close()
    ours.recv()
    before = peak = anonymous()
    started = time.monotonic()
    ours.send(None)
    while not ours.poll(0.001):
        peak = max(peak, anonymous())
    nbytes, seconds = ours.recv(), time.monotonic() - started
    ours.send(None)
    process.join()
    return {"model_bytes": nbytes, "anonymous_bytes": peak - before, "seconds": round(seconds, 2)}


def main() -> None:
    runs = {}
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            largest = write_shards(folder := Path(scratch, "shards"), times)
            runs |= {f"{task}_{times}x": measure(folder, task) for task in ("send", "export")}
    bound = 2 * BUCKET_BYTES + largest
    ratio = max(each["anonymous_bytes"] for each in runs.values()) / bound
    figures = {"merge_memory_vs_bound": round(ratio, 3), "merge": {"bound_bytes": bound, **runs}}
    results.record(figures)


if __name__ == "__main__":
    main()
