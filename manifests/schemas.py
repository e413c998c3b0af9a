"""JSON Schemas of the five kinds, for editors and kubeconform. Rules in CEL have no counterpart in them."""

from typing import Any

from kvscope.api import names
from kvscope.api.crds import Schema, schema_of
from kvscope.api.kinds import KINDS

_DRAFT = {"$schema": "http://json-schema.org/draft-07/schema#"}


def schemas() -> dict[str, Schema]:
    """By file name. `any.json` is for files that mix kinds: it checks ours and lets the others pass."""
    files, choices = {}, []
    for name, kind in KINDS.items():
        heading = {"apiVersion": {"const": names.API_VERSION}, "kind": {"const": name}}
        schema = _strict(schema_of(kind))
        schema["properties"] |= heading | {"status": {"type": "object"}}
        file = f"{name.lower()}_{names.VERSION}.json"
        files[file] = _DRAFT | schema
        choices.append({"if": {"properties": heading, "required": list(heading)}, "then": {"$ref": file}})
    return files | {"any.json": _DRAFT | {"allOf": choices}}


def _strict(node: Schema) -> Schema:
    """Refuses the unknown fields that the API server would drop."""
    strict: dict[str, Any] = {
        key: value for key, value in node.items() if not key.startswith(("x-kubernetes", "nullable"))
    }
    if node.get("x-kubernetes-int-or-string"):
        strict["type"] = ["integer", "string"]
    for key in node.keys() & {"items", "additionalProperties"}:
        strict[key] = _strict(node[key])
    if "properties" in node:
        strict["properties"] = {name: _strict(field) for name, field in node["properties"].items()}
        strict["additionalProperties"] = node.get("x-kubernetes-preserve-unknown-fields", False)
    return strict
