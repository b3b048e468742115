"""join_as_sglang.py PORT BACKEND DEVICE SIZE...: joins through torch as an SGLang worker does,
receives buckets of those sizes, and prints their SHA-256."""

import hashlib
import sys
from datetime import timedelta

import torch
from torch.distributed import distributed_c10d as c10d

port, backend, device, *sizes = sys.argv[1:]
timeout, digest = timedelta(seconds=120), hashlib.sha256()
store, _, _ = next(c10d.rendezvous(f"tcp://127.0.0.1:{port}", 1, 2, timeout=timeout))
store = c10d.PrefixStore("weightsync", store)
group, _ = c10d._new_process_group_helper(
    2, 1, [], c10d.Backend(backend), store, group_name="weightsync", timeout=timeout
)
for size in sizes:
    bucket = torch.empty(int(size), dtype=torch.uint8, device=device)
    group.broadcast(bucket, 0).wait()
    digest.update(bucket.cpu().numpy())
print(digest.hexdigest())
