"""Finds out whether loads work at all on an engine that hides their errors.

A request is loaded in order, up to its first error. So a trial request ends with zeros for the
model's final norm: if restoring the norm does not change the engine's answer, the request failed.
A tensor that is too large is cut off with no error at all, so its last line must matter too.
An adapter loads whole or not at all, so it is compared with one of zeros. Both are done once for
each set of shapes.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from weightsync.boxes import with_item
from weightsync.engines.base import Parcel
from weightsync.errors import SyncError, some_of
from weightsync.manifest import PLAIN_FLOATS, Manifest, TensorSpec
from weightsync.packing import pack
from weightsync.store import Version
from weightsync.stored import StoredTensor
from weightsync.torchjobs.layouts.merging import joined, rows
from weightsync.torchjobs.placement import role_of
from weightsync.torchjobs.receiver import Receiver, remaining
from weightsync.torchjobs.shipments import Shipment, of_adapter, of_weights, zeros
from weightsync.torchjobs.transfer import Transfer

_FINAL_NORM = re.compile(r"((language_)?model\.)+norm\.weight|transformer\.(ln|norm)_f\.weight")
_ADAPTABLE = re.compile(r"layers\.\d+\.(self_attn\.o_proj|mlp\.down_proj)\.weight$")
_WIDEST_ITEM = 8
_TEXT_LAYER = re.compile(r"((language_)?model\.)+layers\.")
# Between them, these axes show the count of key heads, the count of heads and the MLP's width.
_SIZING = {"self_attn.v_proj": 0, "self_attn.o_proj": 1, "mlp.down_proj": 1}


class _Large:
    """Reads as numbers far above any weight, in every float type."""

    path = Path("large numbers")

    def intact(self) -> bool:
        return True

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = b"\x44" * buffer.nbytes


class Rehearsal:
    def __init__(self, receiver: Receiver, transfer: Transfer, deadline: float) -> None:
        self._receiver, self._transfer, self._deadline = receiver, transfer, deadline
        self._engine = receiver.engine

    def require_possible(self, weights: Shipment) -> None:
        if self._engine.guesses_names and not (self._engine.can_sample and _final_norm(weights)):
            raise SyncError(
                "VersionRefused",
                "with LoRA on, whole weights need a trial, which this server or model does not"
                " allow: send it only adapters, or start it without LoRA",
            )

    def try_weights(self, weights: Shipment) -> None:
        shapes, norm = frozenset(weights.parcel.tensors), _final_norm(weights)
        if shapes in self._receiver.rehearsed or not (norm and self._engine.can_sample):
            return
        for tensors in _unlike_buckets(weights, norm):
            if not self._loads(weights, tensors, norm) and not (
                self._engine.guess_other_names() and self._loads(weights, tensors, norm)
            ):
                names = some_of([tensor.name for tensor in tensors])
                raise _not_loaded(names, "is it a model of the same size?")
        self._require_last_lines(weights)
        self._receiver.rehearsed.add(shapes)

    def _require_last_lines(self, weights: Shipment) -> None:
        sent, probed = {each.name: each for each in weights.parcel.tensors}, {}
        for module, axis in _SIZING.items():
            named = (each for name, each in sent.items() if name.endswith(f".{module}.weight"))
            spec = next((each for each in named if _TEXT_LAYER.match(each.name)), None)
            if spec and spec.dtype in PLAIN_FLOATS and len(spec.shape) == 2:
                probed[spec] = axis

        def answer_with(changed: dict[str, StoredTensor]) -> object:
            stored = {**weights.stored, **changed}
            return self._answer_after(of_weights(stored, [*probed], self._transfer.group))

        unchanged = answer_with({}) if probed else None
        for spec, axis in probed.items():
            kept = rows(weights.stored[spec.name], 0, spec.shape[axis] - 1, axis)
            last = StoredTensor.at(replace(spec, shape=with_item(spec.shape, axis, 1)), _Large(), 0)
            if answer_with({spec.name: joined([kept, last], axis)}) == unchanged:
                message = f"the engine loads only a part of {spec.name}: is it a larger model's?"
                raise SyncError("EngineError", message)

    def _loads(self, weights: Shipment, tensors: Sequence[TensorSpec], norm: TensorSpec) -> bool:
        group, trial = self._transfer.group, [*tensors, norm]
        restore = of_weights(weights.stored, [norm], group)
        self._transfer.run_for(self._receiver, restore)
        parcel = Parcel(trial, pack(trial, "unpadded", sum(each.nbytes for each in trial)), group)
        answer = self._answer_after(Shipment({**weights.stored, **zeros([norm])}, parcel))
        return answer != self._answer_after(restore)

    def load_adapter(self, adapter: Version) -> None:
        manifest, group = adapter.manifest, self._transfer.group
        real = of_adapter(adapter.checkpoint.tensors, manifest.config, group)
        shapes = frozenset(manifest.tensors.values())
        if shapes in self._receiver.rehearsed or not self._engine.can_sample:
            self._transfer.run_for(self._receiver, real)
            return
        blank = self._answer_after(of_adapter(zeros([*shapes]), manifest.config, group))
        if blank != self._answer_after(real):
            self._receiver.rehearsed.add(shapes)
        elif not _has_no_effect(manifest):
            rank = manifest.config["r"]
            raise _not_loaded(adapter.name, f"is --vllm_max_lora_rank at least {rank}?")

    def _answer_after(self, shipment: Shipment) -> object:
        self._transfer.run_for(self._receiver, shipment)
        return self._engine.sample(remaining(self._deadline))

    def clear_adapter(self, weights: Manifest) -> None:
        """There is no route to unload an adapter, so one that does nothing takes its place."""
        for weight in weights.tensors.values():
            if _ADAPTABLE.search(weight.name) and len(weight.shape) == 2:
                module, (rows, columns) = weight.name.removesuffix(".weight"), weight.shape
                specs = [
                    TensorSpec(f"{module}.lora_A.weight", "float32", (1, columns)),
                    TensorSpec(f"{module}.lora_B.weight", "float32", (rows, 1)),
                ]
                config = {"r": 1, "lora_alpha": 1, "target_modules": [module.rpartition(".")[2]]}
                shipment = of_adapter(zeros(specs), config, self._transfer.group)
                self._transfer.run_for(self._receiver, shipment)
                return


def _final_norm(weights: Shipment) -> TensorSpec | None:
    return next((each for each in weights.parcel.tensors if _FINAL_NORM.fullmatch(each.name)), None)


def _unlike_buckets(weights: Shipment, norm: TensorSpec) -> Iterator[list[TensorSpec]]:
    """Between them, these have a tensor of each role, dtype and shape."""
    seen: set[TensorSpec] = set()
    for bucket in weights.parcel.buckets:
        specs = [weights.stored[piece.tensor].spec for piece in bucket]
        # After an odd size, the norm would not be aligned.
        specs = [each for each in specs if each != norm and each.nbytes % _WIDEST_ITEM == 0]
        kinds = {TensorSpec(role_of(each.name), each.dtype, each.shape) for each in specs}
        if kinds - seen:
            seen |= kinds
            yield specs


def _not_loaded(what: str, advice: str) -> SyncError:
    message = f"the engine acknowledged {what} but did not load it: {advice}"
    return SyncError("EngineError", f"{message} Its log has the cause")


def _has_no_effect(adapter: Manifest) -> bool:
    """As is true of every adapter before its first step."""
    return adapter.config["lora_alpha"] == 0 or all(
        adapter.sha256[name] == hashlib.sha256(bytes(tensor.nbytes)).hexdigest()
        for name, tensor in adapter.tensors.items()
        if name.endswith(".lora_B.weight")
    )
