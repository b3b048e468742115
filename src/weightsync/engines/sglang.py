"""SGLang's routes for updates over a torch process group, adapters and forks."""

import base64
import hashlib
import json
import math
import time
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from weightsync.contract import GroupOrder, InFlight, Member
from weightsync.engines.base import (
    AdapterSupport,
    Engine,
    EngineFacts,
    Generated,
    Parcel,
    Prompt,
    Pulse,
    release_numbers,
)
from weightsync.engines.blueprint import Blueprint, ChecksumKind, Layer, Parameter
from weightsync.engines.routes import MAX_WORLD_SIZE
from weightsync.errors import SyncError
from weightsync.manifest import PLAIN_FLOATS, unwrapped

# Always the same, so that a group which a dead sender left behind can be found and destroyed.
GROUP_NAME = "weightsync"
_OLDEST, _NEWEST = (0, 5, 9), (1, 0)
_FIRST_WITH_BEGIN, _FIRST_WITH_SHA256 = (0, 5, 21), (1, 0, 1)
_FLUSH_RETRIES = 50
_SAMPLING_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
}


class Sglang(Engine):
    product = "SGLang"
    advice: ClassVar[Mapping[int, str]] = {
        401: "it needs its admin key, from apiKeySecretRef or WEIGHTSYNC_API_KEY",
        403: "start SGLang with SGLANG_ADMIN_API_KEY, and give that key to WeightSync",
        404: "is it SGLang?",
    }
    # By default /health generates a token, so it fails during every pause.
    environment: ClassVar[Mapping[str, str]] = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    api_key_variable = "SGLANG_ADMIN_API_KEY"
    health_path = "/health"
    default_port = 30000
    wire = "process_group"
    backends = ("nccl", "gloo")
    in_flight_modes = ("Keep", "Abort")
    takes_adapters_by = "pickle"
    # Its load from disk renames the served model after the folder, and nothing can name it back.
    takes_staged_weights_by = "pickle"
    lora_flags = "--enable-lora, --max-lora-rank and --lora-target-modules"

    def facts(self, *, broadcast: bool = True) -> EngineFacts:
        self._routes.require_up("/ping")
        # This changes nothing, and shows whether the control routes are open to us. It goes first
        # because in 0.5.9, /server_info hangs on a server that has had no other call.
        nothing = {"group_name": "no such group"}
        self._routes.request("POST", "/destroy_weights_update_group", body=nothing, may_lack=True)
        with self._routes.expecting("/server_info"):
            info = self._info
            release, world_size = str(info["version"])[:64], int(info["tp_size"])
            if not 0 < world_size <= MAX_WORLD_SIZE:
                raise ValueError(f"a tp_size of {world_size}")
            _check_setup(info)
        known = self._release[:2] <= _NEWEST
        warning = None if known else f"SGLang {release} is newer than any known release"
        # A fork copies parameters as kernels have laid them out, and no buffers or adapters.
        can_seed = info["dp_size"] == 1 and not (
            info.get("quantization") or info.get("enable_lora")
        )
        return EngineFacts(
            release, world_size, "flattened", warning, _sender_environment(info), can_seed
        )

    def pulse(self) -> Pulse:
        self._routes.call("GET", "/server_info")  # the one route here that waits for the scheduler
        paused = self._routes.request("GET", "/ready", may_lack=True).status not in (200, 404)
        with self._routes.expecting("/model_info"):
            return Pulse(
                paused, str(self._routes.call("GET", "/model_info")["weight_version"])[:128]
            )

    def blueprint(self, timeout: float) -> Blueprint:
        with self._routes.expecting("its model's description"):
            parameters, layer = [], Layer(tp_size=int(self._info["tp_size"]))
            for key in (checksums := self.checksums(timeout)):
                rank, _, name = key.partition(":")
                parameters.append(Parameter(key, unwrapped(name), int(rank), layer))
            dtype = self._info["dtype"] if self._info["dtype"] in PLAIN_FLOATS else None
            kind: ChecksumKind = "sha256-prefix" if self._info["device"] == "cpu" else "opaque"
        if self._release >= _FIRST_WITH_SHA256:
            kind = "sha256"
        return Blueprint(
            tuple(parameters), dtype, sized=False, checksum_kind=kind if checksums else "none"
        )

    def adapter_support(self) -> AdapterSupport | None:
        if not self._info.get("enable_lora"):
            return None
        with self._routes.expecting("/v1/models"):
            cards = self._routes.call("GET", "/v1/models")["data"]
            modules = self._info.get("lora_target_modules")
            return AdapterSupport(
                [card["id"] for card in cards if card.get("parent")],
                self._info.get("max_lora_rank"),
                None if not modules or "all" in modules else modules,
                fuses=True,
            )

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

    def pause(self, in_flight: InFlight, timeout: float, dropping: Collection[str] = ()) -> None:
        if in_flight == "Abort":
            self._routes.call("POST", "/pause_generation", timeout, {"mode": "abort"})
        for name in dropping:  # this waits for the adapter's requests, so none may be frozen yet
            self._routes.call("POST", "/unload_lora_adapter", timeout, {"lora_name": name})
        if in_flight != "Abort":
            self._routes.call("POST", "/pause_generation", timeout, {"mode": "retract"})

    def begin(self, timeout: float) -> None:
        if self._release < _FIRST_WITH_BEGIN:
            return
        try:
            self._routes.call("POST", "/begin_weight_update", timeout, {})
        except SyncError as error:
            if "already open" not in str(error):
                raise
            self._routes.request("POST", "/end_weight_update", timeout, {})
            self._routes.call("POST", "/begin_weight_update", timeout, {})

    def receive(self, parcel: Parcel, timeout: float) -> None:
        if parcel.adapter_config:
            self._load_adapter(parcel, timeout)
        specs = {tensor.name: tensor for tensor in parcel.tensors}
        for bucket in parcel.buckets:
            body = {
                "names": [piece.tensor for piece in bucket],
                "dtypes": [specs[piece.tensor].dtype for piece in bucket],
                "shapes": [specs[piece.tensor].shape for piece in bucket],
                "group_name": GROUP_NAME,
                "load_format": "flattened_bucket",
                "flush_cache": False,
            }
            self._routes.call("POST", "/update_weights_from_distributed", timeout, body)

    def load_pickled(self, tensors: bytes, timeout: float) -> None:
        for_each_rank = [base64.b64encode(tensors).decode()] * self._info["tp_size"]
        body = {"serialized_named_tensors": for_each_rank, "flush_cache": False}
        self._routes.call("POST", "/update_weights_from_tensor", timeout, body)

    def _load_adapter(self, parcel: Parcel, timeout: float) -> None:
        config = dict(parcel.adapter_config or {})
        if config.pop("use_rslora"):  # SGLang always scales by alpha over the rank
            config["lora_alpha"] *= math.sqrt(config["r"])
        tensors = base64.b64encode(parcel.pickled).decode()
        body: dict[str, object] = {"lora_name": parcel.adapter_name, "config_dict": config}
        route = "/load_lora_adapter_from_tensors"
        # The field's name changed in some release after 0.5.9, and an empty body reveals it.
        if b"serialized_named_tensors" in self._routes.request("POST", route, body={}).body:
            body |= {"serialized_named_tensors": [tensors] * self._info["tp_size"]}
        else:
            body |= {"serialized_tensors": tensors}
        self._routes.call("POST", route, timeout, body)

    def try_adapter(self, name: str, timeout: float) -> None:
        try:
            self.generate([[1]], {"max_tokens": 1}, name, timeout)
        except SyncError as error:
            message = f"the first request for the adapter failed: is it this model's? {error}"
            raise SyncError("EngineError", message) from error

    def finish(self, timeout: float) -> None:
        if self._release >= _FIRST_WITH_BEGIN:
            self._routes.call("POST", "/end_weight_update", timeout, {})

    def flush(self, timeout: float) -> None:
        # A flush fails until aborted requests have left the scheduler. The route's own timeout
        # cannot help: it also waits for kept requests, which stay queued until we resume.
        for _ in range(_FLUSH_RETRIES):
            if self._routes.request("POST", "/flush_cache", timeout).status == 200:
                return
            time.sleep(0.1)
        self._routes.require_ok("POST", "/flush_cache", timeout)

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Mapping[str, Any],
        adapter: str | None,
        timeout: float,
    ) -> list[Generated]:
        renamed = {_SAMPLING_NAMES.get(key, key): value for key, value in sampling.items()}
        field = "text" if isinstance(prompts[0], str) else "input_ids"
        body = {field: prompts, "sampling_params": renamed, "lora_path": adapter}
        reply = self._routes.generate("/generate", timeout, body)
        with self._routes.expecting("/generate"):
            return [
                Generated(
                    e.get("text", ""), e["output_ids"], e["meta_info"]["finish_reason"]["type"]
                )
                for e in reply
            ]

    def checksums(self, timeout: float) -> Mapping[str, str]:
        """Empty where the release has none."""
        action = "raw_checksum" if self._release >= _FIRST_WITH_SHA256 else "checksum"
        reply = self._routes.request("POST", "/weights_checker", timeout, {"action": action})
        if b"Unsupported action" in reply.body and self._release < _FIRST_WITH_BEGIN:
            return {}
        with self._routes.expecting("/weights_checker"):
            checksums: dict[str, str] = {}
            for rank in self._routes.checked("/weights_checker", reply).json()["ranks"]:
                place = rank["parallelism_info"]
                place = place[0] if isinstance(place, list) else place
                if place.get("role", "target") == "target":
                    checksums |= {
                        f"{place['tp_rank']}:{k}": str(v) for k, v in rank["checksums"].items()
                    }
            if not checksums:
                raise ValueError("it lists no parameters")
            return checksums

    def set_label(self, label: str) -> None:
        body = {"new_version": label, "abort_all_requests": False}
        self._routes.call("POST", "/update_weight_version", body=body)

    def resume(self) -> None:
        self._routes.call("POST", "/continue_generation", body={})

    def fingerprint(self, timeout: float) -> str:
        """Equal for two like servers that hold the same weights. Empty if it has no checksums."""
        checksums = sorted(self.checksums(timeout).items())
        return hashlib.sha256(json.dumps(checksums).encode()).hexdigest() if checksums else ""

    def open_fork(self, host: str, ports: Sequence[int], group: str, timeout: float) -> None:
        """Blocks until each rank of a new server has met its twin. Any other count of ports kills
        this one."""
        body = {**_fork(host, ports, group), "group_rank": 0, "world_size": 2, "backend": "nccl"}
        self._routes.call("POST", "/init_weights_send_group_for_remote_instance", timeout, body)

    def send_fork(self, host: str, ports: Sequence[int], group: str, timeout: float) -> None:
        """Only after `open_fork` has succeeded: some releases die otherwise."""
        body = _fork(host, ports, group)
        self._routes.call("POST", "/send_weights_to_remote_instance", timeout, body)

    @cached_property
    def _info(self) -> Any:
        """Some releases put their API keys in this reply, so no message may quote it."""
        return self._routes.call("GET", "/server_info")

    @property
    def _release(self) -> tuple[int, ...]:
        with self._routes.expecting("/server_info"):
            return release_numbers(self._info["version"])


def _fork(host: str, ports: Sequence[int], group: str) -> dict[str, object]:
    return {"master_address": host, "ports": ",".join(map(str, ports)), "group_name": group}


def _sender_environment(info: Any) -> dict[str, str]:
    symmetric = bool(info.get("enable_symm_mem"))
    return {
        "NCCL_CUMEM_ENABLE": str(int(symmetric)),
        "NCCL_NVLS_ENABLE": str(int(symmetric or bool(info.get("enable_nccl_nvls")))),
        "TORCH_DIST_USE_NCCL2": "0",
    }


def _check_setup(info: Any) -> None:
    if release_numbers(info["version"]) < _OLDEST:
        raise SyncError(
            "EngineUnsupported", f"SGLang {info['version']} is too old: use 0.5.9 or newer"
        )
    # SGLang takes an update's rank from the TP rank alone, so such workers would collide.
    if info["pp_size"] > 1 or (info["dp_size"] > 1 and not info.get("enable_dp_attention")):
        raise SyncError(
            "EngineUnsupported", "SGLang takes no update with pp_size or dp_size above 1"
        )
    if info.get("weight_cache_mode") not in (None, "off"):
        raise SyncError("EngineMisconfigured", "start SGLang with --weight-cache-mode off")
