"""vLLM's weight-transfer routes, with faults that a test can switch on."""

import contextlib
import os
import pickletools
import threading
from datetime import timedelta
from pathlib import Path

import torch
from safetensors.torch import load_file

from weightsync.manifest import TensorSpec
from weightsync.packing import pack
from weightsync.torchjobs.wires.libnccl import Nccl

from .model import Model

_IN_API_SERVER = {"health", "version", "get_world_size", "server_info"}


class Engine:
    """Each `route_*` method serves the route of that name.

    `faults` maps a route to `error`, `hang`, `absent` or a number of seconds to wait. For
    `update_weights` there are also `ignore`, `corrupt`, `break` and `freeze`; the last two strike
    at the third bucket. `reload_weights` has those but `corrupt`.
    `reset_prefix_cache` can `decline`. `thaw` ends all hangs.
    """

    def __init__(self, folder: Path, release: str = "0.35.0", backend: str | None = "nccl"):
        self.device = torch.device(os.environ.get("WEIGHTSYNC_DEVICE", "cuda:0"))
        self.model = Model(folder, self.device)
        self.release, self.backend = release, backend
        self.paused, self.updating, self.label = False, False, "default"
        self.faults: dict[str, str | float] = {}
        self.calls: list[str] = []
        self.thaw = threading.Event()
        self._core = threading.Lock()  # vLLM's engine core does one thing at a time
        self._nccl = self._wire = self._scratch = None

    def handle(self, route: str, body: dict) -> object:
        """Raises LookupError for a route that it lacks."""
        fault = self.faults.get(route)
        if fault == "absent" or not hasattr(self, f"route_{route}"):
            raise LookupError(route)
        with contextlib.nullcontext() if route in _IN_API_SERVER else self._core:
            self.calls.append(route)
            if fault == "hang" or isinstance(fault, float):
                self.thaw.wait(None if fault == "hang" else fault)
            if fault in ("error", "hang"):
                raise RuntimeError(f"planted fault in {route}")
            return getattr(self, f"route_{route}")(**body) or {"message": "done"}

    def route_health(self):
        pass

    def route_version(self):
        return {"version": self.release}

    def route_get_world_size(self):
        return {"world_size": 1}

    def route_server_info(self):
        config = {
            "model_config": {"dtype": str(self.model.dtype)},
            "weight_transfer_config": self.backend and {"backend": self.backend},
        }
        return {"vllm_config": config, "vllm_env": {}}

    def route_collective_rpc(self, method, args=(), kwargs=None):
        if method == "reload_weights":
            return self._reload(Path(kwargs["weights_path"]), self.faults.get(method))
        if method == "bare_receive":
            if self._scratch is None:
                self._scratch = torch.zeros(int(args[0]), dtype=torch.uint8, device=self.device)
            return self._receive(self._scratch)
        call = self.model.tree if method == "get_model_inspection" else getattr(self, method)
        return {"results": [str(call())]}

    def route_weight_checker(self, action):
        return {"checksums": self.model.checksums()}

    def route_is_paused(self):
        return {"is_paused": self.paused}

    def route_pause(self):
        self.paused = True

    def route_resume(self):
        self.paused = False

    def route_weight_info(self):
        return {"weight_version": self.label}

    def route_update_weight_version(self, new_version):
        self.label = new_version
        return {"success": True}

    def route_reset_prefix_cache(self):
        return {"success": self.faults.get("reset_prefix_cache") != "decline"}

    def route_init_weight_transfer_engine(self, init_info):
        if not self.backend:
            raise RuntimeError("Weight transfer not configured.")
        self._abort()
        address, size = (
            (init_info["master_address"], init_info["master_port"]),
            init_info["world_size"],
        )
        store = torch.distributed.TCPStore(
            *address, size, timeout=timedelta(seconds=20), use_libuv=False
        )
        operations = pickletools.genops(store.get("broadcast_from/0/0"))
        unique_id = next(value for _, value, _ in operations if isinstance(value, bytes))
        one = torch.zeros(1, device=self.device)
        nccl = Nccl()
        nccl.join(unique_id, init_info["rank_offset"], size)
        nccl.sum_one_float(one.data_ptr(), 0)
        one.item()
        self._nccl, self._wire = nccl, init_info

    def route_shutdown_weight_transfer_engine(self):
        if self.updating:
            raise RuntimeError("Cannot release a trainer connection during a weight update")
        self._abort()

    def route_start_weight_update(self):
        if self.updating:
            raise RuntimeError("a weight update is already active")
        self.updating = True

    def route_finish_weight_update(self):
        if not self.updating:
            raise RuntimeError("no matching start_weight_update")
        self.updating = False

    def route_update_weights(self, update_info):
        if not self.updating or not self._nccl:
            raise RuntimeError("no update is open, or there is no group")
        columns = (update_info[key] for key in ("names", "dtype_names", "shapes"))
        specs = {
            name: TensorSpec(name, dtype, shape)
            for name, dtype, shape in zip(*columns, strict=True)
        }
        self.updating = False  # a failure closes the update
        self._load(specs, self.faults.get("update_weights"))
        self.updating = True

    def _reload(self, folder: Path, fault: object) -> None:
        self.calls.append("reload_weights")
        for index, (name, tensor) in enumerate(load_file(folder / "model.safetensors").items()):
            if index == 2 and fault in ("break", "freeze"):
                self.thaw.wait(None if fault == "freeze" else 0)
                raise RuntimeError("planted fault at the third tensor")
            if fault != "ignore" and not name.startswith("mtp."):
                self.model.tensors[name].copy_(tensor)

    def _load(self, specs: dict[str, TensorSpec], fault: object) -> None:
        packing = "aligned" if self.release.startswith("0.35") else "unpadded"
        packing = packing if self._wire["packed"] else "per-tensor"
        buckets = pack([*specs.values()], packing, self._wire["packed_buffer_size_bytes"])
        parts = []
        for index, bucket in enumerate(buckets):
            if index == 2 and fault in ("break", "freeze"):
                self.thaw.wait(None if fault == "freeze" else 0)
                self._abort()
                raise RuntimeError("planted fault at the third bucket")
            data = torch.empty(bucket[-1].end, dtype=torch.uint8, device=self.device)
            self._receive(data)
            for piece in bucket:
                spec = specs[piece.tensor]
                parts.append(data[piece.offset : piece.end])
                if piece.stop == spec.nbytes:
                    whole, parts = torch.cat(parts) if parts[1:] else parts[0], []
                    if fault != "ignore":
                        values = whole.view(getattr(torch, spec.dtype)).view(spec.shape)
                        self.model.tensors[spec.name].copy_(values)
        if fault == "corrupt":
            self.model.tensors["model.layers.0.self_attn.k_proj.weight"][-1, -1] += 1

    def _receive(self, data: torch.Tensor) -> None:
        self._nccl.broadcast(data.data_ptr(), data.nbytes, 0, 0)
        if data.is_cuda:
            torch.cuda.synchronize()

    def _abort(self) -> None:
        if self._nccl:
            self._nccl.abort()
        self._nccl = None
