"""`make bench`: how long publish() blocks, against one plain copy of the same tensors."""

import contextlib
import multiprocessing
import os
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM

import weightsync
from benchmarks import results
from hack import lab
from tests.models import version_of
from tests.trainers.desk import CONTAINER_VARIABLE, Desk

WARM_UPS, REPEATS = 4, 25


def timed(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def run_job(channel) -> None:
    """In a process of its own, as in a pod."""
    with contextlib.closing(Desk(interval=0.1)) as desk:
        channel.send(desk.pods[0].container)
        channel.recv()
        channel.send(desk.version().digest)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    job, theirs = context.Pipe()
    context.Process(target=run_job, args=(theirs,), daemon=True).start()
    os.environ[CONTAINER_VARIABLE] = job.recv()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(lab.SMOLLM2, dtype=torch.bfloat16).to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # in memory, and not mapped from the file
    tensors = [each.data for each in model.parameters()]  # a tied one comes once
    targets = [torch.zeros_like(each, device="cpu", pin_memory=each.is_cuda) for each in tensors]

    def plain_copy() -> None:
        for target, tensor in zip(targets, tensors, strict=True):
            target.copy_(tensor, non_blocking=True)
        if device == "cuda":
            torch.cuda.synchronize()

    stalls, copies = [], []
    for _ in range(WARM_UPS + REPEATS):
        time.sleep(0.3)
        copies.append(timed(plain_copy)[0])
        time.sleep(0.3)
        stall, update = timed(lambda: weightsync.publish(model))
        stalls.append(stall)
        update.wait()
    job.send(None)
    if job.recv() != version_of(lab.SMOLLM2).digest:
        sys.exit("error: what was published is not the model")
    stall, copy = (statistics.median(each[WARM_UPS:]) for each in (stalls, copies))
    details = {
        "stall_seconds": stall,
        "copy_seconds": copy,
        "first_stall_seconds": stalls[0],
    }
    figures = {
        "publish_stall_vs_copy": round(stall / copy, 3),
        "publish": {"device": device, **{key: round(value, 4) for key, value in details.items()}},
    }
    results.record(figures)


if __name__ == "__main__":
    main()
