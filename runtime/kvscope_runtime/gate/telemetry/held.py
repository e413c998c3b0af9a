"""Adds up the cache that each scope holds over time, in token-seconds, for a counter and for the log."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime

from pydantic_core import to_json

from kvscope_runtime.gate.state import PodState

EVENT = "kvscope.held"
TICK = 1.0
"""As often as the scheduler's figures are read."""
RECORD_EVERY = 300.0


class HeldOverTime:
    def __init__(self, pod: PodState, *, label: Callable[[str], tuple[str, ...]]) -> None:
        self.totals: defaultdict[tuple[str, ...], float] = defaultdict(float)
        """Since the start, by the scope's label."""
        self._pod = pod
        self._label = label
        self._unrecorded: defaultdict[str, float] = defaultdict(float)
        self._seconds = 0.0

    async def run(self, write: Callable[[bytes], object]) -> None:
        last = time.monotonic()
        try:
            while True:
                await asyncio.sleep(TICK)
                now = time.monotonic()
                self.add(now - last)
                last = now
                if self._seconds >= RECORD_EVERY:
                    self.record(write)
        finally:
            self.record(write)

    def add(self, seconds: float) -> None:
        self._seconds += seconds
        stats, scopes = self._pod.cache.stats, self._pod.enforced.bundle.scopes
        if stats is None:
            return
        for name, usage in stats.scopes.items():
            if name in scopes and (blocks := usage.running + usage.idle):
                held = blocks * stats.block_size * seconds
                self.totals[self._label(name)] += held
                self._unrecorded[name] += held

    def record(self, write: Callable[[bytes], object]) -> None:
        """A line for each scope, since a container runtime splits a long one."""
        bundle = self._pod.enforced.bundle
        about = {
            "event": EVENT,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "seconds": round(self._seconds, 3),
            "pod": self._pod.name,
            "namespace": bundle.namespace,
            "cache_namespace": bundle.name,
        }
        for scope, held in self._unrecorded.items():
            write(to_json({**about, "scope": scope, "token_seconds": round(held)}, ensure_ascii=True) + b"\n")
        self._unrecorded.clear()
        self._seconds = 0.0
