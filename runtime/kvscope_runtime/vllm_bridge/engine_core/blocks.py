"""Hooks vLLM's block pool to the cache.

`CheckedBlocks` fits every cache layout: it notes who allocated each block, checks each hit against that, and
purges. `ManagedBlocks`, for plain full attention, also replaces vLLM's free list, which brings budgets,
adaptive eviction and public blocks.

A request's own hashes are always its private chain. Public hashes stand in for the first ones only during a
lookup, so no request can chain a block from a public parent, or store anything under a public hash.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from vllm.v1.core.kv_cache_utils import get_block_hash

from kvscope_runtime.cache.accounts import PUBLIC, Owner
from kvscope_runtime.cache.public import Node
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.contract.engine import CachePolicy
from kvscope_runtime.vllm_bridge.engine_core import fit
from kvscope_runtime.vllm_bridge.engine_core.job import Job

logger = logging.getLogger(__name__)

Block = Any
"""vLLM's `KVCacheBlock`."""


class CheckedBlocks:
    def __init__(self, scheduler: Any, jobs: dict[str, Job]) -> None:
        self._manager = manager = scheduler.kv_cache_manager
        self._pool = manager.block_pool
        self._jobs = jobs
        self._stride = scheduler.block_size // scheduler.hash_block_size
        self._allocating = ""
        self.cache = ScopedCache(
            range(1, len(self._pool.blocks)),  # Block 0 is vLLM's null block.
            block_size=scheduler.block_size,
            forget=lambda blocks: self._pool.evict_blocks(set(blocks)),
            longest_request=-(-scheduler.max_model_len // scheduler.block_size),
            disabled=fit.disabled_features(scheduler),
        )
        self._stock_lookup, manager.get_computed_blocks = manager.get_computed_blocks, self._lookup
        self._stock_free, manager.free = manager.free, self._free
        self._hook_pool(manager.coordinator)

    def configure(self, policy: CachePolicy) -> None:
        self.cache.configure(policy)
        self._purge(self._pool.blocks, self.cache.is_retired)

    def hashes(self, request: Any) -> Any:
        """One for each of the scheduler's blocks, which a hybrid layout hashes in smaller pieces."""
        stride = self._stride
        return request.block_hashes if stride == 1 else request.block_hashes[stride - 1 :: stride]

    def held(self, job: Job) -> int:
        """How many blocks the request has."""
        groups, request_id = self._manager.coordinator.single_type_managers, job.request.request_id
        return sum([len(group.req_to_blocks.get(request_id, ())) for group in groups])

    def cached(self, job: Job) -> int:
        """How many of its leading blocks others can hit."""
        return int(job.request.num_computed_tokens // self.cache.block_size)

    def pin(self, job: Job) -> None:
        """Makes what a warming request computed public, where the layout allows it."""

    def clear(self) -> None:
        """Prepares for vLLM's reset of the prefix cache."""

    def _hook_pool(self, coordinator: Any) -> None:
        stock_allocate, stock_get = coordinator.allocate_new_blocks, self._pool.get_new_blocks

        def allocate(request_id: str, *sizes: int) -> Any:
            self._allocating = request_id
            return stock_allocate(request_id, *sizes)

        def get_new_blocks(num_blocks: int) -> Any:
            blocks, job = stock_get(num_blocks), self._jobs.get(self._allocating)
            for block in blocks:
                self.cache.owners[block.block_id] = job.owner if job else None
            return blocks

        coordinator.allocate_new_blocks, self._pool.get_new_blocks = allocate, get_new_blocks

    def _lookup(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        job = self._jobs[request.request_id]
        public = job.public_path(self.cache.public)
        hit = self._lookup_with(public, request, *args, **kwargs)
        if not hit[1]:
            return hit
        blocks = [block.block_id for group in hit[0].blocks for block in group if not block.is_null]
        if self.cache.owns(job, blocks, public):
            return hit
        if not job.mismatched:
            job.mismatched = True
            self.cache.owner_mismatches += 1
            logger.error("A hit for scope %r held blocks of another owner: served as a miss", job.stamp.scope)
        return self._manager.empty_kv_cache_blocks, 0, 0

    def _lookup_with(self, public: list[Node], request: Any, *args: Any, **kwargs: Any) -> Any:
        private = request.block_hashes
        if public:
            request.block_hashes = [node.hash for node in public] + private[len(public) :]
        try:
            return self._stock_lookup(request, *args, **kwargs)
        finally:
            request.block_hashes = private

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


class ManagedBlocks(CheckedBlocks):
    """Is also the pool's free list. vLLM counts references and keeps hashes; the cache picks the blocks."""

    def _hook_pool(self, coordinator: Any) -> None:
        [self._group] = coordinator.single_type_managers
        allocate_in_group = self._group.allocate_new_blocks

        # This runs for every token of every request, so it replaces vLLM's loop over the one group.
        def allocate(request_id: str, num_tokens: int, main_tokens: int, _encoder_tokens: int = 0) -> Any:
            self._allocating = request_id
            return (allocate_in_group(request_id, num_tokens, main_tokens),)

        coordinator.allocate_new_blocks = allocate
        self._blocks = self._pool.blocks
        self._hit: list[Block] = []
        self._empty: list[Block] = []
        self._idle: list[Block] = []
        self.num_free_blocks = self.cache.blocks
        # vLLM reports blocks one call at a time. They are gathered, and the cache is told once.
        self.remove, self.prepend_n, self.append_n = self._hit.append, self._empty.extend, self._idle.extend
        self._stock_touch, self._pool.touch = self._pool.touch, self._touch
        self._pool.free_block_queue = self

    def popleft_n(self, n: int) -> list[Block]:
        self.num_free_blocks -= n
        blocks = self._blocks
        return [blocks[block] for block in self.cache.take(self._jobs[self._allocating], n)]

    def reset_cached_head(self) -> None:
        """vLLM's own list keeps a pointer that this one does not need."""

    def configure(self, policy: CachePolicy) -> None:
        self._unpin(self.cache.configure(policy))

    def cached(self, job: Job) -> int:
        return int(self._group.num_cached_block.get(job.request.request_id, 0))

    def pin(self, job: Job) -> None:
        blocks = self._group.req_to_blocks.get(job.request.request_id, [])[: self.cached(job)]
        pinned = self.cache.pin(
            job,
            tokens=job.plain_tokens(),
            blocks=[block.block_id for block in blocks],
            hashes=[get_block_hash(block.block_hash) for block in blocks],
            lora=job.lora,
        )
        self._pool.touch([self._blocks[block] for block in pinned])

    def clear(self) -> None:
        self._unpin(self.cache.public.chill())
        self.cache.pool.purge(lambda _: True)

    def _touch(self, blocks: Sequence[Block]) -> None:
        self._stock_touch(blocks)
        if self._hit:
            self.num_free_blocks -= len(self._hit)
            self.cache.pool.claim([block.block_id for block in self._hit])
            self._hit.clear()

    def _free(self, request: Any) -> None:
        job = self._jobs[request.request_id]
        hashes = request.block_hashes[: self.cached(job)]
        self._stock_free(request)
        self.cache.release(job, hashes=hashes, idle=self._freed(self._idle), empty=self._freed(self._empty))

    def _unpin(self, blocks: list[int]) -> None:
        assert all(self.cache.owners[block] is PUBLIC for block in blocks)
        self._pool.free_blocks([self._blocks[block] for block in blocks])
        self.cache.release_public(self._freed(self._idle))

    def _freed(self, gathered: list[Block]) -> list[int]:
        """In the prompt's order; vLLM frees from the end."""
        blocks = [block.block_id for block in reversed(gathered)]
        self.num_free_blocks += len(blocks)
        gathered.clear()
        return blocks
