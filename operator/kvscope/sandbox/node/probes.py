"""A container's `httpGet` and `tcpSocket` probes."""

import asyncio
from collections.abc import AsyncIterator

import httpx2

from kvscope.controllers.pod_client import pod_client, pod_url
from kvscope.sandbox.kubectl import Object


def port_number(port: int | str, containers: list[Object]) -> int:
    named = {
        p.get("name"): p["containerPort"] for container in containers for p in container.get("ports", [])
    }
    return port if isinstance(port, int) else int(named[port])


async def verdicts(probe: Object, *, container: Object, address: str) -> AsyncIterator[bool]:
    """Yields a result each time that it has come often enough in a row to count."""
    await asyncio.sleep(probe.get("initialDelaySeconds", 0))
    last, streak = None, 0
    while True:
        passed = await _passes(probe, container, address)
        last, streak = passed, streak + 1 if passed == last else 1
        if streak >= probe["successThreshold" if passed else "failureThreshold"]:
            yield passed
        await asyncio.sleep(probe["periodSeconds"])


async def _passes(probe: Object, container: Object, address: str) -> bool:
    action = probe.get("httpGet") or probe.get("tcpSocket")
    if action is None:
        return True
    port = port_number(action["port"], [container])
    try:
        async with asyncio.timeout(probe["timeoutSeconds"]):
            if "tcpSocket" in probe:
                _, writer = await asyncio.open_connection(address, port)
                writer.close()
                return True
            url = pod_url(address, port, action["path"], scheme=action["scheme"].lower())
            async with pod_client() as client:
                return not (await client.get(url, follow_redirects=True)).is_error
    except (OSError, httpx2.HTTPError, httpx2.InvalidURL):
        return False
