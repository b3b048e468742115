"""Reads a blueprint out of vLLM's checksum keys and its printed module tree."""

import re
from collections.abc import Collection, Iterable, Iterator

from weightsync.engines.blueprint import FUSED, Attention, Blueprint, Layer, Parameter
from weightsync.manifest import unwrapped

_Fields = dict[str, str]
_KEY = re.compile(r"dp\d+:pp(?P<pp>\d+):(?:\w+:)*tp(?P<tp>\d+):(?P<name>.+)")
# As in "  (0-27, 29): 29 x DecoderLayer(a=1, b=2)("
_LINE = re.compile(r"(?P<indent> +)\((?P<label>[^)]+)\): (?:\d+ x )?(?P<kind>\w+)(?P<rest>.*)")


def read_blueprint(keys: Iterable[str], trees: Iterable[str], dtype: str | None) -> Blueprint:
    """Raises ValueError if the keys or trees are not vLLM's."""
    modules = _all_modules(trees)
    parameters, pipelined = [], False
    for key in keys:
        if not (parts := _KEY.fullmatch(key)):
            raise ValueError(f"{key!r} names no rank and parameter")
        layer = _layer_at(parts["name"].rpartition(".")[0], modules)
        parameters.append(Parameter(key, unwrapped(parts["name"]), int(parts["tp"]), layer))
        pipelined |= parts["pp"] != "0"
    if not parameters:
        raise ValueError("it lists no parameters")
    return Blueprint(tuple(parameters), dtype, pipelined)


def infer_blueprint(trees: Iterable[str], dtype: str | None, *, tied: bool | None) -> Blueprint:
    """For releases that list modules but not parameters."""
    modules, parameters = _all_modules(trees), []
    for path, fields in modules.items():
        layer, attributes = _layer_at(path, modules), ["weight"]
        if path.endswith(".experts"):
            attributes = ["w13_weight", "w2_weight"]
        elif layer.kind == "other" or ".experts." in path:
            continue
        elif fields.get("bias") == "True":
            attributes.append("bias")
        names = [unwrapped(f"{path}.{attribute}") for attribute in attributes]
        parameters += [Parameter(name, name, 0, layer) for name in names]
    if not parameters:
        raise ValueError("it lists no layers")
    return Blueprint(tuple(parameters), dtype, checksum_kind="none", tied=tied, complete=False)


def adapted_modules(trees: Iterable[str]) -> set[str]:
    return wrapped_in_lora(f"{path}." for path in _all_modules(trees))


def wrapped_in_lora(names: Iterable[str]) -> set[str]:
    """The checkpoint's modules that an engine with these parameter names has wrapped."""
    wrapped = set()
    for name in names:
        path, found, _ = name.partition(".base_layer.")
        if found:
            module = path.rpartition(".")[2]
            parts = (module, *FUSED.get(module, ()))
            wrapped |= {path.removesuffix(module) + part for part in parts}
    return wrapped


def under_lora(name: str, wrapped: Collection[str]) -> str:
    path, _, attribute = name.rpartition(".")
    return f"{path}.base_layer.{attribute}" if path in wrapped else name


def _all_modules(trees: Iterable[str]) -> dict[str, _Fields]:
    return {
        path: fields
        for tree in dict.fromkeys(trees)  # each pipeline stage prints its own layers
        for path, fields in _modules(tree)
        if fields["kind"] != "PPMissingLayer"
    }


def _layer_at(path: str, modules: dict[str, _Fields]) -> Layer:
    sibling = modules.get(path.removesuffix(".base_layer").rpartition(".")[0] + ".attn", {})
    return _layer(modules.get(path, {}), sibling)


def _modules(tree: str) -> Iterator[tuple[str, _Fields]]:
    parents = [[""]]  # at each depth, the paths that the last line there stood for
    for line in tree.splitlines():
        if match := _LINE.fullmatch(line):
            del parents[len(match["indent"]) // 2 :]
            paths = [parent + name for parent in parents[-1] for name in _names(match["label"])]
            parents.append([path + "." for path in paths])
            fields = {**dict(re.findall(r"(\w+)=([^,()]+)", match["rest"])), "kind": match["kind"]}
            yield from ((path, fields) for path in paths)


def _names(label: str) -> Iterator[str]:
    for part in label.split(", "):
        if span := re.fullmatch(r"(\d{1,4})-(\d{1,4})", part):
            yield from map(str, range(int(span[1]), int(span[2]) + 1))
        else:
            yield part


def _layer(fields: _Fields, sibling: _Fields) -> Layer:
    quantised, tp_size = "quant" in fields, int(fields.get("tp_size", 1))
    if "output_features" in fields:
        attention = None
        if "num_kv_heads" in sibling:
            sizes = (int(sibling[key]) for key in ("head_size", "num_heads", "num_kv_heads"))
            attention = Attention(*sizes)
        split_rows, split_columns = "gather_output" in fields, "reduce_results" in fields
        return Layer(
            "column" if split_rows else "row" if split_columns else "replicated",
            rows=int(fields["output_features"]),
            columns=int(fields["in_features"]),
            tp_size=tp_size,
            attention=attention,
            quantised=quantised,
        )
    if "num_embeddings_padded" in fields:
        return Layer(
            "embedding",
            rows=int(fields["num_embeddings_padded"]) // tp_size,
            columns=int(fields["embedding_dim"]),
            tp_size=tp_size,
            vocabulary=int(fields["org_vocab_size"]),
            quantised=quantised,
        )
    if "hidden_size" in fields and "eps" in fields:
        return Layer("norm", rows=int(fields["hidden_size"]), epsilon=float(fields["eps"]))
    return Layer(quantised=quantised)
