"""Serves each Service at its cluster IP, which is a loopback address, by relaying to ready pods in turn."""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections.abc import Collection

from kvscope.sandbox.kubectl import Object
from kvscope.sandbox.node.api import Api
from kvscope.sandbox.node.pod import LocalPod
from kvscope.sandbox.node.probes import port_number

log = logging.getLogger(__name__)


class Services:
    def __init__(self, pods: Collection[LocalPod]) -> None:
        self._pods = pods
        self._turns = itertools.count()

    async def run(self, api: Api) -> None:
        listeners: dict[str, list[asyncio.Server]] = {}
        async for service, exists in api.watch("services"):
            for listener in listeners.pop(service["metadata"]["uid"], []):
                listener.close()
            if exists and service["spec"].get("selector") and service["spec"].get("clusterIP") != "None":
                listeners[service["metadata"]["uid"]] = await self._listen(service)

    async def _listen(self, service: Object) -> list[asyncio.Server]:
        listeners = []
        for port in service["spec"]["ports"]:
            relay = functools.partial(self._relay, service, port["targetPort"])
            try:
                listeners.append(
                    await asyncio.start_server(relay, service["spec"]["clusterIP"], port["port"])
                )
            except OSError as error:
                log.warning("Service %s cannot listen: %s", service["metadata"]["name"], error)
        return listeners

    async def _relay(
        self, service: Object, port: int | str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            ready = [pod for pod in self._pods if pod.serving and _selects(service, pod.manifest)]
            if not ready:
                return
            pod = ready[next(self._turns) % len(ready)]
            number = port_number(port, pod.manifest["spec"]["containers"])
            pod_reader, pod_writer = await asyncio.open_connection(pod.address, number)
            await asyncio.gather(_copy(reader, pod_writer), _copy(pod_reader, writer))


def _selects(service: Object, pod: Object) -> bool:
    same_namespace: bool = service["metadata"]["namespace"] == pod["metadata"]["namespace"]
    return same_namespace and service["spec"]["selector"].items() <= pod["metadata"].get("labels", {}).items()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
