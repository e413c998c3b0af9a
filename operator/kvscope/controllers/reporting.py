"""Writes statuses in the background, newest first, so that thousands of them hold up no revocation."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from kvscope.api import names
from kvscope.api.adapter import Adapter
from kvscope.api.common import Resource, Status
from kvscope.api.model import Model
from kvscope.controllers import metrics
from kvscope.controllers.events import emit
from kvscope.controllers.kube import ApiError, Kube
from kvscope.controllers.traces import trace_of
from kvscope.plan.core.writes import Event

logger = logging.getLogger(__name__)

_WRITERS = 8
_HOLD_STEP, _LONGEST_HOLD = 0.5, 60.0
_FIRST_RETRY, _LAST_RETRY = 1.0, 60.0


@dataclass
class _Note:
    before: Resource
    after: Resource
    written: float | None = None
    queued: float = field(default_factory=time.monotonic)
    pause: float = 0.0
    """Since the last attempt, which failed."""


class Reporter:
    def __init__(
        self, kube: Kube, *, turns: asyncio.Semaphore, backlog: Callable[[], bool], wake: Callable[[], None]
    ) -> None:
        self._turns = turns
        self._backlog = backlog
        self._kube = kube
        self._wake = wake
        self._known: dict[str, _Note] = {}
        self._queue: OrderedDict[str, _Note] = OrderedDict()
        self._unwritten: dict[str, _Note] = {}
        """The newest of each object that still exists: queued, under way, or due to be tried again."""
        self._busy: set[str] = set()
        self._writers: set[asyncio.Task[None]] = set()

    def latest(self, resource: Resource, listed: float) -> Resource:
        """The resource with the status that it has by now, or is about to have."""
        note = self._known.get(resource.uid)
        if note is None:
            return resource
        if note.written is not None and note.written < listed:
            del self._known[resource.uid]
            return resource
        if note.after.metadata is resource.metadata:
            return note.after
        return resource.model_copy(update={"status": note.after.status})

    def report(self, resource: Resource, status: Status) -> None:
        last = self._unwritten.get(resource.uid)
        if last and last.after.status == status:
            return
        queued = self._queue.pop(resource.uid, None)
        note = _Note(queued.before if queued else resource, resource.model_copy(update={"status": status}))
        note.queued = queued.queued if queued else note.queued
        self._unwritten[resource.uid] = note
        if not _is_pin_holder(resource):
            self._known[resource.uid] = note
        self._enqueue(note)

    def _enqueue(self, note: _Note) -> None:
        uid = note.after.uid
        if self._unwritten.get(uid) is not note:
            return
        self._queue[uid] = note
        self._queue.move_to_end(uid, last=not _can_wait(note))
        if len(self._writers) < _WRITERS:
            self._writers.add(asyncio.create_task(self._drain()))

    def keep(self, uids: Collection[str]) -> None:
        for notes in (self._known, self._queue, self._unwritten):
            for uid in notes.keys() - uids:
                del notes[uid]

    def close(self) -> None:
        self.keep(())
        for writer in self._writers:
            writer.cancel()

    async def _drain(self) -> None:
        try:
            while uid := next((uid for uid in reversed(self._queue) if uid not in self._busy), None):
                if self._is_held(self._queue[uid]):
                    if len(self._writers) > 1:
                        return
                    await asyncio.sleep(_HOLD_STEP)
                    continue
                self._busy.add(uid)
                note = self._queue.pop(uid)
                try:
                    await self._write(note)
                except Exception as error:
                    self._retry(note, error)
                else:
                    if self._unwritten.get(uid) is note:
                        del self._unwritten[uid]
                finally:
                    self._busy.discard(uid)
        finally:
            self._writers.discard(asyncio.current_task())

    def _retry(self, note: _Note, error: Exception) -> None:
        """By a timer, so that a status that can never be written holds no writer."""
        # Either means that the object is gone, or another of its name has taken its place.
        if not (isinstance(error, ApiError) and error.status in (404, 409)):
            metrics.ERRORS.labels("status").inc()
            cause = error if isinstance(error, ApiError) else trace_of(error)
            logger.warning("the status of %s %s was not written: %s", note.after.kind, note.after.name, cause)
        note.pause = min(note.pause * 2 or _FIRST_RETRY, _LAST_RETRY)
        asyncio.get_running_loop().call_later(note.pause, self._enqueue, note)

    def _is_held(self, note: _Note) -> bool:
        """While reconciles queue for a turn, the next step is likely to replace this one."""
        return self._backlog() and _can_wait(note) and time.monotonic() - note.queued < _LONGEST_HOLD

    async def _write(self, note: _Note) -> None:
        resource, known = note.after, self._known.get(note.after.uid)
        # A plan that ran during the last write has not seen it.
        before = known.after if known and known.written else note.before
        if _is_pin_holder(resource) and before.status == resource.status:
            return
        metadata = {"name": resource.name, "namespace": resource.metadata.namespace, "uid": resource.uid}
        manifest = {"apiVersion": names.API_VERSION, "kind": resource.kind, "metadata": metadata}
        async with self._turns:
            await self._kube.apply(manifest | {"status": resource.status.dump()}, subresource="status")
        note.written = time.monotonic()
        if _is_pin_holder(resource):
            self._known[resource.uid] = note
            self._wake()
        for event in _events(before, resource):
            await emit(self._kube, event)


def _is_pin_holder(resource: Resource) -> bool:
    """Rolls follow these statuses, so a plan may see one only once it is stored."""
    return isinstance(resource, Model | Adapter)


def _can_wait(note: _Note) -> bool:
    """A step on the way to Ready goes last: in a long queue, the next step replaces it before its turn."""
    before, after = note.before.status, note.after.status
    was_ready = (ready := before.condition("Ready")) is not None and ready.status == "True"
    same_pin = getattr(before, "resolved", None) == getattr(after, "resolved", None)
    return same_pin and not was_ready and after.condition("Reconciling") is not None


def _events(before: Resource, after: Resource) -> Iterator[Event]:
    old, new = before.status.condition("Stalled"), after.status.condition("Stalled")
    if new and (old is None or old.reason != new.reason):
        yield Event(after, new.reason, new.message, warning=True)
    if isinstance(before, Model | Adapter) and isinstance(after, Model | Adapter):
        last, pin = (getattr(resource.status, "resolved", None) for resource in (before, after))
        if pin and (last is None or last.revision != pin.revision):
            same = " (the same content)" if last and last.digest == pin.digest else ""
            yield Event(after, "Resolved", f"resolved to {pin.revision}{same}")
