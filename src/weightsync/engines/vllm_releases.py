"""What each release of vLLM can do."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightsync.engines.base import release_numbers
from weightsync.errors import SyncError
from weightsync.packing import Packing

_OLDEST, _NEWEST = (0, 17), (0, 35)
# In batch-invariant mode, vLLM sets these for itself.
_PINNED = {
    "NCCL_ALGO": "ring,tree;allreduce:tree",
    "NCCL_COLLNET_ENABLE": "0",
    "NCCL_LAUNCH_MODE": "GROUP",
    "NCCL_MAX_NCHANNELS": "1",
    "NCCL_MIN_NCHANNELS": "1",
    "NCCL_NTHREADS": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_P2P_NET_DISABLE": "1",
    "NCCL_PROTO": "Simple",
    "NCCL_SOCKET_NTHREADS": "1",
}


@dataclass(frozen=True)
class Release:
    name: str
    packing: Packing
    ranks_dp_replicas: bool  # before, the replicas of a dense model all took the same rank
    has_begin: bool
    reports_flush: bool
    has_label: bool
    packs_at_init: bool
    takes_plain_names: bool  # with LoRA on; before, adapted layers needed .base_layer
    has_checksums: bool
    has_shutdown: bool
    unpins_nccl: bool
    swaps_adapters: bool  # before, one loaded in place could be read again at every step


def release_named(name: str) -> Release:
    series = release_numbers(name)[:2]
    # A build from a checkout with no tags calls itself 0.1.devN, whatever its age.
    untagged = len(series) < 2 or (series <= (0, 1) and "dev" in name)
    if series < _OLDEST and not untagged:
        raise SyncError("EngineUnsupported", f"vLLM {name} is too old: use 0.17 or newer")
    # A build between releases may pack either way, but all agree on one broadcast per tensor.
    known = series <= _NEWEST and not untagged and re.fullmatch(r"[\d.]+(\.post\d+)?(\+.*)?", name)

    def since(minor: int) -> bool:
        return untagged or series >= (0, minor)

    return Release(
        name,
        "per-tensor" if not known else "aligned" if since(35) else "unpadded",
        ranks_dp_replicas=since(18),
        has_begin=since(21),
        reports_flush=since(26),
        has_label=since(27),
        packs_at_init=since(28),
        takes_plain_names=since(28),
        has_checksums=since(32),
        has_shutdown=since(32),
        unpins_nccl=since(32),
        swaps_adapters=since(35),
    )


def sender_environment(release: Release, server_info: Mapping[str, Any]) -> dict[str, str]:
    if not server_info["vllm_env"].get("VLLM_BATCH_INVARIANT"):
        return {}
    nccl = re.search(r"nvidia-nccl-cu\d+==([\d.]+)", str(server_info.get("system_env")))
    unpinned = release.unpins_nccl and nccl and release_numbers(nccl[1]) >= (2, 29, 7)
    return {} if unpinned else dict(_PINNED)
