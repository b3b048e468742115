"""Writes the CRD, its copy in the chart and the reference page. With --check, only compares."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from weightsync.operator.resource import GROUP, KIND, PLURAL, VERSION, WeightSync

Schema = dict[str, Any]
ROOT = Path(__file__).parent.parent
NOTICE = "Generated from operator/resource.py by `make generate`."
READY = '.status.conditions[?(@.type=="Ready")]'
COLUMNS = [
    ("Ready", "string", f"{READY}.status", 0),
    ("Target", "string", ".status.target.name", 0),
    ("Current", "string", ".status.current.name", 0),
    ("Updated", "integer", ".status.updatedReplicas", 0),
    ("Replicas", "integer", ".status.replicas", 0),
    ("Reason", "string", f"{READY}.reason", 0),
    ("Source", "string", '.status.conditions[?(@.type=="SourceReady")].reason', 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Message", "string", f"{READY}.message", 1),
]


def structural(node: Schema, definitions: Schema) -> Schema:
    """Turns pydantic's JSON Schema into the subset that Kubernetes accepts."""
    node = dict(node)
    if "anyOf" in node:  # an optional field
        node = {**node.pop("anyOf")[0], **node}
    if "$ref" in node:
        node = {**definitions[node.pop("$ref").rpartition("/")[2]], **node}
    node.pop("title", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if node.get("default", "") is None:
        del node["default"]
    if "properties" in node:
        node["properties"] = {k: structural(v, definitions) for k, v in node["properties"].items()}
        if "default" in node:
            node["default"] = {k: v for k, v in node["default"].items() if v not in (None, [])}
    if "items" in node:
        node["items"] = structural(node["items"], definitions)
    if node.get("additionalProperties") is True:
        del node["additionalProperties"]
    return node


def root_schema() -> Schema:
    source = WeightSync.model_json_schema()
    definitions = source.pop("$defs")
    schema = structural(source, definitions)
    header = {"apiVersion": {"type": "string"}, "kind": {"type": "string"}}
    schema["properties"] = {**header, **schema["properties"], "metadata": {"type": "object"}}
    schema["required"] = ["spec"]
    return schema


def crd() -> str:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            dict(zip(("name", "type", "jsonPath", "priority"), column, strict=True))
            for column in COLUMNS
        ],
        "schema": {"openAPIV3Schema": root_schema()},
    }
    names = {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["wsync"]}
    document = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }
    unshared = json.loads(json.dumps(document))  # so that YAML writes no anchors
    return f"# {NOTICE}\n" + yaml.safe_dump(unshared, sort_keys=False, width=100)


def rows(node: Schema, prefix: str) -> Iterator[str]:
    for name, field in node.get("properties", {}).items():
        kind = ", ".join(f"`{value}`" for value in field.get("enum", [])) or field["type"]
        if "maximum" in field:
            kind += f", {field['minimum']} to {field['maximum']}"
        default = "required" if name in node.get("required", []) else ""
        if "default" in field and field["type"] not in ("object", "array"):
            default = f"`{field['default']}`"
        rules = [rule["message"] for rule in field.get("x-kubernetes-validations", [])]
        text = field["description"] + "".join(f" Checked: {rule}." for rule in rules)
        yield f"| `{prefix}{name}` | {kind} | {default} | {text} |"
        if "items" in field:
            yield from rows(field["items"], f"{prefix}{name}[].")
        elif name != "podSelector":  # the usual label selector
            yield from rows(field, f"{prefix}{name}.")


def reference() -> str:
    properties = root_schema()["properties"]
    lines = [
        f"<!-- {NOTICE} -->",
        "# The WeightSync resource",
        "",
        f"`apiVersion: {GROUP}/{VERSION}`, `kind: {KIND}`, short name `wsync`. The name has at",
        "most 63 characters. `kubectl explain weightsync.spec` gives the same text as this page.",
        "[Status](status.md) explains the conditions and their reasons.",
    ]
    for part in ("spec", "status"):
        lines += ["", f"## {part}", "", "| Field | Type | Default | Meaning |", "|---|---|---|---|"]
        lines += rows(properties[part], "")
    return "\n".join(lines) + "\n"


def main() -> None:
    files = {
        "crds/weightsyncs.yaml": crd(),
        # A copy, since Flux drops symbolic links from Git sources.
        "charts/weightsync/files/crds/weightsyncs.yaml": crd(),
        "docs/resource.md": reference(),
    }
    for name, content in files.items():
        path = ROOT / name
        if "--check" not in sys.argv:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        elif not path.exists() or path.read_text() != content:
            sys.exit(f"{name} is out of date: run `make generate`")


if __name__ == "__main__":
    main()
