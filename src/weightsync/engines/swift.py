"""The routes of ms-swift's `swift rollout`.

Most of them only queue a command and answer 200, and none reports a worker's error. Workers take
commands in order, so a route that waits for them is a fence.
"""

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
from weightsync.engines.blueprint import Blueprint, Layer, Parameter
from weightsync.engines.routes import MAX_WORLD_SIZE
from weightsync.engines.vllm_model import under_lora, wrapped_in_lora
from weightsync.errors import SyncError
from weightsync.manifest import TensorSpec, unwrapped
from weightsync.packing import Bucket

_PATIENCE = 60.0  # no route answers while a batch is being generated
_SAMPLE = {
    "infer_requests": [{"messages": [{"role": "user", "content": "Count from 1 to 20, please."}]}],
    "request_config": {"max_tokens": 2, "temperature": 0, "logprobs": True, "top_logprobs": 10},
}


class Swift(Engine):
    product = "ms-swift"
    advice: ClassVar[Mapping[int, str]] = {
        401: "it needs its API key, from apiKeySecretRef or WEIGHTSYNC_API_KEY",
        404: "is it `swift rollout`, of ms-swift 4.6 or newer?",
    }
    health_path = None
    wire = "engine_hosted"
    in_flight_modes = ("Drain",)
    can_pause = False
    hides_errors = True
    takes_adapters_by = "broadcast"
    lora_flags = "--vllm_enable_lora true and --vllm_max_lora_rank"
    _plain_names = True

    def facts(self, *, broadcast: bool = True) -> EngineFacts:
        self._routes.require_up("/health/", _PATIENCE)
        with self._routes.expecting("/get_world_size/"):
            world_size = int(self._routes.call("GET", "/get_world_size/", _PATIENCE)["world_size"])
            if not 0 < world_size <= MAX_WORLD_SIZE:
                raise ValueError(f"a world size of {world_size}")
        with self._routes.expecting("/get_engine_type/"):
            return EngineFacts(str(self._engine_type["engine_type"])[:64], world_size, "flattened")

    def pulse(self) -> Pulse:
        self._state_keys(_PATIENCE)
        return Pulse(paused=False, label=None)

    def blueprint(self, timeout: float) -> Blueprint:
        parameters = (Parameter(key, unwrapped(key), 0, Layer()) for key in self._names)
        return Blueprint(tuple(parameters), None, sized=False, checksum_kind="none")

    def adapter_support(self) -> AdapterSupport | None:
        enabled = self._engine_type.get("enable_lora")
        return AdapterSupport(fractional_alpha=False) if enabled else None

    def join(self, group: GroupOrder, member: Member) -> None:
        self.leave()  # or it would ignore the next call
        self._fence(group.join_seconds)
        everywhere = "::" if ":" in group.host else "0.0.0.0"
        body = {"host": everywhere, "port": group.port, "world_size": group.world_size}
        self._routes.call("POST", "/init_communicator/", group.join_seconds, body)

    def leave(self) -> None:
        self._routes.call("POST", "/close_communicator/", _PATIENCE)

    def pause(self, in_flight: InFlight, timeout: float, dropping: Collection[str] = ()) -> None:
        self.flush(timeout)  # which waits for the requests that it has taken

    def receive(self, parcel: Parcel, timeout: float) -> None:
        specs = {tensor.name: tensor for tensor in parcel.tensors}
        described = [self._describe(bucket, specs) for bucket in parcel.buckets]
        # All are queued at once, so that a request which ignores the drain waits behind them.
        for route, body in _requests(described, parcel.adapter_config):
            self._routes.call("POST", route, timeout, body)
        self._fence(timeout)

    def finish(self, timeout: float) -> None:
        self._routes.call("POST", "/process_weights_after_loading/", timeout)

    def flush(self, timeout: float) -> None:
        if not self._reset("prefix", timeout):
            raise SyncError("EngineError", f"{self._routes.url} did not reset its prefix cache")
        for cache in ("encoder", "mm"):  # these two answer False even when they work
            self._reset(cache, timeout)

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Mapping[str, Any],
        adapter: str | None,
        timeout: float,
    ) -> list[Generated]:
        if not isinstance(prompts[0], str):
            raise SyncError("InvalidArgument", "ms-swift takes prompts only as text")
        requests = [{"messages": [{"role": "user", "content": each}]} for each in prompts]
        body = {"infer_requests": requests, "request_config": {**sampling, "return_details": True}}
        reply = self._routes.generate("/infer/", timeout, body)
        with self._routes.expecting("/infer/"):
            choices = [each["response"]["choices"][0] for each in reply]
            return [
                Generated(e["message"]["content"], e["token_ids"], e["finish_reason"])
                for e in choices
            ]

    @property
    def can_sample(self) -> bool:
        """Not if a request would run the user's tools."""
        return not any(map(self._engine_type.get, ("enable_multi_turn", "use_gym_env")))

    def sample(self, timeout: float) -> object:
        self.flush(timeout)
        reply = self._routes.require_ok("POST", "/infer/", timeout, _SAMPLE)
        with self._routes.expecting("/infer/"):
            return reply.json()[0]["response"]["choices"][0]["logprobs"]

    @property
    def guesses_names(self) -> bool:
        """Before 0.28, vLLM needs .base_layer in adapted layers' names, and later it refuses that.
        ms-swift does not say which release it runs on."""
        return bool(self._adapted)

    def guess_other_names(self) -> bool:
        self._plain_names = not self._plain_names
        return self.guesses_names

    def _describe(self, bucket: Bucket, specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
        return [
            {
                "name": under_lora(piece.tensor, () if self._plain_names else self._adapted),
                "dtype": f"torch.{specs[piece.tensor].dtype}",
                "shape": specs[piece.tensor].shape,
                "start_idx": piece.offset,
                "end_idx": piece.end,
                "numel": piece.stop,  # like the other two, in bytes
            }
            for piece in bucket
        ]

    def _fence(self, timeout: float) -> None:
        """The state keys come from the first replica alone, but a reset waits for all."""
        self._reset("mm", timeout)

    def _reset(self, cache: str, timeout: float) -> bool:
        with self._routes.expecting(route := f"/reset_{cache}_cache/"):
            return str(self._routes.call("POST", route, timeout)["message"]).endswith("True")

    def _state_keys(self, timeout: float) -> list[str]:
        with self._routes.expecting("/get_model_state_keys/"):
            keys = [*map(str, self._routes.call("GET", "/get_model_state_keys/", timeout)["keys"])]
        if not keys:
            message = f"{self._routes.url} lists no weights, so its engine has died: restart it"
            raise SyncError("EngineNeedsRestart", message)
        return keys

    @cached_property
    def _names(self) -> list[str]:
        return self._state_keys(_PATIENCE)

    @cached_property
    def _adapted(self) -> set[str]:
        return wrapped_in_lora(self._names)

    @cached_property
    def _engine_type(self) -> Any:
        return self._routes.call("POST", "/get_engine_type/", _PATIENCE)


def _requests(
    buckets: Sequence[list[dict[str, Any]]], adapter_config: Mapping[str, Any] | None
) -> list[tuple[str, object]]:
    """An adapter is one request: one bucket, or else one broadcast for each tensor."""
    if adapter_config and len(buckets) == 1:
        body = {"peft_config": adapter_config, "metadatas": buckets[0]}
        return [("/update_adapter_flattened_param/", body)]
    if adapter_config:
        body = {"peft_config": adapter_config, "lora_tensors_metadata": [one for (one,) in buckets]}
        return [("/update_adapter_param/", body)]
    return [
        ("/update_flattened_params/", {"metadatas": bucket})
        if bucket[1:]
        else ("/update_named_param/", {key: bucket[0][key] for key in ("name", "dtype", "shape")})
        for bucket in buckets
    ]
