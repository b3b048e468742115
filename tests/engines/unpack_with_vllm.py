"""Runs in vLLM's environment: feeds our buckets of random tensors to one release's consumer."""

import json
import random
import runpy
import sys
from types import SimpleNamespace

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 - vLLM's own placeholders for streams and events

source, packing, package = sys.argv[1:]
sys.path.insert(0, package)
from weightsync.manifest import TensorSpec  # noqa: E402
from weightsync.packing import pack, sending_order  # noqa: E402

torch.accelerator.current_device_index = lambda: 0
consume = runpy.run_path(source)["packed_nccl_broadcast_consumer"]


def arrives_equal(rng):
    dtypes = ["uint8", "bfloat16", "float32", "int64"]
    specs = sending_order(
        TensorSpec(
            f"t{index}", rng.choice(dtypes), tuple(rng.choices(range(9), k=rng.randint(1, 3)))
        )
        for index in range(rng.randint(1, 25))
    )
    data = {spec.name: rng.randbytes(spec.nbytes) for spec in specs}
    size, received = rng.randint(16, 700), {}
    buckets = pack(specs, packing, size)

    def broadcast(tensor, src):
        if tensor.numel():
            bucket = buckets.pop(0)
            assert tensor.numel() == bucket[-1].end
            for piece in bucket:
                tensor.numpy().data[piece.offset : piece.end] = data[piece.tensor][
                    piece.start : piece.stop
                ]

    def load(tensors):
        received.update(
            (name, bytes(each.flatten().view(torch.uint8).tolist()) if each.numel() else b"")
            for name, each in tensors
        )

    described = ((spec.name, (list(spec.shape), getattr(torch, spec.dtype))) for spec in specs)
    consume(described, SimpleNamespace(broadcast=broadcast), 0, load, size, device="cpu")
    return received == data and not buckets


print(json.dumps({"equal": sum(arrives_equal(random.Random(seed)) for seed in range(200))}))
