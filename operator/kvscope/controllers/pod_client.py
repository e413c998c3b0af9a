"""Calls to a pod's own address."""

import asyncio
from collections.abc import Mapping

import httpx2

# Made once, since a client would otherwise make its own. Only a probe may use TLS, and like the kubelet's it
# does not check the pod's certificate.
_UNVERIFIED = httpx2.create_ssl_context(verify=False)


def pod_client() -> httpx2.AsyncClient:
    """Use one for each pod: every request walks its client's whole pool, so a shared one slows a fleet."""
    return httpx2.AsyncClient(verify=_UNVERIFIED, trust_env=False, timeout=None)


def pod_url(address: str, port: int, path: str, *, scheme: str = "http") -> str:
    host = f"[{address}]" if ":" in address else address
    return f"{scheme}://{host}:{port}/{path.removeprefix('/')}"


async def get(
    client: httpx2.AsyncClient, url: str, *, timeout: float, headers: Mapping[str, str] | None = None
) -> httpx2.Response:
    """The timeout covers the whole call, where httpx2's own would start again with each byte."""
    async with asyncio.timeout(timeout):
        try:
            return await client.get(url, headers=headers)
        except (httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError):
            # The pod may close an idle connection just as it is used again.
            return await client.get(url, headers=headers)
