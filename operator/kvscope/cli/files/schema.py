"""Checks an object's shape against a CRD's structural schema, as the API server does before any rule."""

import difflib
from collections.abc import Mapping
from typing import Any

from kvscope.api.base import IS_NULL
from kvscope.api.crds import Schema
from kvscope.cli.files.documents import Field

Findings = list[tuple[Field, str]]

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "string": ((str,), "a string"),
    "integer": ((int,), "a whole number"),
    "boolean": ((bool,), "true or false"),
    "array": ((list,), "a list"),
    "object": ((dict,), "a mapping"),
    "int-or-string": ((int, str), "a whole number or a string"),
}
_FOUND = {str: "a string", int: "a number", float: "a number", bool: "true or false", list: "a list"}
_FOUND |= {dict: "a mapping", type(None): "empty"}


def pruned(value: Any, schema: Schema, findings: Findings, field: Field = ()) -> Any:
    """The value without empty and unknown fields. Unknown ones and wrong types are added to `findings`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    types, wanted = _TYPES[schema.get("type", "int-or-string")]
    if type(value) not in types:
        remedy = "; put it in quotes" if str in types and isinstance(value, int | float) else ""
        findings.append((field, f"must be {wanted}, not {_FOUND.get(type(value), 'tagged data')}{remedy}"))
        return value
    if isinstance(value, list):
        return [pruned(item, schema["items"], findings, (*field, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return _pruned_fields(value, schema, findings, field)
    return value


def _pruned_fields(value: dict[str, Any], schema: Schema, findings: Findings, field: Field) -> dict[str, Any]:
    known, kept = schema.get("properties", {}), {}
    for key, item in value.items():
        inner = known.get(key) or schema.get("additionalProperties")
        if item is None:
            if inner and inner.get("nullable"):
                findings.append(((*field, key), IS_NULL))
            continue
        if inner:
            kept[key] = pruned(item, inner, findings, (*field, key))
        elif schema.get("x-kubernetes-preserve-unknown-fields"):
            kept[key] = item
        else:
            findings.append(((*field, key), f"unknown field; {suggestion(key, known)}"))
    return kept


def suggestion(word: str, known: Mapping[str, object]) -> str:
    spellings = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), spellings, n=1, cutoff=0.7):
        return f"did you mean {spellings[close[0]]}?"
    return f"choose from {', '.join(known)}"
