"""Calls to the API server through `kubernetes.aio`, on plain manifests.

The client's typed models are skipped: decoding thousands of objects into them takes seconds.
"""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration

from kvscope.api import names
from kvscope.api.kinds import KINDS
from kvscope.controllers import metrics
from kvscope.plan.core.world import Manifest
from kvscope_runtime.fetch.proxies import in_no_proxy_range

RESOURCES = {
    **{kind: (names.API_VERSION, model.plural) for kind, model in KINDS.items()},
    **{kind: ("v1", f"{kind.lower()}s") for kind in ("Secret", "ConfigMap", "Service", "Pod", "Event")},
    "Deployment": ("apps/v1", "deployments"),
    "ControllerRevision": ("apps/v1", "controllerrevisions"),
    "StatefulSet": ("apps/v1", "statefulsets"),
    "NetworkPolicy": ("networking.k8s.io/v1", "networkpolicies"),
    "Job": ("batch/v1", "jobs"),
    "PodDisruptionBudget": ("policy/v1", "poddisruptionbudgets"),
    "Lease": ("coordination.k8s.io/v1", "leases"),
}
_TIMEOUT = 30.0
_ATTEMPTS = 4
# With a parameter, the client sends the bytes that it is given.
_APPLY = "application/apply-patch+yaml; charset=utf-8"
_UNSAFE_IN_YAML = re.compile("[\x7f-\uffff]")
PAGE = 100
"""Small, since a parsed Deployment takes a quarter of a megabyte until its managed fields are dropped."""


class ApiError(Exception):
    """`status` is 0 when there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def path_of(kind: str, namespace: str, name: str = "") -> str:
    """Without a namespace, of the whole cluster."""
    version, plural = RESOURCES[kind]
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}/{name}".rstrip("/")


async def load_configuration(*, context: str | None = None) -> Configuration:
    configuration = Configuration()
    inside = os.environ.get("KUBERNETES_SERVICE_HOST") and not (context or os.environ.get("KUBECONFIG"))
    if inside:
        config.load_incluster_config(client_configuration=configuration)
    else:
        file = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")
        await config.load_kube_config(file, context=context, client_configuration=configuration)
    # A pod's proxy is for the outside, and the watches never use it. Nor does kubectl for this machine.
    local = urlsplit(configuration.host).hostname in ("localhost", "127.0.0.1", "::1")
    if inside or local or in_no_proxy_range(configuration.host):
        configuration.client_session_kwargs = {"trust_env": False}
    return configuration


class Kube:
    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self.may_write: Callable[[], bool] = lambda: True
        """Asked just before each write, so that a leader that was frozen writes nothing when it wakes."""

    @classmethod
    async def connect(cls, *, context: str | None = None) -> "Kube":
        return cls(ApiClient(await load_configuration(context=context)))

    async def close(self) -> None:
        await self._client.close()

    async def get(self, kind: str, namespace: str, name: str) -> Manifest | None:
        try:
            return await self.json("GET", path_of(kind, namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def list(
        self, kind: str, namespace: str, *, selector: str = "", name: str = "", page_size: int = PAGE
    ) -> AsyncIterator[Manifest]:
        """A consistent read: it holds every write that ended before it began."""
        query = {"labelSelector": selector, "limit": str(page_size)}
        if name:
            query["fieldSelector"] = f"metadata.name={name}"
        while True:
            page = await self.json("GET", path_of(kind, namespace), query=query)
            for item in page["items"]:
                item["metadata"].pop("managedFields", None)
                yield item | {"apiVersion": RESOURCES[kind][0], "kind": kind}
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def apply(self, manifest: Manifest, *, subresource: str = "") -> Manifest:
        kind, metadata = manifest["kind"], manifest["metadata"]
        path = path_of(kind, metadata["namespace"], f"{metadata['name']}/{subresource}")
        query = {"fieldManager": names.MANAGER, "force": "true"}
        return await self._write("PATCH", kind, path, _as_yaml(manifest), _APPLY, query)

    async def create(self, manifest: Manifest) -> Manifest:
        path = path_of(manifest["kind"], manifest["metadata"]["namespace"])
        return await self._write("POST", manifest["kind"], path, manifest, "application/json")

    async def patch(self, kind: str, namespace: str, name: str, patch: Manifest) -> Manifest:
        """A merge patch, for objects that are not the operator's to apply, such as pods."""
        return await self._write(
            "PATCH", kind, path_of(kind, namespace, name), patch, "application/merge-patch+json"
        )

    async def delete(self, manifest: Manifest) -> None:
        kind, metadata = manifest["kind"], manifest["metadata"]
        options = {"propagationPolicy": "Background", "preconditions": {"uid": metadata["uid"]}}
        try:
            await self._write(
                "DELETE",
                kind,
                path_of(kind, metadata["namespace"], metadata["name"]),
                options,
                "application/json",
            )
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def json(self, method: str, path: str, **options: Any) -> Manifest:
        result: Manifest = json.loads(await self.call(method, path, **options))
        return result

    async def call(
        self,
        method: str,
        path: str,
        *,
        query: dict[str, str] | None = None,
        body: Manifest | bytes | None = None,
        content_type: str = "application/json",
        guarded: bool = False,
    ) -> bytes:
        """Retries only 429, which means that nothing was done. Callers retry the rest from fresh reads."""
        for attempt in range(_ATTEMPTS):
            _, url, headers, *_ = await self._client.param_serialize(
                method,
                path,
                query_params=list((query or {}).items()),
                header_params={"Content-Type": content_type},
                auth_settings=["BearerToken"],
            )
            if guarded and not self.may_write():
                raise ApiError(0, "this operator is no longer the leader")
            try:
                async with asyncio.timeout(_TIMEOUT):
                    response = await self._client.call_api(method, url, headers, body)
                    data: bytes = await response.read()
            except (aiohttp.ClientError, OSError) as error:
                raise ApiError(0, f"the API server did not answer: {error!r}") from error
            if response.status != 429:
                break
            await asyncio.sleep(min(float(response.headers.get("Retry-After", 1)), 5) * (attempt + 1) / 2)
        if response.status >= 400:
            raise ApiError(response.status, _message(data))
        return data

    async def _write(
        self,
        method: str,
        kind: str,
        path: str,
        body: Manifest | bytes,
        content_type: str,
        query: dict[str, str] | None = None,
    ) -> Manifest:
        metrics.WRITES.labels(kind).inc()
        return await self.json(
            method, path, query=query, body=body, content_type=content_type, guarded=kind != "Lease"
        )


def _as_yaml(manifest: Manifest) -> bytes:
    """JSON that YAML reads the same. YAML has no surrogate pairs, and refuses some raw characters."""
    text = json.dumps(manifest, ensure_ascii=False)
    return _UNSAFE_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def _message(data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):
        return data[:200].decode(errors="replace")
