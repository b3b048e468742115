"""host_as_swift.py PORT DEVICE SIZE...: hosts a group as an ms-swift worker does, receives buckets
of those sizes with a barrier after each, and prints their SHA-256."""

import hashlib
import pickle
import sys
from datetime import timedelta

import torch

from weightsync.torchjobs.wires.libnccl import Nccl
from weightsync.torchjobs.wires.raw_nccl import ID_KEY, pickled_id

port, device, *sizes = sys.argv[1:]
one, nccl, digest = torch.zeros(1, device=device), Nccl(), hashlib.sha256()
store = torch.distributed.TCPStore(
    "127.0.0.1", int(port), 2, True, timedelta(seconds=120), use_libuv=False
)
store.set(ID_KEY, pickled_id(unique_id := nccl.unique_id()))
nccl.join(unique_id, 0, 2)
nccl.sum_one_float(one.data_ptr(), 0)
for turn, size in enumerate(sizes, 1):
    bucket = torch.empty(int(size), dtype=torch.uint8, device=device)
    nccl.broadcast(bucket.data_ptr(), bucket.nbytes, 1, 0)
    digest.update(bucket.cpu().numpy())
    store.set(f"broadcast_from/0/{turn}", pickle.dumps(f"barrier_{turn}"))
    store.set(f"arrival_barrier_{turn}_0", b"1")
    store.wait([f"departure_barrier_{turn}_1"])
print(digest.hexdigest())
