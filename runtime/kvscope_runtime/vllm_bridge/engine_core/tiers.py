"""Joins the tiers to the scheduler: stores what a request leaves, and restores what one could hit.

A block goes from the device to memory and on to disk, and comes back the same way. All copies of a step go to
the workers with its plan, as `Orders`, so none needs a block or a slot to be pinned.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from kvscope_runtime.cache.accounts import UNLIMITED, Owner
from kvscope_runtime.cache.prompt import Key, PromptBlocks
from kvscope_runtime.cache.scoped import Kept
from kvscope_runtime.cache.tier import Tier
from kvscope_runtime.contract.engine import TierStats, retired_names
from kvscope_runtime.gate.http.lanes import Lanes
from kvscope_runtime.offload.backlog import Backlog
from kvscope_runtime.offload.orders import Orders
from kvscope_runtime.vllm_bridge.compat import tier_settings, wire
from kvscope_runtime.vllm_bridge.compat.hooks import OFFLOAD
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core.blocks import ManagedBlocks
from kvscope_runtime.vllm_bridge.engine_core.disk_files import DiskFiles
from kvscope_runtime.vllm_bridge.engine_core.disk_reads import DiskReads
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.restores import Restores

LOAD_BYTES = 1 << 30
"""Once a step loads so much on each worker, further requests wait for the next, since all wait for loads."""
WIPE_BYTES = 64 << 20
"""What each worker zeroes of the memory tier in one step."""


class Tiers:
    def __init__(
        self,
        scheduler: Any,
        blocks: ManagedBlocks,
        jobs: Mapping[str, Job],
        patches: Patches,
        *,
        clock: Callable[[], float],
    ) -> None:
        connector = scheduler.connector
        self.memory = Tier(connector.slots, blocks.cache)
        self.files: DiskFiles | None = None
        self._reads: DiskReads | None = None
        self._restores = Restores(scheduler, blocks, self.memory)
        self._manager = scheduler.kv_cache_manager
        self._cache = blocks.cache
        self._jobs = jobs
        self._unit = scheduler.hash_block_size
        self._row_bytes = connector.row_bytes
        self._clock = clock
        self._passed_over: dict[Any, Job] = {}
        """By request, in the latest step."""
        self._step_began = 0.0
        self._may_hold_unwanted = False
        self._stock_lookup = patches.wrap(OFFLOAD, scheduler, "_get_local_prefix_cache_hit", self._lookup)
        blocks.offload, connector.must_wait = self._store, self._passed_over.__contains__
        if disk := tier_settings.disk():
            self.files = DiskFiles(
                disk, connector, self.memory, keeper=Backlog(Lanes(threads=1, per_scope=1))
            )
            self._reads = DiskReads(
                self.files,
                self.memory,
                self._restores,
                workers=connector.workers,
                searchers=Backlog(Lanes(threads=4, per_scope=2)),
                clock=clock,
            )
            connector.receive = self._reads.receive

    @property
    def has_work(self) -> bool:
        on_disk = self.files and self._reads and (self.files.has_work or self._reads.reads)
        return bool(self.memory.stores or self.memory.wipes or on_disk)

    def configure(self) -> None:
        self.memory.configure()
        self._may_hold_unwanted = True
        if self.files:
            self.files.configure()

    def arrive(self, job: Job) -> None:
        if account := self.memory.accounts.get(job.stamp.scope):
            self.memory.pool.expire(account)
        if job.stamp.from_tier:
            self._drop_nearer(job)
        if self._reads and self._may_read(job):
            self._reads.arrive(job, self._prompt(job), self._limit(job))

    def leave(self, job: Job) -> None:
        if self._reads:
            self._reads.leave(job)

    def before_step(self) -> None:
        """A wait for a tier is no sign of a full engine, by which pods are scaled."""
        began, self._step_began = self._step_began, self._clock()
        while self._passed_over:
            _, job = self._passed_over.popitem()
            job.tier_wait += self._step_began - began
            job.arrived_in += 1

    def after_step(self, plan: Any) -> None:
        orders = Orders(loads=self._restores.after_step(plan))
        if self.memory.wipes:
            orders.wipes = self.memory.take_wipes(WIPE_BYTES // self._row_bytes or 1)
        if self.memory.stores:
            orders.stores = self.memory.take_stores()
        if self.files and self._reads:
            orders.writes, orders.reads = self.files.take_writes(), self._reads.take_reads()
        if orders:
            setattr(plan, wire.ORDERS, orders)

    def purge(self, owners: Collection[Owner]) -> None:
        self.memory.pool.purge(owners.__contains__)
        if self.files:
            for owner in owners:
                self.files.clear(owner)

    def tend(self, expiring: Collection[str]) -> None:
        """About once a second, between steps. `expiring` are the scopes that have a `max_idle`."""
        if expiring:
            self.memory.expire()
        if expiring or self._may_hold_unwanted:
            self.memory.mark(lambda owner: owner.scope in expiring or not self.memory.admits(owner))
            self._may_hold_unwanted = self.has_work  # A read may yet leave a closed scope's bytes.
        if self.files:
            self.files.tend()

    def sweep(self) -> set[str]:
        """As the eraser's."""
        self.memory.mark(self._cache.is_retired)
        owners = {owner for holders in set(self.memory.holders) for owner in holders}
        left = {name for owner in owners for name in retired_names(self._cache.policy, *owner[1:])}
        return left | self.files.retiring() if self.files else left

    def stats(self) -> dict[str, TierStats]:
        return {"memory": self.memory.stats()} | ({"disk": self.files.stats()} if self.files else {})

    def _store(self, job: Job, kept: Kept, sources: Mapping[Key, int]) -> None:
        # A step's stores come first, and could overwrite a slot that one of its loads is still to read.
        if not self._restores.loads and (visit := self.memory.visit(job)):
            pieces = self.memory.store(visit, self._prompt(job), kept, sources)
            if self.files:
                self.files.keep(job.owner, [key for _, _, key in pieces])

    def _lookup(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        job = self._jobs[request.request_id]
        found = self._stock_lookup(request, *args, **kwargs)
        size, limit = self._cache.block_size, self._limit(job)
        hit = (job.hit_tokens + self._cache.layout.recomputed * bool(job.hit_tokens)) // size * size
        if (beyond := max(hit, job.public_blocks * size)) >= limit or not self._may_read(job):
            return found
        prompt = self._prompt(job)
        reach = prompt.farthest(lambda key: self._restores.is_near(job, key), beyond=beyond, limit=limit)
        is_step_full = len(self._restores.loads) * self._row_bytes >= LOAD_BYTES
        if (self._reads and self._reads.must_wait(job, prompt, reach)) or (reach > beyond and is_step_full):
            self._passed_over[request] = job
        elif reach > beyond and self._restores.restore(job, prompt, reach):
            if job.finding is None and job.device_hit == UNLIMITED:
                job.device_hit = job.hit_tokens
            return self._stock_lookup(request, *args, **kwargs)
        return found

    def _may_read(self, job: Job) -> bool:
        reads = self._manager.prefix_cache_lookup_enabled(job.request)
        return bool(job.keeps and reads and not job.mismatched and self.memory.admits(job.owner))

    def _prompt(self, job: Job) -> PromptBlocks:
        public = len(job.public_path(self._cache.public)) * self._cache.block_size
        return PromptBlocks(self._cache.layout, job.request.block_hashes, self._unit, public)

    def _limit(self, job: Job) -> int:
        """The last token is always computed."""
        tokens = min(job.request.num_tokens - 1, len(job.request.block_hashes) * self._unit)
        return int(tokens - tokens % self._cache.block_size)

    def _drop_nearer(self, job: Job) -> None:
        groups = range(len(self._cache.layout.groups))
        keys = [(block_hash, group) for block_hash in job.request.block_hashes for group in groups]
        for key in keys:
            # Requests that ran side by side have each left a copy.
            while (block := self._restores.on_device(job, key)) and not block.ref_cnt:
                self._cache.pool.evict(job.account, [block.block_id])
        if job.stamp.from_tier == "disk" and (visit := self.memory.visit(job)):
            self.memory.drop(visit, keys)
