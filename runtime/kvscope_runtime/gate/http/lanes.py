"""Threads that scopes take in turn, so that one's backlog is never ahead of another's next job."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from kvscope_runtime.gate.access.call import CURRENT

T = TypeVar("T")
_Job = tuple[Future[Any], Callable[[], Any]]


class Lanes:
    def __init__(self, *, threads: int, per_scope: int) -> None:
        self._unstarted = threads
        self._per_scope = per_scope
        self._lock = threading.Lock()
        self._ready: SimpleQueue[tuple[str, _Job]] = SimpleQueue()
        self._jobs: dict[str, int] = {}
        self._behind: dict[str, deque[_Job]] = {}

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """As an executor's. The work runs in the caller's context, whose `Call` names the scope."""
        call = CURRENT.get()
        return self.submit_for(call.holding.scope if call and call.holding else "", work, *args, **kwargs)

    def submit_for(self, scope: str, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        job: _Job = (Future(), partial(contextvars.copy_context().run, work, *args, **kwargs))
        with self._lock:
            count = self._jobs[scope] = self._jobs.get(scope, 0) + 1
            if count > self._per_scope:
                self._behind.setdefault(scope, deque()).append(job)
            else:
                self._ready.put((scope, job))
            if self._unstarted:
                self._unstarted -= 1
                threading.Thread(target=self._serve, name="kvscope-lane", daemon=True).start()
        return job[0]

    def _serve(self) -> None:
        while True:
            self._run(*self._ready.get())

    def _run(self, scope: str, job: _Job) -> None:
        future, work = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            self._jobs[scope] -= 1
            if behind := self._behind.get(scope):
                self._ready.put((scope, behind.popleft()))
            elif not self._jobs[scope]:
                del self._jobs[scope]
                self._behind.pop(scope, None)


_CHECKS = Lanes(threads=4, per_scope=1)


async def aside(work: Callable[..., T], *args: Any) -> T:
    """Parses or validates off the event loop."""
    return await asyncio.wrap_future(_CHECKS.submit(work, *args))
