"""The few API calls that the node makes, on plain JSON."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from datetime import UTC, datetime

import httpx2

from kvscope.sandbox.control_plane import ControlPlane
from kvscope.sandbox.kubectl import Object

log = logging.getLogger(__name__)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def path_of(resource: str, found: Object) -> str:
    return f"namespaces/{found['metadata']['namespace']}/{resource}/{found['metadata']['name']}"


async def _lines(reply: httpx2.Response) -> AsyncIterator[bytes]:
    """`aiter_lines` also splits at Unicode's line breaks, which a JSON string may hold."""
    rest = b""
    async for chunk in reply.aiter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line


class Api:
    """Paths are relative to `/api/v1/`."""

    def __init__(self, plane: ControlPlane) -> None:
        self.session = httpx2.AsyncClient(
            base_url=f"{plane.url}/api/v1/",
            headers={"Authorization": f"Bearer {plane.token}"},
            verify=plane.ssl_context(),
            trust_env=False,
            timeout=None,
        )

    async def call(self, method: str, path: str, body: Object | None = None) -> Object | None:
        """None if the object is gone or someone else got there first: a watch event then follows."""
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        reply = await self.session.request(method, path, json=body, headers={"Content-Type": kind})
        answer: Object = reply.json()
        if reply.is_error and reply.status_code not in (404, 409):
            log.warning("%s %s: %s", method, path, answer.get("message"))
        return None if reply.is_error else answer

    async def watch(self, resource: str) -> AsyncIterator[tuple[Object, bool]]:
        """Each object and whether it still exists, in every namespace, at first and after each change."""
        known: dict[str, Object] = {}
        while True:
            try:
                listing = (await self.session.get(resource)).raise_for_status().json()
                before, known = known, {item["metadata"]["uid"]: item for item in listing["items"]}
                for uid, item in (before | known).items():
                    yield item, uid in known
                query = {"watch": "true", "resourceVersion": listing["metadata"]["resourceVersion"]}
                async with self.session.stream("GET", resource, params=query) as reply:
                    async for line in _lines(reply.raise_for_status()):
                        event = json.loads(line)
                        if event["type"] == "ERROR":
                            break
                        item, exists = event["object"], event["type"] != "DELETED"
                        known[item["metadata"]["uid"]] = item
                        if not exists:
                            del known[item["metadata"]["uid"]]
                        yield item, exists
            except httpx2.HTTPError as error:
                log.warning("watching %s: %s", resource, error)
                await asyncio.sleep(1)
