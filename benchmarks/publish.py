"""`make bench`: how long publish() blocks, against one plain copy of the same tensors."""

import contextlib
import json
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

BAR, WARM_UPS, REPEATS = 1.5, 4, 15


def timed(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def main() -> None:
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

    stalls, copies, readies = [], [], []
    with contextlib.closing(Desk()) as desk:
        os.environ[CONTAINER_VARIABLE] = desk.pods[0].container
        for _ in range(WARM_UPS + REPEATS):
            copies.append(timed(plain_copy)[0])
            time.sleep(0.2)
            stall, update = timed(lambda: weightsync.publish(model))
            stalls.append(stall)
            readies.append(stall + timed(update.wait)[0])
            time.sleep(0.2)
        if desk.version().digest != version_of(lab.SMOLLM2).digest:
            sys.exit("error: what was published is not the model")
    stall, copy, ready = (statistics.median(each[WARM_UPS:]) for each in (stalls, copies, readies))
    details = {
        "stall_seconds": stall,
        "copy_seconds": copy,
        "first_stall_seconds": stalls[0],
        "until_hashed_seconds": ready,
    }
    figures = {
        "publish_stall_vs_copy": round(stall / copy, 3),
        "publish": {"device": device, **{key: round(value, 4) for key, value in details.items()}},
    }
    print(json.dumps(figures, indent=2))
    results.record(figures)
    if stall / copy > BAR:
        sys.exit(f"error: publish_stall_vs_copy is over {BAR}")


if __name__ == "__main__":
    main()
