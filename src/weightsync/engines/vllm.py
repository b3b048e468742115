"""vLLM's native weight-transfer routes."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from weightsync import podhttp
from weightsync.contract import GroupOrder, InFlight, Member
from weightsync.engines.base import EngineFacts, Pulse
from weightsync.engines.blueprint import Blueprint
from weightsync.engines.vllm_model import read_blueprint
from weightsync.errors import SyncError
from weightsync.manifest import TensorSpec
from weightsync.packing import Packing

_PACKING: dict[tuple[int, int], Packing] = {
    (0, 33): "unpadded",
    (0, 34): "unpadded",
    (0, 35): "aligned",
}
_PAUSE_MODES = {"Keep": "keep", "Drain": "wait", "Abort": "abort"}
_NEEDS_NCCL = """start vLLM with --weight-transfer-config '{"backend":"nccl"}'"""
# Methods that every worker has, and the form of their answers.
_ECHOES = {"__repr__": "<.+>", "__sizeof__": r"\d+"}
_QUICK = 10.0
_MAX_WORLD_SIZE = 4096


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
    health_path: ClassVar[str] = "/health"

    def __init__(self, url: str) -> None:
        self._url = url

    def facts(self) -> EngineFacts:
        try:
            health = podhttp.call("GET", self._url + self.health_path, _QUICK)
        except podhttp.NoAnswerError as error:
            raise SyncError("EngineStarting", f"{self._url} is not serving: {error}") from error
        if health.status >= 500:
            raise SyncError("EngineStarting", f"{self._url}/health answers {health.status}")
        with self._expecting("/version"):
            release = str(self._call("GET", "/version")["version"])[:64]
        packing = packing_of(release)
        with self._expecting("/get_world_size"):
            world_size = int(self._call("GET", "/get_world_size")["world_size"])
            if not 0 < world_size <= _MAX_WORLD_SIZE:
                raise ValueError(f"a world size of {world_size}")
        warning = None
        with self._expecting("/server_info"):
            if info := self._server_info():
                _check_flags(info)
        if packing == "per-tensor":
            warning = f"vLLM {release} is not a known release, so tensors are sent one at a time"
        return EngineFacts(release, world_size, packing, warning)

    def pulse(self) -> Pulse:
        with self._expecting("/is_paused"):
            paused = bool(self._call("GET", "/is_paused")["is_paused"])
        with self._expecting("/weight_info"):
            return Pulse(paused, str(self._call("GET", "/weight_info")["weight_version"])[:128])

    def require_sound(self) -> None:
        # When one of several workers fails a call, vLLM leaves the others' replies unread, and from
        # then on gives their answers to the wrong calls. Calls in a random order expose that.
        for method in random.choices([*_ECHOES], k=12):
            reply = self._request("POST", "/collective_rpc", _QUICK, {"method": method})
            with self._expecting("/collective_rpc"):
                results = reply.json()["results"] if reply.status == 200 else [None]
            if not all(re.fullmatch(_ECHOES[method], str(result)) for result in results):
                message = f"{self._url} must be restarted: an error left its workers out of step"
                raise SyncError("EngineNeedsRestart", message)
            if len(results) == 1:
                return

    def blueprint(self, timeout: float) -> Blueprint:
        with self._expecting("its model's description"):
            info = self._server_info()
            dtype = info and info["vllm_config"]["model_config"]["dtype"].removeprefix("torch.")
            trees = self._call(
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
            self._call(
                "POST", "/init_weight_transfer_engine", group.join_seconds, {"init_info": info}
            )
        except SyncError as error:
            if re.search("Weight transfer not configured|Invalid init_info", str(error)):
                raise SyncError("EngineMisconfigured", f"{_NEEDS_NCCL} ({error})") from error
            raise

    def leave(self) -> None:
        self._call("POST", "/shutdown_weight_transfer_engine")

    def pause(self, in_flight: InFlight, timeout: float) -> None:
        # Clearing the cache also makes kept requests recompute their context with the new weights.
        self._call("POST", f"/pause?mode={_PAUSE_MODES[in_flight]}&clear_cache=true", timeout)

    def begin(self, timeout: float) -> None:
        try:
            self._call("POST", "/start_weight_update", timeout)
        except SyncError as error:
            if "already active" not in str(error):
                raise
            # Finishing half an update gives an error, but it does close the update.
            self._request("POST", "/finish_weight_update", timeout, {})
            self._call("POST", "/start_weight_update", timeout)

    def receive(self, tensors: Sequence[TensorSpec], timeout: float) -> None:
        info = {
            "names": [tensor.name for tensor in tensors],
            "dtype_names": [tensor.dtype for tensor in tensors],
            "shapes": [tensor.shape for tensor in tensors],
        }
        self._call("POST", "/update_weights", timeout, {"update_info": info})

    def finish(self, timeout: float) -> None:
        self._call("POST", "/finish_weight_update", timeout, {})
        with self._expecting("/reset_prefix_cache"):
            flushed = self._call("POST", "/reset_prefix_cache?reset_running_requests=true", timeout)
            if not flushed["success"]:
                raise SyncError("EngineError", f"{self._url} could not flush its prefix cache")

    def checksums(self, timeout: float) -> Mapping[str, str]:
        with self._expecting("/weight_checker"):
            reply = self._call("POST", "/weight_checker", timeout, {"action": "checksum"})
            return dict(reply["checksums"])

    def set_label(self, label: str) -> None:
        with self._expecting("/update_weight_version"):
            reply = self._call("POST", "/update_weight_version", body={"new_version": label})
            if not reply["success"]:
                raise SyncError("EngineError", f"{self._url} refused the version label")

    def resume(self) -> None:
        self._call("POST", "/resume")

    def _server_info(self) -> Any:
        """None where the route is broken, as it is in any environment without pip."""
        reply = self._request("GET", "/server_info?config_format=json", 60, None)
        return reply.json() if reply.status == 200 else None

    def _request(self, method: str, path: str, timeout: float, body: Any) -> podhttp.Reply:
        try:
            return podhttp.call(method, self._url + path, timeout, json=body)
        except podhttp.NoAnswerError as error:
            raise SyncError("EngineUnresponsive", f"{self._url}{path}: {error}") from error

    def _call(self, method: str, path: str, timeout: float = _QUICK, body: Any = None) -> Any:
        reply = self._request(method, path, timeout, body)
        if reply.status == 404:
            advice = (
                "is it vLLM?" if path == "/version" else "start vLLM with VLLM_SERVER_DEV_MODE=1"
            )
            raise SyncError("EngineMisconfigured", f"{self._url} has no {path} route: {advice}")
        if reply.status != 200:
            detail = reply.body[:600].decode(errors="replace")
            raise SyncError("EngineError", f"{self._url}{path} answered {reply.status}: {detail}")
        with self._expecting(path):
            return reply.json()

    @contextmanager
    def _expecting(self, what: str) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            message = f"{self._url} did not answer as vLLM does for {what}: {error!r}"
            raise SyncError("EngineError", message) from error


def _check_flags(info: Any) -> None:
    backend = (info["vllm_config"].get("weight_transfer_config") or {}).get("backend")
    if backend != "nccl":
        state = (
            f"its weight transfer backend is {backend!r}" if backend else "weight transfer is off"
        )
        raise SyncError("EngineMisconfigured", f"{state}: {_NEEDS_NCCL}")
    if info["vllm_env"].get("VLLM_DISABLE_PYNCCL"):
        raise SyncError("EngineMisconfigured", "VLLM_DISABLE_PYNCCL makes vLLM ignore broadcasts")
