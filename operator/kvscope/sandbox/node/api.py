"""The few API calls that the node makes, on plain JSON."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from datetime import UTC, datetime

import aiohttp

from kvscope.sandbox.control_plane import ControlPlane
from kvscope.sandbox.kubectl import Object

log = logging.getLogger(__name__)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def path_of(resource: str, found: Object) -> str:
    return f"namespaces/{found['metadata']['namespace']}/{resource}/{found['metadata']['name']}"


class Api:
    """Paths are relative to `/api/v1/`."""

    def __init__(self, plane: ControlPlane) -> None:
        self.session = aiohttp.ClientSession(
            f"{plane.url}/api/v1/",
            headers={"Authorization": f"Bearer {plane.token}"},
            connector=aiohttp.TCPConnector(ssl=plane.ssl_context()),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=4 << 20,  # A watch event is one line.
        )

    async def call(self, method: str, path: str, body: Object | None = None) -> Object | None:
        """None if the object is gone or someone else got there first: a watch event then follows."""
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        async with self.session.request(method, path, json=body, headers={"Content-Type": kind}) as reply:
            answer: Object = await reply.json()
            if not reply.ok and reply.status not in (404, 409):
                log.warning("%s %s: %s", method, path, answer.get("message"))
            return answer if reply.ok else None

    async def watch(self, resource: str) -> AsyncIterator[tuple[Object, bool]]:
        """Each object and whether it still exists, in every namespace, at first and after each change."""
        known: dict[str, Object] = {}
        while True:
            try:
                async with self.session.get(resource, raise_for_status=True) as reply:
                    listing = await reply.json()
                before, known = known, {item["metadata"]["uid"]: item for item in listing["items"]}
                for uid, item in (before | known).items():
                    yield item, uid in known
                query = {"watch": "true", "resourceVersion": listing["metadata"]["resourceVersion"]}
                async with self.session.get(resource, params=query, raise_for_status=True) as reply:
                    async for line in reply.content:
                        event = json.loads(line)
                        if event["type"] == "ERROR":
                            break
                        item, exists = event["object"], event["type"] != "DELETED"
                        known[item["metadata"]["uid"]] = item
                        if not exists:
                            del known[item["metadata"]["uid"]]
                        yield item, exists
            except aiohttp.ClientError as error:
                log.warning("watching %s: %s", resource, error)
                await asyncio.sleep(1)
