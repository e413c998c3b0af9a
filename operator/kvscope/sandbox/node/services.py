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
        self._services: dict[tuple[str, str], Object] = {}

    async def run(self, api: Api) -> None:
        listeners: dict[tuple[str, str], list[asyncio.Server]] = {}
        async for service, exists in api.watch("services"):
            key = (service["metadata"]["name"], service["metadata"]["namespace"])
            before = self._services.pop(key, None)
            if exists and service["spec"].get("selector"):
                self._services[key] = service
                # A new selector must refuse no connection.
                if before and all(before["spec"][f] == service["spec"][f] for f in ("clusterIP", "ports")):
                    continue
            for listener in listeners.pop(key, []):
                listener.close()
            if key in self._services and service["spec"]["clusterIP"] != "None":
                listeners[key] = await self._listen(key)

    def addresses(self, name: str, namespace: str) -> list[str]:
        """What DNS says of a Service."""
        if (service := self._services.get((name, namespace))) is None:
            return []
        address = service["spec"]["clusterIP"]
        return [pod.address for pod in self._ready(service)] if address == "None" else [address]

    def _ready(self, service: Object | None) -> list[LocalPod]:
        return [pod for pod in self._pods if service and pod.serving and _selects(service, pod.manifest)]

    async def _listen(self, key: tuple[str, str]) -> list[asyncio.Server]:
        listeners, service = [], self._services[key]
        for port in service["spec"]["ports"]:
            relay = functools.partial(self._relay, key, port["targetPort"])
            try:
                listeners.append(
                    await asyncio.start_server(relay, service["spec"]["clusterIP"], port["port"])
                )
            except OSError as error:
                log.warning("Service %s cannot listen: %s", service["metadata"]["name"], error)
        return listeners

    async def _relay(
        self,
        key: tuple[str, str],
        port: int | str,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            ready = self._ready(self._services.get(key))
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
