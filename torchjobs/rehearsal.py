"""Finds out whether loads work at all on an engine that hides their errors.

Zeros are loaded first, and the real tensors after. If the engine answers a prompt in exactly the
same way both times, the real ones did not arrive. It is done once for each set of shapes.
"""

import hashlib
import re

from weightsync.errors import SyncError
from weightsync.manifest import Manifest, TensorSpec
from weightsync.store import Version
from weightsync.torchjobs.receiver import Receiver, remaining
from weightsync.torchjobs.shipments import of_adapter, of_weights, zeros
from weightsync.torchjobs.transfer import Transfer

_FINAL_NORM = re.compile(r"(^|\.)(language_)?model\.norm\.weight$")
_ADAPTABLE = re.compile(r"layers\.\d+\.(self_attn\.o_proj|mlp\.down_proj)\.weight$")


class Rehearsal:
    def __init__(self, receiver: Receiver, transfer: Transfer, deadline: float) -> None:
        self._receiver, self._transfer, self._deadline = receiver, transfer, deadline
        self._blank_answer: object = None

    def blank(self, version: Version) -> None:
        self._blank_answer, manifest, group = None, version.manifest, self._transfer.group
        specs = [*manifest.tensors.values()]
        if frozenset(specs) in self._receiver.rehearsed:
            return
        if manifest.is_adapter:
            if _has_no_effect(manifest):
                return
            shipment = of_adapter(zeros(specs), manifest.config, group)
        elif norms := [spec for spec in specs if _FINAL_NORM.search(spec.name)]:
            shipment = of_weights(zeros(norms), norms, group)
        else:
            return
        self._transfer.run_for(self._receiver, shipment)
        self._blank_answer = self._receiver.engine.sample(remaining(self._deadline))

    def confirm(self, version: Version) -> None:
        if self._blank_answer is None:
            return
        if self._receiver.engine.sample(remaining(self._deadline)) == self._blank_answer:
            advice = "is it a model of the same size?"
            if version.manifest.is_adapter:
                advice = f"is --vllm_max_lora_rank at least {version.manifest.config['r']}?"
            message = f"the engine acknowledged {version.name} but did not load it: {advice}"
            raise SyncError("EngineError", f"{message} Its log has the cause")
        self._receiver.rehearsed.add(frozenset(version.manifest.tensors.values()))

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


def _has_no_effect(adapter: Manifest) -> bool:
    """As is true of every adapter before its first step."""
    return adapter.config["lora_alpha"] == 0 or all(
        adapter.sha256[name] == hashlib.sha256(bytes(tensor.nbytes)).hexdigest()
        for name, tensor in adapter.tensors.items()
        if name.endswith(".lora_B.weight")
    )
