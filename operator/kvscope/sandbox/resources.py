"""The resources that the demo and the end-to-end tests apply. Keywords are fields of the spec."""

from typing import Any

from kvscope.api import names
from kvscope.sandbox.kubectl import Object


def resource(kind: str, name: str, **spec: Any) -> Object:
    return {"apiVersion": names.API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}


def secret(name: str, **entries: str) -> Object:
    metadata = {"name": name, "labels": {names.WATCH: names.WATCH_USER}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": entries}


def tenant(name: str, *, key: str) -> list[Object]:
    keys = f"{name}-keys"
    return [secret(keys, backend=key), resource("Tenant", name, apiKeys=[{"secretRef": {"name": keys}}])]


def policy(name: str, *, cache: str, **spec: Any) -> Object:
    return resource("SharingPolicy", name, cacheNamespaceRef={"name": cache}, **spec)
