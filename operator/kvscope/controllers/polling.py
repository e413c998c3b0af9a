"""Keeps asking the questions of the last plan, each in its own task, so a hanging source delays no other."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from kvscope.controllers import metrics
from kvscope.controllers.traces import trace_of
from kvscope.plan.core.lookups import Answer, KeysLookup, Lookup
from kvscope.plan.core.verdicts import stalled, waiting
from kvscope.sources.protocol import SourceError

logger = logging.getLogger(__name__)

_REFETCH_GAP = 30.0

Resolve = Callable[[Lookup, Any], Awaitable[Any]]
"""Given a lookup and its last value."""


class Poller:
    def __init__(
        self, resolve: Resolve, *, wake: Callable[[], None], refetch_gap: float = _REFETCH_GAP
    ) -> None:
        self._resolve = resolve
        self._wake = wake
        self._refetch_gap = refetch_gap
        self._wanted: dict[str, asyncio.Event] = {}
        """By the name of a key set: set when it should be fetched ahead of its interval."""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.answers: dict[str, Answer] = {}

    def keep(self, lookups: Mapping[str, Lookup]) -> None:
        for key in self._tasks.keys() - lookups.keys():
            self._tasks.pop(key).cancel()
            self.answers.pop(key, None)
        names = (lookup.name for lookup in lookups.values() if isinstance(lookup, KeysLookup))
        self._wanted = {name: self._wanted.get(name) or asyncio.Event() for name in names}
        for key in lookups.keys() - self._tasks.keys():
            self._tasks[key] = asyncio.create_task(self._poll(key, lookups[key]))

    def refetch_keys(self, name: str) -> None:
        """At once, but only once in each `refetch_gap`, and not while the issuer fails: anyone can ask."""
        if wanted := self._wanted.get(name):
            wanted.set()

    async def _poll(self, key: str, lookup: Lookup) -> None:
        wanted = self._wanted[lookup.name] if isinstance(lookup, KeysLookup) else None
        value, failures, not_before = None, 0, 0.0
        while True:
            if wanted and wanted.is_set():
                wanted.clear()
                not_before = time.monotonic() + self._refetch_gap
            failure, retry_after = None, None
            try:
                value = await self._resolve(lookup, value)
            except SourceError as error:
                failure = (stalled if error.stalled else waiting)(error.reason, error.message)
                retry_after = error.retry_after
            except Exception as error:
                logger.error("a lookup failed\n%s", trace_of(error))
                failure = waiting("InternalError", "the operator met an error; its log has the details")
            failures = failures + 1 if failure else 0
            metrics.LOOKUPS.labels(type(lookup).__name__, "failure" if failure else "success").inc()
            if self.answers.get(key) != (answer := Answer(value, failure)):
                self.answers[key] = answer
                self._wake()
            pause = delay(lookup.interval, failures=failures, retry_after=retry_after)
            if failure or wanted is None:
                await asyncio.sleep(pause)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await wanted.wait()
                    await asyncio.sleep(not_before - time.monotonic())


def delay(interval: float, *, failures: int, retry_after: float | None) -> float:
    """Jittered, so that objects applied together do not poll together, and never before the source asked."""
    base = min(interval, 2.0 ** min(failures, 20)) if failures else interval
    return max(base * random.uniform(0.9, 1.1), min(retry_after or 0.0, 3600.0))
