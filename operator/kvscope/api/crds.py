"""Turns the pydantic models into CustomResourceDefinitions, whose schemas must be structural."""

from typing import Any

from kvscope.api import names
from kvscope.api.base import IS_NULL
from kvscope.api.common import Column, Resource
from kvscope.api.kinds import KINDS

Schema = dict[str, Any]

_READY = '.status.conditions[?(@.type=="Ready")]'
_COMMON_COLUMNS = (
    Column("Ready", f"{_READY}.status"),
    Column("Status", f"{_READY}.reason"),
    Column("Age", ".metadata.creationTimestamp", "date"),
    Column("Message", f"{_READY}.message", wide=True),
)
_RULES = "x-kubernetes-validations"


def crds() -> list[dict[str, Any]]:
    return [crd(kind) for kind in KINDS.values()]


def crd(kind: type[Resource]) -> dict[str, Any]:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind.__name__,
                "plural": kind.plural,
                "singular": kind.__name__.lower(),
                "shortNames": [kind.short_name],
                "categories": ["kvscope"],
            },
            "versions": [
                {
                    "name": names.VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}, **kind.subresources},
                    "additionalPrinterColumns": [
                        {"name": c.name, "type": c.type, "jsonPath": c.path}
                        # The API server drops a priority of 0, which GitOps tools would show as drift.
                        | ({"priority": 1} if c.wide else {})
                        for c in (*kind.columns, *_COMMON_COLUMNS)
                    ],
                    "schema": {"openAPIV3Schema": schema_of(kind)},
                }
            ],
        },
    }


def schema_of(kind: type[Resource]) -> Schema:
    loose = kind.model_json_schema()
    schema = _structural(loose, loose["$defs"])
    fields = schema["properties"]
    # Helm and Flux take an object without a status for healthy.
    fields["status"]["default"] = {"observedGeneration": -1}
    schema["properties"] = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
        "spec": fields["spec"],
        "status": fields["status"],
    }
    schema["required"] = [name for name in schema["required"] if name != "metadata"]
    if kind.name_rule:
        schema[_RULES] = [{"rule": kind.name_rule.cel, "message": kind.name_rule.message}]
    return {key: value for key, value in schema.items() if value != []}


def _structural(node: Schema, definitions: dict[str, Schema]) -> Schema:
    node = _flatten(node, definitions)
    node = {key: value for key, value in node.items() if key not in ("title", "$defs")}
    # An empty default would show in every stored object and say nothing. An object's is stored as {}, so
    # that the API server fills in the defaults of its fields.
    default = node.pop("default", None)
    if isinstance(default, str | int):
        node["default"] = default
    elif isinstance(default, dict) and any(isinstance(value, str | int) for value in default.values()):
        node["default"] = {}
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "properties" in node:
        node["properties"] = {k: _structural(v, definitions) for k, v in node["properties"].items()}
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    extra = node.pop("additionalProperties", None)
    if extra is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif extra:
        node["additionalProperties"] = _structural(extra, definitions)
    if refusals := _null_refusals(node):
        node[_RULES] = [*refusals, *node.get(_RULES, [])]
    return node


def _null_refusals(node: Schema) -> list[Schema]:
    """No rule runs on a null, so its holder refuses it. `has` takes it for absent, but its key is listed."""
    rules = [
        {"rule": f"has(self.{name}) || !dyn(self).exists(k, k == '{name}')", "message": f"{name} {IS_NULL}"}
        for name, field in node.get("properties", {}).items()
        if field.get("nullable")
    ]
    if node.get("additionalProperties", {}).get("nullable"):
        rules.append({"rule": "self.all(k, type(self[k]) != null_type)", "message": f"an entry {IS_NULL}"})
    return rules


def _flatten(node: Schema, definitions: dict[str, Schema]) -> Schema:
    """Inlines references and rewrites the two unions in use: optional, and integer or string."""
    outer = {key: value for key, value in node.items() if key not in ("$ref", "anyOf")}
    if "$ref" in node:
        inner = definitions[node["$ref"].rpartition("/")[2]]
    elif "anyOf" in node:
        choices = [choice for choice in node["anyOf"] if choice.get("type") != "null"]
        if len(choices) == 1:
            inner = _flatten(choices[0], definitions)
        else:
            (text,) = (choice for choice in choices if choice["type"] == "string")
            inner = {"x-kubernetes-int-or-string": True, "maxLength": text["maxLength"]}
    else:
        return node
    rules = [*inner.get(_RULES, []), *outer.get(_RULES, [])]
    return {**inner, **outer, **({_RULES: rules} if rules else {})}
