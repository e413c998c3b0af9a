"""Keeps one reconciler for each Kubernetes namespace that holds kvscope resources, and wakes it."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Any

from kvscope.api.common import Resource
from kvscope.api.kinds import KINDS
from kvscope.controllers.gather import COLLECTIONS, Collection
from kvscope.controllers.reconcile import Context, Reconciler

_RELIST_QUIET = 0.5


class Namespaces:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._running: dict[str, tuple[Reconciler, asyncio.Task[None]]] = {}
        self._relists: dict[str, asyncio.TimerHandle] = {}
        self._closed = False

    def notify(self, collection: Collection, manifest: Mapping[str, Any], event: str | None) -> None:
        self._context.watch_health.heard(collection)
        namespace = manifest["metadata"]["namespace"]
        if namespace not in self._running and collection.kind in KINDS and not self._closed:
            reconciler = Reconciler(self._context, namespace)
            self._running[namespace] = (reconciler, asyncio.create_task(self._run(namespace, reconciler)))
        if event is None:
            self._after_relist(collection.kind)
        elif namespace in self._running:
            self._running[namespace][0].notify(collection, manifest, gone=event == "DELETED")

    def refresh_all(self, *collections: Collection) -> None:
        for reconciler, _ in self._running.values():
            reconciler.refresh(*collections)

    def resources(self) -> Iterator[Resource]:
        return (resource for reconciler, _ in self._running.values() for resource in reconciler.resources)

    async def close(self) -> None:
        self._closed = True
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _after_relist(self, kind: str) -> None:
        """No event tells of what was deleted in the gap, and it could have been in any namespace."""
        if timer := self._relists.get(kind):
            timer.cancel()
        affected = (collection for collection in COLLECTIONS if collection.kind == kind)
        self._relists[kind] = asyncio.get_running_loop().call_later(
            _RELIST_QUIET, self.refresh_all, *affected
        )

    async def _run(self, namespace: str, reconciler: Reconciler) -> None:
        try:
            await reconciler.run()
        finally:
            del self._running[namespace]
