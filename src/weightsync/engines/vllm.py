"""vLLM's native weight-transfer routes."""

import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from weightsync.contract import Backend, GroupOrder, InFlight, Member
from weightsync.engines.base import EngineFacts, Pulse, Wire
from weightsync.engines.blueprint import Blueprint
from weightsync.engines.routes import MAX_WORLD_SIZE, QUICK, Routes
from weightsync.engines.vllm_model import read_blueprint
from weightsync.errors import SyncError
from weightsync.manifest import TensorSpec
from weightsync.packing import Bucket, Packing

_PACKING: dict[tuple[int, int], Packing] = {
    (0, 33): "unpadded",
    (0, 34): "unpadded",
    (0, 35): "aligned",
}
_NEEDS_NCCL = """start vLLM with --weight-transfer-config '{"backend":"nccl"}'"""
# Methods that every worker has, and the form of their answers.
_ECHOES = {"__repr__": "<.+>", "__sizeof__": r"\d+"}
_ADVICE = {
    401: "it needs an API key, from apiKeySecretRef or WEIGHTSYNC_API_KEY",
    404: "if it is vLLM, start it with VLLM_SERVER_DEV_MODE=1",
}


def packing_of(release: str) -> Packing:
    parts = re.match(r"(\d+)\.(\d+)", release)
    series = (int(parts[1]), int(parts[2])) if parts else None
    if series and series < min(_PACKING):
        raise SyncError("EngineUnsupported", f"vLLM {release} is too old: use 0.33 or newer")
    # A build between releases may pack either way, but all agree on one broadcast per tensor.
    if series is None or not re.fullmatch(r"[\d.]+(\.post\d+)?(\+.*)?", release):
        return "per-tensor"
    return _PACKING.get(series, "per-tensor")


class Vllm:
    environment: ClassVar[Mapping[str, str]] = {"VLLM_SERVER_DEV_MODE": "1"}
    api_key_variable: ClassVar[str | None] = None  # its key guards no route that updates use
    health_path: ClassVar[str] = "/health"
    default_port: ClassVar[int] = 8000
    wire: ClassVar[Wire] = "raw_nccl"
    backends: ClassVar[tuple[Backend, ...]] = ("nccl",)
    pause_modes: ClassVar[Mapping[InFlight, str]] = {
        "Keep": "keep",
        "Drain": "wait",
        "Abort": "abort",
    }
    sender_environment: ClassVar[Mapping[str, str]] = {}

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._routes = Routes("vLLM", url, api_key, _ADVICE)

    def facts(self) -> EngineFacts:
        self._routes.require_up(self.health_path)
        with self._routes.expecting("/version"):
            release = str(self._routes.call("GET", "/version")["version"])[:64]
        packing = packing_of(release)
        with self._routes.expecting("/get_world_size"):
            world_size = int(self._routes.call("GET", "/get_world_size")["world_size"])
            if not 0 < world_size <= MAX_WORLD_SIZE:
                raise ValueError(f"a world size of {world_size}")
        warning = None
        with self._routes.expecting("/server_info"):
            if info := self._server_info():
                _check_flags(info)
        if packing == "per-tensor":
            warning = f"vLLM {release} is not a known release, so tensors are sent one at a time"
        return EngineFacts(release, world_size, packing, warning)

    def pulse(self) -> Pulse:
        with self._routes.expecting("/is_paused"):
            paused = bool(self._routes.call("GET", "/is_paused")["is_paused"])
        with self._routes.expecting("/weight_info"):
            return Pulse(
                paused, str(self._routes.call("GET", "/weight_info")["weight_version"])[:128]
            )

    def require_sound(self) -> None:
        # When one of several workers fails a call, vLLM leaves the others' replies unread, and from
        # then on gives their answers to the wrong calls. Calls in a random order expose that.
        for method in random.choices([*_ECHOES], k=12):
            reply = self._routes.request("POST", "/collective_rpc", QUICK, {"method": method})
            with self._routes.expecting("/collective_rpc"):
                results = reply.json()["results"] if reply.status == 200 else [None]
            if not all(re.fullmatch(_ECHOES[method], str(result)) for result in results):
                message = (
                    f"{self._routes.url} must be restarted: an error left its workers out of step"
                )
                raise SyncError("EngineNeedsRestart", message)
            if len(results) == 1:
                return

    def blueprint(self, timeout: float) -> Blueprint:
        with self._routes.expecting("its model's description"):
            info = self._server_info()
            dtype = info and info["vllm_config"]["model_config"]["dtype"].removeprefix("torch.")
            trees = self._routes.call(
                "POST", "/collective_rpc", timeout, {"method": "get_model_inspection"}
            )
            return read_blueprint(self.checksums(timeout), trees["results"], dtype)

    def join(self, group: GroupOrder, member: Member) -> None:
        info = {
            "master_address": group.host,
            "master_port": group.port,
            "rank_offset": group.rank_offset(member),
            "world_size": group.world_size,
            "packed": group.packing != "per-tensor",
            "packed_buffer_size_bytes": group.bucket_bytes,
        }
        try:
            self._routes.call(
                "POST", "/init_weight_transfer_engine", group.join_seconds, {"init_info": info}
            )
        except SyncError as error:
            if re.search("Weight transfer not configured|Invalid init_info", str(error)):
                raise SyncError("EngineMisconfigured", f"{_NEEDS_NCCL} ({error})") from error
            raise

    def leave(self) -> None:
        self._routes.call("POST", "/shutdown_weight_transfer_engine")

    def pause(self, in_flight: InFlight, timeout: float) -> None:
        # Clearing the cache also makes kept requests recompute their context with the new weights.
        self._routes.call(
            "POST", f"/pause?mode={self.pause_modes[in_flight]}&clear_cache=true", timeout
        )

    def begin(self, timeout: float) -> None:
        try:
            self._routes.call("POST", "/start_weight_update", timeout)
        except SyncError as error:
            if "already active" not in str(error):
                raise
            # Finishing half an update gives an error, but it does close the update.
            self._routes.request("POST", "/finish_weight_update", timeout, {})
            self._routes.call("POST", "/start_weight_update", timeout)

    def receive(
        self, tensors: Sequence[TensorSpec], buckets: Sequence[Bucket], timeout: float
    ) -> None:
        info = {
            "names": [tensor.name for tensor in tensors],
            "dtype_names": [tensor.dtype for tensor in tensors],
            "shapes": [tensor.shape for tensor in tensors],
        }
        self._routes.call("POST", "/update_weights", timeout, {"update_info": info})

    def finish(self, timeout: float) -> None:
        self._routes.call("POST", "/finish_weight_update", timeout, {})
        self._routes.call("POST", "/reset_prefix_cache?reset_running_requests=true", timeout)

    def checksums(self, timeout: float) -> Mapping[str, str]:
        with self._routes.expecting("/weight_checker"):
            reply = self._routes.call("POST", "/weight_checker", timeout, {"action": "checksum"})
            return dict(reply["checksums"])

    def set_label(self, label: str) -> None:
        self._routes.call("POST", "/update_weight_version", body={"new_version": label})

    def resume(self) -> None:
        self._routes.call("POST", "/resume")

    def _server_info(self) -> Any:
        """None where the route is broken, as it is in any environment without pip."""
        reply = self._routes.request("GET", "/server_info?config_format=json", 60, None)
        return reply.json() if reply.status == 200 else None


def _check_flags(info: Any) -> None:
    backend = (info["vllm_config"].get("weight_transfer_config") or {}).get("backend")
    if backend != "nccl":
        state = (
            f"its weight transfer backend is {backend!r}" if backend else "weight transfer is off"
        )
        raise SyncError("EngineMisconfigured", f"{state}: {_NEEDS_NCCL}")
    if info["vllm_env"].get("VLLM_DISABLE_PYNCCL"):
        raise SyncError("EngineMisconfigured", "VLLM_DISABLE_PYNCCL makes vLLM ignore broadcasts")
