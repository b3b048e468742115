"""SGLang's routes for updates over a torch process group."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from weightsync.contract import Backend, GroupOrder, InFlight, Member
from weightsync.engines.base import EngineFacts, Pulse, Wire
from weightsync.engines.blueprint import Blueprint, ChecksumKind, Layer, Parameter
from weightsync.engines.routes import MAX_WORLD_SIZE, Routes
from weightsync.errors import SyncError
from weightsync.manifest import PLAIN_FLOATS, TensorSpec, unwrapped
from weightsync.packing import Bucket

# Always the same, so that a group which a dead sender left behind can be found and destroyed.
GROUP_NAME = "weightsync"
_OLDEST, _FIRST_WITH_SHA256, _NEWEST = (0, 5, 21), (1, 0, 1), (1, 0)
_FLUSH_RETRIES = 50
_ADVICE = {
    401: "it needs its admin key, from apiKeySecretRef or WEIGHTSYNC_API_KEY",
    403: "start SGLang with SGLANG_ADMIN_API_KEY, and give that key to WeightSync",
    404: "is it SGLang?",
}


class Sglang:
    # By default /health generates a token, so it fails during every pause.
    environment: ClassVar[Mapping[str, str]] = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    api_key_variable: ClassVar[str | None] = "SGLANG_ADMIN_API_KEY"
    health_path: ClassVar[str] = "/health"
    default_port: ClassVar[int] = 30000
    wire: ClassVar[Wire] = "process_group"
    backends: ClassVar[tuple[Backend, ...]] = ("nccl", "gloo")
    pause_modes: ClassVar[Mapping[InFlight, str]] = {"Keep": "retract", "Abort": "abort"}
    # SGLang's own defaults. Ranks that disagree about these cannot connect.
    sender_environment: ClassVar[Mapping[str, str]] = {
        "NCCL_CUMEM_ENABLE": "0",
        "NCCL_NVLS_ENABLE": "0",
        "TORCH_DIST_USE_NCCL2": "0",
    }

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._routes = Routes("SGLang", url, api_key, _ADVICE)
        self._checksum_kind: ChecksumKind | None = None

    def facts(self) -> EngineFacts:
        self._routes.require_up("/ping")
        with self._routes.expecting("/server_info"):
            info = self._server_info()
            release, world_size = str(info["version"])[:64], int(info["tp_size"])
            if not 0 < world_size <= MAX_WORLD_SIZE:
                raise ValueError(f"a tp_size of {world_size}")
            _check_setup(info)
        # This changes nothing, and shows whether the control routes are open to us.
        self._routes.request(
            "POST", "/destroy_weights_update_group", body={"group_name": "no such group"}
        )
        known = _release(release)[:2] <= _NEWEST
        warning = None if known else f"SGLang {release} is newer than any known release"
        return EngineFacts(release, world_size, "flattened", warning)

    def pulse(self) -> Pulse:
        self._server_info()  # the one route here that waits for the scheduler
        paused = self._routes.request("GET", "/ready").status != 200
        with self._routes.expecting("/model_info"):
            return Pulse(
                paused, str(self._routes.call("GET", "/model_info")["weight_version"])[:128]
            )

    def require_sound(self) -> None:
        self._server_info()

    def blueprint(self, timeout: float) -> Blueprint:
        with self._routes.expecting("its model's description"):
            info, parameters = self._server_info(), []
            for key in self.checksums(timeout):
                rank, _, name = key.partition(":")
                layer = Layer(tp_size=int(info["tp_size"]))
                parameters.append(Parameter(key, unwrapped(name), int(rank), layer))
            if not parameters:
                raise ValueError("it lists no parameters")
            dtype = info["dtype"] if info["dtype"] in PLAIN_FLOATS else None
            return Blueprint(tuple(parameters), dtype, sized=False, checksum_kind=self._kind())

    def join(self, group: GroupOrder, member: Member) -> None:
        self.leave()
        body = {
            "master_address": group.host,
            "master_port": group.port,
            "rank_offset": group.rank_offset(member),
            "world_size": group.world_size,
            "group_name": GROUP_NAME,
            "backend": group.backend,
        }
        self._routes.call("POST", "/init_weights_update_group", group.join_seconds, body)

    def leave(self) -> None:
        self._routes.request(
            "POST", "/destroy_weights_update_group", body={"group_name": GROUP_NAME}
        )

    def pause(self, in_flight: InFlight, timeout: float) -> None:
        self._routes.call(
            "POST", "/pause_generation", timeout, {"mode": self.pause_modes[in_flight]}
        )

    def begin(self, timeout: float) -> None:
        try:
            self._routes.call("POST", "/begin_weight_update", timeout, {})
        except SyncError as error:
            if "already open" not in str(error):
                raise
            self._routes.request("POST", "/end_weight_update", timeout, {})
            self._routes.call("POST", "/begin_weight_update", timeout, {})

    def receive(
        self, tensors: Sequence[TensorSpec], buckets: Sequence[Bucket], timeout: float
    ) -> None:
        specs = {tensor.name: tensor for tensor in tensors}
        for bucket in buckets:
            body = {
                "names": [piece.tensor for piece in bucket],
                "dtypes": [specs[piece.tensor].dtype for piece in bucket],
                "shapes": [specs[piece.tensor].shape for piece in bucket],
                "group_name": GROUP_NAME,
                "load_format": "flattened_bucket",
                "flush_cache": False,
            }
            self._routes.call("POST", "/update_weights_from_distributed", timeout, body)

    def finish(self, timeout: float) -> None:
        self._routes.call("POST", "/end_weight_update", timeout, {})
        # A flush fails until aborted requests have left the scheduler. The route's own timeout
        # cannot help: it also waits for kept requests, which stay queued until we resume.
        for _ in range(_FLUSH_RETRIES):
            if self._routes.request("POST", "/flush_cache", timeout).status == 200:
                return
            time.sleep(0.1)
        self._routes.require_ok("POST", "/flush_cache", timeout)

    def checksums(self, timeout: float) -> Mapping[str, str]:
        with self._routes.expecting("/weights_checker"):
            action = "raw_checksum" if self._kind() == "sha256" else "checksum"
            checksums: dict[str, str] = {}
            for rank in self._routes.call("POST", "/weights_checker", timeout, {"action": action})[
                "ranks"
            ]:
                place = rank["parallelism_info"]
                place = place[0] if isinstance(place, list) else place
                if place.get("role", "target") == "target":
                    checksums |= {
                        f"{place['tp_rank']}:{k}": str(v) for k, v in rank["checksums"].items()
                    }
            return checksums

    def set_label(self, label: str) -> None:
        body = {"new_version": label, "abort_all_requests": False}
        self._routes.call("POST", "/update_weight_version", body=body)

    def resume(self) -> None:
        self._routes.call("POST", "/continue_generation", body={})

    def _server_info(self) -> Any:
        """Some releases put their API keys in this reply, so no message may quote it."""
        return self._routes.call("GET", "/server_info")

    def _kind(self) -> ChecksumKind:
        if self._checksum_kind is None:
            info = self._server_info()
            older: ChecksumKind = "sha256-prefix" if info["device"] == "cpu" else "opaque"
            self._checksum_kind = (
                "sha256" if _release(info["version"]) >= _FIRST_WITH_SHA256 else older
            )
        return self._checksum_kind


def _release(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def _check_setup(info: Any) -> None:
    if _release(info["version"]) < _OLDEST:
        raise SyncError(
            "EngineUnsupported", f"SGLang {info['version']} is too old: use 0.5.21 or newer"
        )
    # SGLang takes an update's rank from the TP rank alone, so such workers would collide.
    if info["pp_size"] > 1 or (info["dp_size"] > 1 and not info.get("enable_dp_attention")):
        raise SyncError(
            "EngineUnsupported", "SGLang takes no broadcast with pp_size or dp_size above 1"
        )
    if info.get("weight_cache_mode") not in (None, "off"):
        raise SyncError("EngineMisconfigured", "start SGLang with --weight-cache-mode off")
