"""Keeps one reconciler for each Kubernetes namespace that holds kvscope resources, and wakes it."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvscope.api.common import Resource
from kvscope.api.kinds import KINDS
from kvscope.controllers.gather import COLLECTIONS, Collection, Snapshot, survey
from kvscope.controllers.kube import ApiError
from kvscope.controllers.reconcile import Context, Reconciler

logger = logging.getLogger(__name__)

_RELIST_QUIET = 0.5
_SURVEY_RETRY = 1.0


@dataclass
class _Start:
    """One watched namespace, or the whole cluster, that has not been read yet."""

    unwatched: set[str] = field(default_factory=lambda: {collection.kind for collection in COLLECTIONS})
    events: list[tuple[Collection, Mapping[str, Any], str | None]] = field(default_factory=list)
    task: asyncio.Task[None] | None = None


class Namespaces:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._starts = {scope: _Start() for scope in context.settings.watch_namespaces or ("",)}
        self._running: dict[str, tuple[Reconciler, asyncio.Task[None]]] = {}
        self._relists: dict[str, asyncio.TimerHandle] = {}
        self._closed = False

    def watching(self, kind: str, scope: str) -> None:
        """Reading starts once every watch will tell of what changes after it."""
        if start := self._starts.get(scope):
            start.unwatched.discard(kind)
            if not (start.unwatched or start.task or self._closed):
                start.task = asyncio.create_task(self._survey(scope))

    def notify(self, collection: Collection, manifest: Mapping[str, Any], event: str | None) -> None:
        self._context.watch_health.heard(collection)
        namespace = manifest["metadata"]["namespace"]
        if start := self._starts.get("") or self._starts.get(namespace):
            start.events.append((collection, manifest, event))
            return
        if namespace not in self._running and collection.kind in KINDS and not self._closed:
            self._start(namespace, Snapshot(self._context.kube, namespace))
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
        tasks += [start.task for start in self._starts.values() if start.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _survey(self, scope: str) -> None:
        snapshots = None
        while snapshots is None:
            try:
                snapshots = await survey(self._context.kube, scope)
            except Exception as error:
                unforeseen = not isinstance(error, ApiError)
                logger.warning("%s could not be read: %s", scope or "the cluster", error, exc_info=unforeseen)
                await asyncio.sleep(_SURVEY_RETRY)
        for namespace, snapshot in snapshots.items():
            self._start(namespace, snapshot).hurry(access_alone=True)
        for event in self._starts.pop(scope).events:
            self.notify(*event)

    def _start(self, namespace: str, snapshot: Snapshot) -> Reconciler:
        reconciler = Reconciler(self._context, namespace, snapshot)
        self._running[namespace] = (reconciler, asyncio.create_task(self._run(namespace, reconciler)))
        return reconciler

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
