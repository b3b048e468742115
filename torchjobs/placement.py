"""Decides whether a version fits a running model, and which bytes each parameter should then hold.

Engines accept many wrong checkpoints in silence, so this runs before any pause. Parameters with
the usual decoder names are held to exact rules. An engine may rename or rearrange others in ways
that cannot be seen from outside; there, layers are only required to agree with each other.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightsync.engines.blueprint import FUSED, Blueprint, Parameter
from weightsync.errors import SyncError, some_of
from weightsync.manifest import EMBEDDING, HEAD, PLAIN_FLOATS, Manifest, TensorSpec
from weightsync.packing import sending_order
from weightsync.torchjobs.experts import expert_faults
from weightsync.torchjobs.layer_sizes import filled_in, is_known_family
from weightsync.torchjobs.model_config import config_faults
from weightsync.torchjobs.sharding import Recipe, recipe_for, shape_faults

_USUAL = re.compile(
    r"(lm_head|model\.(embed_tokens|norm|layers\.\d+\.("
    r"self_attn\.((qkv|[qkvo])_proj|[qk]_norm)|mlp\.(gate_up|gate|up|down)_proj|\w+_layernorm"
    r")))\.(weight|bias)"
)
_MIXTURE = re.compile(r"\.mlp\.(experts|gate|shared_expert\w*)\.")


@dataclass(frozen=True)
class Expectation:
    parameter: Parameter
    recipe: Recipe | None  # None if its bytes cannot be predicted
    certain: bool  # whether a different checksum proves that the weights are wrong


@dataclass(frozen=True)
class Placement:
    tensors: list[TensorSpec]  # what to send, in order
    expectations: list[Expectation]


def role_of(name: str) -> str:
    """The same for a parameter in every layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "N", name)


def place(blueprint: Blueprint, manifest: Manifest, previous: Manifest | None) -> Placement:
    """Raises SyncError naming the faults. `previous` is the version that this engine last took."""
    blueprint = filled_in(blueprint, manifest, previous)
    unused = _unused(manifest.config)
    tensors = {name: each for name, each in manifest.tensors.items() if not unused.search(name)}
    names = {parameter.name for parameter in blueprint.parameters}
    usual = _is_usual(blueprint, manifest.config)
    faults = config_faults(blueprint, manifest, previous, usual=usual)

    if EMBEDDING in names and HEAD not in names and HEAD in tensors:
        del tensors[HEAD]
        if manifest.sha256[HEAD] != manifest.sha256.get(EMBEDDING):
            faults.append(f"the engine ties {HEAD} to {EMBEDDING}, but the version's differ")
    finder = Finder(tensors, names)
    sources = {name: finder.sources(name) for name in names}
    # A pipeline's last stage keeps its own copy of a tied embedding.
    if blueprint.pipelined and HEAD not in tensors and manifest.config.get("tie_word_embeddings"):
        sources[HEAD] = [EMBEDDING]
    faults += _name_faults(sources, tensors, usual=usual) or expert_faults(tensors, gated=usual)
    # How ranks share experts out cannot be seen from outside.
    split = len(blueprint.parameters) > len(names) and any(
        each.tp_rank or not blueprint.pipelined for each in blueprint.parameters
    )

    expectations = []
    for parameter in blueprint.parameters:
        certain = usual and blueprint.sized and bool(_USUAL.fullmatch(parameter.name))
        recipe = None
        if all(name in tensors for name in sources[parameter.name]):
            parts = [tensors[name] for name in sources[parameter.name]]
            misfits = _dtype_faults(parameter, parts) or shape_faults(
                parameter, parts, exact=certain
            )
            faults += misfits
            if not misfits and not (split and ".experts." in parameter.name):
                recipe = recipe_for(parameter, parts)
        expectations.append(Expectation(parameter, recipe, certain))
    faults += _reshaped(tensors, previous)
    if faults:
        raise SyncError("VersionRefused", some_of([*dict.fromkeys(faults)], separator="; "))
    return Placement(sending_order(tensors.values()), expectations)


def _is_usual(blueprint: Blueprint, config: Mapping[str, Any]) -> bool:
    parameters = blueprint.parameters
    nothing_hidden = blueprint.complete or (
        is_known_family(config) and not any(each.layer.quantised for each in parameters)
    )
    return nothing_hidden and all(
        _USUAL.fullmatch(each.name) or _MIXTURE.search(each.name) for each in parameters
    )


def _unused(config: Mapping[str, Any]) -> re.Pattern[str]:
    """Matches tensors that engines do not load: old RoPE caches, and layers for drafting tokens."""
    patterns = [r"rotary_emb\.inv_freq$", r"^(model\.)?mtp(_layers)?\."]
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    layers, drafts = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers")
    if isinstance(layers, int) and isinstance(drafts, int):
        patterns += [rf"model\.layers\.{layers + each}\." for each in range(min(drafts, 16))]
    return re.compile("|".join(patterns))


class Finder:
    """Finds the version's names for the tensors that make up an engine's parameter."""

    def __init__(self, tensors: Mapping[str, TensorSpec], engine_names: set[str]) -> None:
        # Engines and checkpoints nest multimodal and GPT-style models differently.
        self._renamed = any(re.search(r"language_model\.|^transformer\.", n) for n in engine_names)
        self._spelling = {self._canonical(name): name for name in tensors}
        self._experts: dict[str, list[str]] = {}
        for spec in sending_order(tensors.values()):
            block, found, _ = self._canonical(spec.name).partition(".experts.")
            if found:
                self._experts.setdefault(block, []).append(spec.name)

    def _canonical(self, name: str) -> str:
        return (
            re.sub(r"^((model|language_model|transformer)\.)+", "", name) if self._renamed else name
        )

    def sources(self, name: str) -> list[str]:
        """May name tensors that the version lacks."""
        canonical = self._canonical(name)
        if canonical in self._spelling:
            return [self._spelling[canonical]]
        block, found, _ = canonical.partition(".experts.")
        if found:
            return self._experts.get(block, [f"{block}.experts.*"])
        *path, module, attribute = ["", *canonical.split(".")]
        parts = [".".join([*path, part, attribute])[1:] for part in FUSED.get(module, (module,))]
        return [self._spelling.get(part, part) for part in parts]


def _name_faults(
    sources: Mapping[str, list[str]],
    tensors: Mapping[str, TensorSpec],
    *,
    usual: bool,
) -> list[str]:
    needed = {name for names in sources.values() for name in names}
    found = needed & tensors.keys()
    missing, unknown = needed - found, tensors.keys() - found
    if not found:
        return [
            f"no name matches: the version has {min(tensors, default='nothing')}"
            f" where the engine has {min(sources)}"
        ]
    if not usual:
        # A name that matches nothing on either side is probably one that the engine translates.
        roles = {role_of(name) for name in found}
        partial = {n for names in sources.values() if found & set(names) for n in names}
        missing = {
            name
            for name in missing
            if role_of(name) in roles
            or name in partial
            or (not unknown and name.endswith((".weight", ".bias")))
        }
        unknown = {name for name in unknown if role_of(name) in roles}
    faults = []
    if missing:
        faults.append(f"the version lacks {some_of(sorted(missing))}")
    if unknown:
        faults.append(f"the engine has no place for {some_of(sorted(unknown))}")
    return faults


def _dtype_faults(parameter: Parameter, parts: list[TensorSpec]) -> list[str]:
    layer = parameter.layer
    if layer.kind == "other" and not layer.quantised:
        return []
    return [
        f"{part.name} is {part.dtype}, but the engine's layer is"
        f" {'quantised' if layer.quantised else 'not quantised'}"
        for part in parts
        if part.name.endswith(".weight") and (part.dtype in PLAIN_FLOATS) == layer.quantised
    ]


def _reshaped(tensors: Mapping[str, TensorSpec], previous: Manifest | None) -> list[str]:
    before = previous.tensors if previous else {}
    return [
        f"{name} has shape {list(tensor.shape)}, but the engine needs {list(before[name].shape)}"
        for name, tensor in tensors.items()
        if name in before and before[name].shape != tensor.shape
    ]
