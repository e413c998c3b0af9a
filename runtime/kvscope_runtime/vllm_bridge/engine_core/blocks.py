"""Tells the cache who takes each block of vLLM's pool and when it lets go, and purges what is retired.

`StockBlocks` fits every cache layout, and leaves eviction to vLLM. `ManagedBlocks`, for plain full attention,
works with kvscope's own free list, and `layered` extends that to the other layouts.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvscope_runtime.cache.accounts import Owner
from kvscope_runtime.cache.prompt import Key
from kvscope_runtime.cache.scoped import Kept, ScopedCache
from kvscope_runtime.contract.engine import CachePolicy
from kvscope_runtime.vllm_bridge.compat.hooks import OWNERS, STOCK_POOL
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core.free_list import Block, FreeList
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.pins import Pins
from kvscope_runtime.vllm_bridge.engine_core.table import key_of


class StockBlocks:
    def __init__(self, scheduler: Any, cache: ScopedCache, jobs: dict[str, Job], patches: Patches) -> None:
        self.cache = cache
        self.to_zero: list[int] = []
        """Gains each block that is handed out; see `erasure`."""
        self._manager = manager = scheduler.kv_cache_manager
        self._pool = manager.block_pool
        self._jobs = jobs
        self._stride = scheduler.block_size // scheduler.hash_block_size
        if manager.coordinator.single_type_managers and patches.fits(OWNERS):
            self._stock_free = patches.wrap(OWNERS, manager, "free", self._free)
            self._hook_pool(manager.coordinator, patches)

    def configure(self, policy: CachePolicy) -> None:
        self.cache.configure(policy)
        self.purge(self.cache.is_retired)

    def purge(self, doomed: Callable[[Owner], bool]) -> None:
        """Unlists the idle blocks of these owners."""
        self._purge(self._pool.blocks, doomed)

    def hashes(self, request: Any) -> Any:
        """One for each of the scheduler's blocks, which a hybrid layout hashes in smaller pieces."""
        stride = self._stride
        return request.block_hashes if stride == 1 else request.block_hashes[stride - 1 :: stride]

    def held(self, job: Job) -> list[int]:
        """The length of the request's table in each group."""
        groups, request_id = self._manager.coordinator.single_type_managers, job.request.request_id
        return [len(group.req_to_blocks.get(request_id, ())) for group in groups]

    def junction(self, job: Job, junction: int) -> int:
        """Where vLLM is to make a checkpoint, given where it would, after a lookup."""
        return junction

    def is_stop(self, job: Job, blocks: int) -> bool:
        """Whether a hit can end after so many of the prompt's blocks, if their chain is cached."""
        return True

    def before_step(self) -> None:
        pass

    def cached(self, job: Job) -> int:
        """How many of its leading blocks others can hit."""
        return int(job.request.num_computed_tokens // self.cache.block_size)

    def pin(self, job: Job) -> None:
        """Makes what a warming request computed public, where the layout allows it."""

    def clear(self) -> None:
        """Prepares for vLLM's reset of the prefix cache."""

    def _hook_pool(self, coordinator: Any, patches: Patches) -> None:
        taker: Job | None = None

        def allocate(request_id: str, *sizes: int) -> Any:
            nonlocal taker
            taker = self._jobs.get(request_id)
            return stock_allocate(request_id, *sizes)

        def get_new_blocks(num_blocks: int) -> Any:
            blocks = stock_get(num_blocks)
            for block in blocks:
                self.cache.owners[block.block_id] = taker.owner if taker else None
                self.to_zero.append(block.block_id)
            return blocks

        patches.fits(STOCK_POOL)
        stock_allocate = patches.wrap(OWNERS, coordinator, "allocate_new_blocks", allocate)
        stock_get = patches.wrap(STOCK_POOL, self._pool, "get_new_blocks", get_new_blocks)

    def _free(self, request: Any) -> None:
        job = self._jobs[request.request_id]
        if job.keeps:
            self.cache.remember(job, self.hashes(request)[: self.cached(job)])
            self._stock_free(request)
        else:
            blocks = [
                block for group in self._manager.get_blocks(request.request_id).blocks for block in group
            ]
            self._stock_free(request)
            self._purge(blocks, lambda _: True)

    def _purge(self, blocks: Sequence[Block], retired: Callable[[Owner], bool]) -> None:
        doomed = {
            block.block_id: block
            for block in blocks
            if not block.ref_cnt and block.block_hash is not None
            if (owner := self.cache.owners[block.block_id]) is None or retired(owner)
        }
        self._pool.evict_blocks(set(doomed))
        for block in doomed.values():
            self._pool.free_block_queue.remove(block)
        self._pool.free_block_queue.prepend_n(list(doomed.values()))


class ManagedBlocks(StockBlocks):
    offload: Callable[[Job, Kept, Mapping[Key, int]], None] | None = None
    """Hears of what a request leaves in the cache, with the blocks that hold it."""

    def _hook_pool(self, coordinator: Any, patches: Patches) -> None:
        self._free_list = FreeList(self._pool, self.cache, self._jobs, patches, taken=self.to_zero)
        self._pins = Pins(self._pool, self.cache, self._free_list)
        self._hook_groups(coordinator, patches)

    def _hook_groups(self, coordinator: Any, patches: Patches) -> None:
        [self._group], free_list = coordinator.single_type_managers, self._free_list
        allocate_in_group = self._group.allocate_new_blocks

        # This runs for every token of every request, so it replaces vLLM's loop over the one group.
        def allocate(request_id: str, num_tokens: int, main_tokens: int, _encoder_tokens: int = 0) -> Any:
            free_list.taker = request_id
            return (allocate_in_group(request_id, num_tokens, main_tokens),)

        patches.wrap(OWNERS, coordinator, "allocate_new_blocks", allocate)

    def configure(self, policy: CachePolicy) -> None:
        self._pins.unpin(self.cache.configure(policy))

    def purge(self, doomed: Callable[[Owner], bool]) -> None:
        self.cache.pool.purge(doomed)

    def cached(self, job: Job) -> int:
        return int(self._group.num_cached_block.get(job.request.request_id, 0))

    def pin(self, job: Job) -> None:
        self._pins.pin(job)

    def take(self, job: Job, count: int) -> list[Block]:
        """Blocks that are in no table of the request's, until `shelter`."""
        self._free_list.taker = job.request.request_id
        return list(self._pool.get_new_blocks(count))

    def shelter(self, job: Job, blocks: list[Block]) -> None:
        """Lets go of cached blocks, in the prompt's order, that the request is soon to hit if it has not."""
        self._pool.free_blocks(reversed(blocks))
        if idle := self._free_list.freed_idle():
            self.cache.pool.park(job, idle)

    def clear(self) -> None:
        self._pins.unpin(self.cache.public.chill())
        self.cache.pool.purge(lambda _: True)

    def _free(self, request: Any) -> None:
        job, free_list = self._jobs[request.request_id], self._free_list
        hashes = request.block_hashes[: self.cached(job)]
        sources = self._sources(job) if self.offload else {}
        self._stock_free(request)
        kept = self.cache.release(
            job, hashes=hashes, idle=free_list.freed_idle(), empty=free_list.freed_empty()
        )
        if job.parked is not None:  # They came from a tier, and were not used.
            self.cache.pool.demote(job.parked)
            job.parked = None
        if kept and self.offload:
            self.offload(job, kept, sources)

    def _sources(self, job: Job) -> dict[Key, int]:
        """Only blocks that it has held: another request's may be listed for a step that has not run yet."""
        tables = self._manager.get_blocks(job.request.request_id).blocks
        parked = [self._pool.blocks[block] for block in job.parked.blocks] if job.parked else []
        owners, owner = self.cache.owners, job.owner
        return {
            key_of(block): block.block_id
            for table in (*tables, parked)
            for block in table
            if block.block_hash is not None and owners[block.block_id] == owner
        }
