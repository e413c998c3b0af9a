"""Reads pods' metrics from their admin port."""

import asyncio
import time
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import urlsplit

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from kvscope.cli.cluster.connection import Cluster
from kvscope.controllers.kube import ApiError, path_of
from kvscope.controllers.pod_client import pod_client, pod_url
from kvscope.plan.core.world import Child
from kvscope_runtime.contract.pod import ADMIN_PORT, METRICS_PATH

_PREFIX = "kvscope_"
_TIMEOUT = 10.0

Series = tuple[str, tuple[tuple[str, str], ...]]
"""A metric's name without its prefix, and its labels."""


@dataclass
class Scrape:
    time: float = field(default_factory=time.monotonic)
    pods: dict[str, dict[Series, float]] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    """By pod, the cause."""


def parse(text: str) -> dict[Series, float]:
    # vLLM's own histograms are most of the page, and slow to parse.
    own = "\n".join(line for line in text.splitlines() if line.startswith(_PREFIX))
    return {
        (sample.name.removeprefix(_PREFIX), tuple(sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(own)
        for sample in family.samples
    }


def value_in(pod: dict[Series, float], name: str, **labels: str) -> int:
    return int(pod.get((name, tuple(sorted(labels.items()))), 0))


def tokens_in(pod: dict[Series, float], name: str, **labels: str) -> int:
    """Of a series that counts blocks."""
    return value_in(pod, name, **labels) * value_in(pod, "cache_block_size_tokens")


async def scrape(cluster: Cluster, pods: list[Child], *, direct: bool) -> Scrape:
    result = Scrape()

    async def read(pod: Child) -> None:
        address = pod.status["podIP"]
        try:
            async with asyncio.timeout(_TIMEOUT):
                # The API server proxies to no loopback address, and a cluster on this machine needs no proxy.
                if direct or (_is_loopback(address) and _is_loopback(urlsplit(cluster.server).hostname)):
                    page = await _from_address(address)
                else:
                    path = path_of("Pod", cluster.namespace, f"{pod.name}:{ADMIN_PORT}/proxy{METRICS_PATH}")
                    page = await cluster.kube.call("GET", path)
            result.pods[pod.name] = parse(page.decode())
        except (ApiError, httpx2.HTTPError, OSError, ValueError) as error:
            if isinstance(error, ApiError) and error.status in (401, 403):
                raise
            result.unread[pod.name] = str(error) or "it timed out"

    await asyncio.gather(*map(read, pods))
    return result


async def _from_address(address: str) -> bytes:
    async with pod_client() as client:
        response = await client.get(pod_url(address, ADMIN_PORT, METRICS_PATH))
    if response.status_code != 200:
        raise ValueError(f"its admin port answered {response.status_code}")
    return response.content


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False
