"""The loop of one Kubernetes namespace: gather, plan, apply, report."""

import asyncio
import contextlib
import itertools
import logging
import random
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvscope.api.common import Resource
from kvscope.controllers import metrics
from kvscope.controllers.apply import Applier, target_of
from kvscope.controllers.confirm import Confirmer
from kvscope.controllers.gather import ACCESS, CHILDREN, COLLECTIONS, Collection, Snapshot
from kvscope.controllers.kube import ApiError, Kube
from kvscope.controllers.memory import compact
from kvscope.controllers.polling import Poller
from kvscope.controllers.priority import RightOfWay
from kvscope.controllers.reporting import Reporter
from kvscope.controllers.resolvers import Resolvers
from kvscope.controllers.root_key import RootKey
from kvscope.controllers.settings import Settings
from kvscope.controllers.traces import trace_of
from kvscope.controllers.watches import WatchHealth
from kvscope.plan.core.faults import Faults
from kvscope.plan.core.verdicts import Verdict
from kvscope.plan.core.world import World
from kvscope.plan.core.writes import Write
from kvscope.plan.namespace import Plan, plan_namespace

logger = logging.getLogger(__name__)

_LONGEST_RETRY = 15.0
_BATCH = 8
_RESYNCS_PER_FULL_READ = 10


@dataclass(frozen=True)
class Context:
    """What all namespaces share."""

    kube: Kube
    settings: Settings
    root_key: RootKey
    resolvers: Resolvers
    watch_health: WatchHealth
    right_of_way: RightOfWay
    # Routine work takes turns, so that a revocation, which takes none, finds the CPU and the API free.
    reconcile_turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    status_turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(8))


class Reconciler:
    def __init__(self, context: Context, namespace: str, snapshot: Snapshot) -> None:
        self._context = context
        self._namespace = namespace
        self._woken = asyncio.Event()
        self._urgent = asyncio.Event()
        self._access_alone = False
        self._snapshot = snapshot
        self._poller = Poller(partial(context.resolvers.resolve, namespace), wake=self.wake)
        self._confirmer = Confirmer(
            context.kube, namespace, wake=self.wake, refetch=self._poller.refetch_keys
        )
        self._applier = Applier(context.kube, namespace)
        self._reporter = Reporter(
            context.kube, turns=context.status_turns, backlog=context.reconcile_turns.locked, wake=self.wake
        )
        self._failures: dict[str, Verdict] = {}
        self._faults: dict[str, Verdict] = {}
        self.resources: list[Resource] = []

    def wake(self) -> None:
        self._woken.set()

    def hurry(self, *, access_alone: bool = False) -> None:
        """Access may have changed. With `access_alone`, the rest of the plan waits for a turn of its own."""
        self._access_alone |= access_alone
        self._context.right_of_way.claim(self)
        self._urgent.set()
        self.wake()

    def refresh(self, *collections: Collection) -> None:
        self._snapshot.invalidate(*collections)
        self.wake()

    def notify(self, collection: Collection, manifest: Mapping[str, Any], *, gone: bool) -> None:
        if gone or not self._snapshot.holds(collection, manifest):
            self._snapshot.touch(collection, manifest["metadata"]["name"])
            self.wake()
            if collection in ACCESS:
                self.hurry()
            elif collection in CHILDREN and not manifest["metadata"].get("ownerReferences"):
                # Its owner may be on its way out, and must be seen so before the child is adopted again.
                self.refresh(Collection("CacheNamespace"))

    async def run(self) -> None:
        """Returns once the namespace holds none of the five kinds."""
        resync, retry = asyncio.create_task(self._resync()), 0.0
        try:
            while True:
                async with self._turn():
                    self._woken.clear()
                    self._urgent.clear()
                    succeeded = await self._attempt()
                    self._yield_way()
                if succeeded and not self.resources and not self._woken.is_set():
                    return
                retry = 0.0 if succeeded else min(retry * 2 or 0.25, _LONGEST_RETRY)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), retry or None)
        finally:
            self._context.right_of_way.release(self)
            resync.cancel()
            self._poller.keep({})
            self._confirmer.expect({})
            self._reporter.close()

    def _yield_way(self) -> None:
        if not self._urgent.is_set():
            self._context.right_of_way.release(self)

    async def _resync(self) -> None:
        for count in itertools.count(1):
            await asyncio.sleep(self._context.settings.resync_seconds * random.uniform(0.8, 1.0))
            self.refresh(*(ACCESS if count % _RESYNCS_PER_FULL_READ else COLLECTIONS))

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Waits for a turn, unless access changes meanwhile."""
        turns = self._context.reconcile_turns

        async def acquire() -> None:
            await turns.acquire()
            try:
                await self._context.right_of_way.give_way()
            except asyncio.CancelledError:
                turns.release()
                raise

        turn, urgent = asyncio.create_task(acquire()), asyncio.create_task(self._urgent.wait())
        try:
            await asyncio.wait((turn, urgent), return_when=asyncio.FIRST_COMPLETED)
            yield
        finally:
            urgent.cancel()
            if not turn.cancel():
                turns.release()

    async def _attempt(self) -> bool:
        try:
            with metrics.RECONCILE_SECONDS.time():
                return await self._reconcile()
        except ApiError as error:
            logger.warning("namespace %s could not be read: %s", self._namespace, error)
        except Exception:
            logger.exception("namespace %s could not be reconciled", self._namespace)
        metrics.ERRORS.labels("reconcile").inc()
        return False

    async def _reconcile(self) -> bool:
        world = await self._gather()
        # In a thread, so that a namespace with thousands of Tenants does not stop the others' clocks.
        plan = await asyncio.to_thread(plan_namespace, world)
        failures = await self._apply_policy(plan)
        self._yield_way()
        if self._access_alone:
            self._access_alone = False
            # A write that failed may carry a revocation.
            (self.hurry if failures else self.wake)()
            return True
        failures = await self._apply_rest(plan) | failures
        statuses = await asyncio.to_thread(lambda: [(r, compact(status)) for r, status in plan.statuses()])
        for resource, status in reversed(statuses):
            self._reporter.report(resource, status)
        self._poller.keep(world.asked)
        self._log_new(plan.world.faults)
        if failures.keys() != self._failures.keys():
            self.wake()
        self._failures = failures
        return not failures

    def _log_new(self, faults: Faults) -> None:
        """Once each, and with no retry: the same objects give the same plan."""
        for uid, fault in faults.items():
            if fault.error and self._faults.get(uid) != fault.verdict:
                metrics.ERRORS.labels("plan").inc()
                what = f"{fault.resource.kind} {self._namespace}/{fault.resource.name}"
                logger.error("%s: %s\n%s", what, fault.verdict.message, trace_of(fault.error))
        self._faults = {uid: fault.verdict for uid, fault in faults.items()}

    async def _gather(self) -> World:
        context = self._context
        for collection, since in (await self._snapshot.refresh()).items():
            context.watch_health.changed(collection, since=since)
        world = World(
            namespace=self._namespace,
            now=time.time(),
            defaults=context.settings.defaults,
            root_key=context.root_key.value,
            draw=partial(secrets.token_hex, 8),
            contacts=dict(self._confirmer.contacts),
            failures=self._failures,
            applied=self._applier.applied,
            answers=dict(self._poller.answers),
        )
        self._snapshot.fill(world, latest=self._reporter.latest)
        self.resources = world.resources()
        self._reporter.keep({resource.uid for resource in self.resources})
        return world

    async def _apply_policy(self, plan: Plan) -> dict[str, Verdict]:
        servings = list(plan.servings.values())
        outcomes = await asyncio.gather(*(self._write(s.policy_writes) for s in servings))
        self._confirmer.expect({uid: e for s in servings for uid, e in s.expectations.items()})
        return {s.cache.uid: failure for s, failure in zip(servings, outcomes, strict=True) if failure}

    async def _apply_rest(self, plan: Plan) -> dict[str, Verdict]:
        """Gives way when access changes again."""
        servings, failures = plan.servings.values(), dict[str, Verdict]()
        # Those that failed go last, so that they cannot keep the others from ever being reached.
        waiting = sorted((s for s in servings if s.writes), key=lambda s: s.cache.uid in self._failures)
        while waiting:
            batch, waiting = waiting[:_BATCH], waiting[_BATCH:]
            outcomes = await asyncio.gather(*(self._write(s.writes) for s in batch))
            failures = {s.cache.uid: f for s, f in zip(batch, outcomes, strict=True) if f} | failures
            if self._urgent.is_set():
                break
        return {
            s.cache.uid: self._failures[s.cache.uid] for s in waiting if s.cache.uid in self._failures
        } | failures

    async def _write(self, writes: list[Write]) -> Verdict | None:
        if not writes:
            return None
        failure = await self._applier.write_all(writes)
        # The next plan must see these writes, even before their watch events arrive.
        kinds = {target_of(write)["kind"] for write in writes}
        self._snapshot.invalidate(*(collection for collection in CHILDREN if collection.kind in kinds))
        return failure
