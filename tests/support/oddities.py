"""Odd values for every field of every kind. The fields come from the schemas, so a new one is covered."""

import base64
import copy
import functools
import json

from pydantic import ValidationError

from kvscope.api import names
from kvscope.api.base import STRICT
from kvscope.api.crds import schema_of
from kvscope.api.kinds import KINDS
from kvscope.sandbox.resources import policy, resource

_JSON = ['"\\ud83d"', "Infinity", "[" * 230 + "]" * 230]
TEXTS = [
    "\U0001f600 \x00\x1b[31m\x7f\x85\u2028\u202e\ufeff\uffff\r\n\t'\"\\ud83d {0} %s $(A) <<: *a #",
    *(f'{{"keys": [{{"kty": "RSA", "kid": {odd}}}]}}' for odd in _JSON),
    *(f'[{{"type": "function", "default": {odd}}}]' for odd in _JSON),
    "",
]
"""For fields that take any text, some of which is read as JSON."""
_SHAPED = [
    *(
        "0",
        "1e999",
        "null",
        "a..b",
        "x" * 50,
        "X-0",
        "0%",
        "90%",
        "0.0001%",
        "9999999999",
        "0.5m",
        "9" * 22 + "Pi",
    ),
    *("0ms", "1s", "999999.999h" * 2, "sha256:" + "0" * 64, "--seed=\U0001f600", "VLLM_0"),
    *(f"{scheme}://\U0001f600.invalid:99999/%00" for scheme in ("https", "hf", "oci", "s3")),
    *("https://[", "pvc://a/../..", "a.invalid/b:c"),
]
_NUMBERS = [0, 1, -1, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)]
_FREE = [
    {TEXTS[0]: [TEXTS[0], None, 1e308, -0.0, 2**63, {}], "k" * 2000: True},
    functools.reduce(lambda inner, _: {"a": inner}, range(230), {}),
]
EACH, ANY_KEY = 0, "odd"


def specimens(name, *, model, source):
    """A valid object of each kind, which reads every entry of `data`."""
    data = {"name": "odd"}
    entry = {key: data | {"key": key} for key in ("system", "tools", "template")}
    jwks = json.dumps({"keys": [{"kty": "RSA"}]})
    oidc = [{"issuer": "https://issuer.invalid", "audience": name, **more} for more in ({"jwks": jwks}, {})]
    oidc[1] |= {"claims": {"a": "b", "null": "c"}, "certSecretRef": data}
    proof = {"apiKeys": [{"secretRef": data}], "oidc": oidc}
    selector = {"matchExpressions": [{"key": "a", "operator": "NotIn", "values": ["b"]}]}
    prefixes = [
        {"name": "inline", "system": "text"},
        {"name": "read", "configMapKeyRef": entry["system"], "toolsConfigMapKeyRef": entry["tools"]},
    ]
    budget = {"limit": "100%"}
    manifests = [
        resource("Model", name, source=source("base"), chatTemplate={"configMapKeyRef": entry["template"]}),
        resource(
            "Adapter",
            name,
            modelRef={"name": model},
            source=source("lora") | {"secretRef": data},
            servedNames=["lora"],
            tenantSelector=selector,
        ),
        resource("Tenant", name, **proof),
        policy(name, cache=name, tenantSelector=selector, budget=budget),
        resource(
            "CacheNamespace",
            name,
            modelRef={"name": model},
            engine={"maxLoras": 1},
            publicPrefixes=prefixes,
            gateways=[{"tenantHeader": "X-Tenant", "tenantSelector": selector, **proof}],
        ),
    ]
    return {manifest["kind"]: json.loads(json.dumps(manifest)) for manifest in manifests}


def data(content):
    """The Secret and the ConfigMap that specimens read, with these bytes in every entry."""
    metadata = {"name": "odd", "labels": {names.WATCH: names.WATCH_USER}}
    keys = {"Secret": ("token", "ca.crt"), "ConfigMap": ("system", "tools", "template")}
    return [
        {"apiVersion": "v1", "kind": kind, "metadata": metadata}
        | {part: dict.fromkeys(keys[kind], base64.b64encode(content).decode())}
        for kind, part in (("Secret", "data"), ("ConfigMap", "binaryData"))
    ]


def fields(kind):
    """From the path of each field that a user writes to its schema."""
    annotations = (names.ROTATE, names.RECONCILE, names.APPROVE)
    found = {("metadata", "annotations", name): {"type": "string"} for name in annotations}
    return found | dict(_leaves(_schema(kind)["properties"]["spec"], ("spec",)))


def values(schema):
    """Some may be refused."""
    limits = [schema[key] for key in ("minimum", "maximum") if key in schema]
    by_type = {
        "string": [*TEXTS, *_SHAPED],
        "integer": [*limits, *_NUMBERS],
        "boolean": [True],
        "object": _FREE,
    }
    return list(schema.get("enum") or by_type.get(schema.get("type"), [*_NUMBERS, *_SHAPED]))


def with_value(manifest, path, value):
    """A copy with that field set, in the first item of its list where that is valid; else None."""
    for item in (0, -1):
        changed = _with(manifest, _schema(manifest["kind"]), path, value, item)
        try:
            KINDS[manifest["kind"]].model_validate(changed, context=STRICT)
        except ValidationError:
            continue
        return changed
    return None


def with_any_value(manifest, path, value):
    """As another release's CRDs might have admitted it."""
    return _with(manifest, _schema(manifest["kind"]), path, value, 0)


@functools.cache
def _schema(kind):
    return schema_of(KINDS[kind])


def _leaves(schema, path):
    if "items" in schema:
        yield from _leaves(schema["items"], (*path, EACH))
    elif "additionalProperties" in schema:
        yield from _leaves(schema["additionalProperties"], (*path, ANY_KEY))
    elif "properties" in schema:
        for name, field in schema["properties"].items():
            yield from _leaves(field, (*path, name))
    else:
        yield path, schema


def _with(node, schema, path, value, item):
    if not path:
        return value
    step, *rest = path
    if step == EACH:
        node = list(node or [None])
        node[item] = _with(node[item], schema["items"], rest, value, item)
        return node
    inner = schema.get("properties", {}).get(step) or schema.get("additionalProperties", {})
    node = copy.copy(_least(schema) if node is None else node)
    node[step] = _with(node.get(step), inner, rest, value, item)
    return node


def _least(schema, name=""):
    if "properties" in schema:
        return {key: _least(schema["properties"][key], key) for key in schema.get("required", ())}
    plain = {"string": "hf://org/base" if name == "uri" else "OTEL_A" if "VLLM" in str(schema) else "a"}
    if schema.get("x-kubernetes-int-or-string"):
        return "1Gi"
    plain["integer"] = schema.get("minimum", 1)
    return schema["enum"][0] if "enum" in schema else plain.get(schema.get("type"), {})
