"""Keeps the engine equal to the bundle, in three loops, so that a slow adapter never delays a purge."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.adapters import Adapters
from kvscope_runtime.gate.sync.cache_sync import CacheSync
from kvscope_runtime.gate.sync.engine import Engine
from kvscope_runtime.gate.sync.public import PrefixWarmer

ADAPTER_INTERVAL = 0.25
INTERVAL = 1.0

logger = logging.getLogger(__name__)


class Steward:
    def __init__(self, pod: PodState, engine: Engine, *, adapters: Adapters) -> None:
        self._pod = pod
        self._adapters = adapters
        self._sync = CacheSync(pod, engine, adapters=adapters)
        self._public = PrefixWarmer(pod, engine, adapters=adapters, sync=self._sync)
        self._wakers: list[asyncio.Event] = []

    async def prepare(self) -> None:
        """All that a pod does before it is Ready. A broken adapter or prefix is reported and passed over."""
        await self._adapters.reconcile()
        while not self._adapters.is_settled():
            await asyncio.sleep(ADAPTER_INTERVAL)
            await self._adapters.reconcile()
        await self._sync.reconcile()
        await self._public.reconcile()

    async def run(self) -> None:
        await asyncio.gather(
            self._repeat(self._sync.reconcile, INTERVAL),
            self._repeat(self._adapters.reconcile, ADAPTER_INTERVAL),
            self._repeat(self._public.reconcile, INTERVAL),
        )

    def wake(self) -> None:
        for waker in self._wakers:
            waker.set()

    async def _repeat(self, step: Callable[[], Awaitable[None]], interval: float) -> None:
        self._wakers.append(waker := asyncio.Event())
        while self._pod.life.engine_alive():
            waker.clear()
            try:
                await step()
            except Exception:
                logger.exception("%s failed, and will be tried again", step.__qualname__)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(waker.wait(), interval)
