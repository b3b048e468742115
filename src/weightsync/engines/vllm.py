"""vLLM's native weight-transfer and LoRA routes."""

import json
import random
import re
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
)
from weightsync.engines.blueprint import Blueprint
from weightsync.engines.routes import MAX_WORLD_SIZE, QUICK
from weightsync.engines.vllm_model import (
    adapted_modules,
    infer_blueprint,
    read_blueprint,
    under_lora,
)
from weightsync.engines.vllm_releases import Release, release_named, sender_environment
from weightsync.errors import SyncError

_NEEDS_NCCL = """start vLLM with --weight-transfer-config '{"backend":"nccl"}'"""
_PAUSE_MODES = {"Keep": "keep", "Drain": "wait", "Abort": "abort"}
_FILE_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
# Methods that every worker has, and the form of their answers.
_ECHOES = {"__repr__": "<.+>", "__sizeof__": r"\d+"}
_SLEEP_STATE = re.compile(r'^vllm:engine_sleep_state\{.*sleep_state="(\w+)".*\} 1', re.MULTILINE)


class Vllm(Engine):
    product = "vLLM"
    advice: ClassVar[Mapping[int, str]] = {
        401: "it needs an API key, from apiKeySecretRef or WEIGHTSYNC_API_KEY",
        404: "if it is vLLM, start it with VLLM_SERVER_DEV_MODE=1",
    }
    environment: ClassVar[Mapping[str, str]] = {"VLLM_SERVER_DEV_MODE": "1"}
    health_path = "/health"
    wire = "raw_nccl"
    in_flight_modes = ("Keep", "Drain", "Abort")
    takes_adapters_by = "path"
    takes_staged_weights_by = "path"
    lora_flags = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"

    def facts(self, *, broadcast: bool = True) -> EngineFacts:
        self._routes.require_up("/health")
        release, environment, warning = self._release, {}, None
        with self._routes.expecting("/get_world_size"):
            world_size = int(self._routes.call("GET", "/get_world_size")["world_size"])
            if not 0 < world_size <= MAX_WORLD_SIZE:
                raise ValueError(f"a world size of {world_size}")
        with self._routes.expecting("/server_info"):
            if self._info and broadcast:
                _check_flags(self._info, release)
                environment = sender_environment(release, self._info)
        if not broadcast:
            self.require_local_loads()
        elif release.packing == "per-tensor":
            warning = f"vLLM {release.name} is not a known release, so tensors go one at a time"
        return EngineFacts(release.name, world_size, release.packing, warning, environment)

    def pulse(self) -> Pulse:
        with self._routes.expecting("/is_paused"):
            paused, label = bool(self._routes.call("GET", "/is_paused")["is_paused"]), None
        if self._release.has_label:
            with self._routes.expecting("/weight_info"):
                label = str(self._routes.call("GET", "/weight_info")["weight_version"])[:128]
        return Pulse(paused, label, self._sleep_level() if paused else 0)

    def _sleep_level(self) -> int:
        """/is_sleeping is also true of an engine that is only paused, but this gauge is not."""
        metrics = self._routes.request("GET", "/metrics", may_lack=True).body
        states = set(_SLEEP_STATE.findall(metrics.decode(errors="replace")))
        if not states:  # with statistics off, a pause cannot be told from a sleep
            return 2 if self._config("model_config").get("enable_sleep_mode") else 0
        return 2 if "discard_all" in states else int("weights_offloaded" in states)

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
            model = self._config("model_config")
            dtype = model["dtype"].removeprefix("torch.") if model else None
            if self._release.has_checksums:
                return read_blueprint(self.checksums(timeout), self._trees, dtype)
            tied = re.search(r"tie_word_embeddings\W+(true|false)", json.dumps(model), re.I)
            return infer_blueprint(
                self._trees, dtype, tied=tied[1].lower() == "true" if tied else None
            )

    def adapter_support(self) -> AdapterSupport | None:
        with self._routes.expecting("/v1/models"):
            lora = self._config("lora_config")
            if not (lora or (self._info is None and adapted_modules(self._trees))):
                return None
            if self._routes.request("GET", "/v1/load_lora_adapter", may_lack=True).status == 404:
                return None
            cards = self._routes.call("GET", "/v1/models")["data"]
            return AdapterSupport(
                [card["id"] for card in cards if card.get("parent")],
                lora.get("max_lora_rank"),
                lora.get("target_modules"),
                self._release.swaps_adapters,
            )

    def join(self, group: GroupOrder, member: Member) -> None:
        info = {
            "master_address": group.host,
            "master_port": group.port,
            "rank_offset": group.rank_offset(member),
            "world_size": group.world_size,
            **(_packed(group) if self._release.packs_at_init else {}),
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
        if self._release.has_shutdown:
            self._routes.call("POST", "/shutdown_weight_transfer_engine")

    def pause(self, in_flight: InFlight, timeout: float, dropping: Collection[str] = ()) -> None:
        # A kept request would go on with the adapter that it began with.
        mode = _PAUSE_MODES["Drain" if dropping and in_flight == "Keep" else in_flight]
        # Clearing the cache also makes kept requests recompute their context with the new weights.
        self._routes.call("POST", f"/pause?mode={mode}&clear_cache=true", timeout)
        for name in dropping:
            self._routes.require_ok("POST", "/v1/unload_lora_adapter", body={"lora_name": name})

    def begin(self, timeout: float) -> None:
        if not self._release.has_begin:
            return
        try:
            self._routes.call("POST", "/start_weight_update", timeout, {})
        except SyncError as error:
            if "already active" not in str(error):
                raise
            # Finishing half an update gives an error, but it does close the update.
            self._routes.request("POST", "/finish_weight_update", timeout, {})
            self._routes.call("POST", "/start_weight_update", timeout, {})

    def receive(self, parcel: Parcel, timeout: float) -> None:
        if parcel.adapter_config:
            self._load_adapter(parcel.adapter_name, parcel.path, timeout)
            return
        assert parcel.group
        adapted = () if self._release.takes_plain_names else adapted_modules(self._trees)
        info = {
            "names": [under_lora(tensor.name, adapted) for tensor in parcel.tensors],
            "dtype_names": [tensor.dtype for tensor in parcel.tensors],
            "shapes": [tensor.shape for tensor in parcel.tensors],
            **({} if self._release.packs_at_init else _packed(parcel.group)),
        }
        self._routes.call("POST", "/update_weights", timeout, {"update_info": info})

    def require_local_loads(self) -> None:
        """A reload uses the loader that the engine booted with, and `dummy` makes weights up."""
        if self._info is None and not self._release.has_checksums:
            message = "Relay needs vLLM 0.32 or newer, or a /server_info that works: install pip"
            raise SyncError("EngineUnsupported", message)
        if (loader := self._config("load_config").get("load_format", "auto")) not in _FILE_LOADERS:
            message = (
                f"with --load-format {str(loader)[:40]}, vLLM would not read what Relay stages"
            )
            raise SyncError("EngineMisconfigured", f"{message}: use auto, or the Broadcast mode")

    def load_folder(self, path: str, timeout: float) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        self._routes.require_ok("POST", "/collective_rpc", timeout, body)

    def _load_adapter(self, name: str, path: str, timeout: float) -> None:
        body = {"lora_name": name, "lora_path": path, "load_inplace": self._release.swaps_adapters}
        reply = self._routes.request("POST", "/v1/load_lora_adapter", timeout, body, may_lack=True)
        if reply.status == 404:
            raise SyncError("VersionRefused", f"{self._routes.url} cannot see {path}")
        self._routes.checked("/v1/load_lora_adapter", reply)

    def finish(self, timeout: float) -> None:
        if self._release.has_begin:
            self._routes.call("POST", "/finish_weight_update", timeout, {})

    def flush(self, timeout: float) -> None:
        post = self._routes.call if self._release.reports_flush else self._routes.require_ok
        post("POST", "/reset_prefix_cache?reset_running_requests=true", timeout)

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Mapping[str, Any],
        adapter: str | None,
        timeout: float,
    ) -> list[Generated]:
        body = {**sampling, "prompt": prompts, "model": adapter, "return_token_ids": True}
        reply = self._routes.generate("/v1/completions", timeout, body)
        with self._routes.expecting("/v1/completions"):
            choices = sorted(reply["choices"], key=lambda each: each["index"])
            return [Generated(e["text"], e["token_ids"], e["finish_reason"]) for e in choices]

    def checksums(self, timeout: float) -> Mapping[str, str]:
        with self._routes.expecting("/weight_checker"):
            reply = self._routes.call("POST", "/weight_checker", timeout, {"action": "checksum"})
            return dict(reply["checksums"])

    def set_label(self, label: str) -> None:
        if self._release.has_label:
            self._routes.call("POST", "/update_weight_version", body={"new_version": label})

    def resume(self) -> None:
        self._routes.call("POST", "/resume")

    @cached_property
    def _release(self) -> Release:
        with self._routes.expecting("/version"):
            return release_named(str(self._routes.call("GET", "/version")["version"])[:64])

    @cached_property
    def _trees(self) -> list[str]:
        with self._routes.expecting("its model's description"):
            body = {"method": "get_model_inspection"}
            return [*map(str, self._routes.call("POST", "/collective_rpc", 60, body)["results"])]

    @cached_property
    def _info(self) -> Any:
        """None where the route is broken, as it is in any environment without pip."""
        with self._routes.expecting("/server_info"):
            reply = self._routes.request("GET", "/server_info?config_format=json", 60, None)
            return reply.json() if reply.status == 200 else None

    def _config(self, section: str) -> Mapping[str, Any]:
        with self._routes.expecting("/server_info"):
            return dict((self._info and self._info["vllm_config"].get(section)) or {})


def _packed(group: GroupOrder) -> dict[str, object]:
    return {"packed": group.packing != "per-tensor", "packed_buffer_size_bytes": group.bucket_bytes}


def _check_flags(info: Any, release: Release) -> None:
    config = info["vllm_config"]
    backend = (config.get("weight_transfer_config") or {}).get("backend")
    if backend != "nccl":
        state = (
            f"its weight transfer backend is {backend!r}" if backend else "weight transfer is off"
        )
        raise SyncError("EngineMisconfigured", f"{state}: {_NEEDS_NCCL}")
    if info["vllm_env"].get("VLLM_DISABLE_PYNCCL"):
        raise SyncError("EngineMisconfigured", "VLLM_DISABLE_PYNCCL makes vLLM ignore broadcasts")
    replicas = (config.get("parallel_config") or {}).get("data_parallel_size", 1)
    if replicas > 1 and not release.ranks_dp_replicas:
        raise SyncError("EngineUnsupported", "data parallelism needs vLLM 0.18 or newer")
