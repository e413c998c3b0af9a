"""kvscope's free list under a model with several groups of layers, or with any but full attention.

vLLM's hybrid manager still allocates, looks up and frees. This asks it for the stops that `cache.checkpoints`
plans, and follows the blocks that it frees in the middle of a request.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain, groupby
from typing import Any, cast

from vllm.v1.core import kv_cache_utils

from kvscope_runtime.cache.accounts import PUBLIC, Owner
from kvscope_runtime.cache.checkpoints import Checkpoints
from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.vllm_bridge.compat.hooks import CHECKPOINTS, OWNERS
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core.blocks import ManagedBlocks, StockBlocks
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.table import RequestTable


class _Stops:
    def __init__(self, layout: Layout, reaches: list[int]) -> None:
        self.hits = [reach - layout.recomputed for reach in reaches]
        self._layout = layout
        self._reaches = reaches

    @cached_property
    def kept(self) -> list[list[int]]:
        return self._layout.to_keep(self._reaches)

    def after(self, tokens: int) -> "_Junction":
        junction = _Junction(self.hits[min(bisect_right(self.hits, tokens), len(self.hits) - 1)])
        junction.stops = self
        return junction


class _Junction(int):
    """vLLM takes one place for a checkpoint from a request. This is the next, and carries all the others."""

    stops: _Stops


class LayeredBlocks(ManagedBlocks):
    def _hook_groups(self, coordinator: Any, patches: Patches) -> None:
        groups, free_list = coordinator.single_type_managers, self._free_list
        self._checkpoints = Checkpoints(self.cache, unit=groups[0].cache_hit_alignment_tokens)
        self._stopping: dict[Job, _Stops] = {}
        """Those whose prefill must end a step at more than one place."""
        self._leaving = False
        self._last_holder: Job | None = None

        def allocate(request_id: str, *sizes: int) -> Any:
            free_list.taker = request_id
            return stock_allocate(request_id, *sizes)

        stock_allocate = patches.wrap(OWNERS, coordinator, "allocate_new_blocks", allocate)
        self._stock_free_blocks = patches.wrap(CHECKPOINTS, self._pool, "free_blocks", self._free_blocks)
        for number, (group, manager) in enumerate(zip(self.cache.layout.groups, groups, strict=True)):
            if group.kind in ("window", "state"):
                mask = _with_stops(manager.reachable_block_mask, number)
                patches.wrap(CHECKPOINTS, manager, "reachable_block_mask", mask)

    cached = StockBlocks.cached

    def junction(self, job: Job, junction: int) -> int:
        hashes, layout = self.hashes(job.request), self.cache.layout
        if not (reaches := self._checkpoints.plan(job, hashes, hit=job.hit_tokens, junction=junction)):
            self._stopping.pop(job, None)
            return 0
        stops = _Stops(layout, reaches)
        if layout.has_states:
            self._stopping[job] = stops
        return stops.after(job.hit_tokens)

    def is_stop(self, job: Job, blocks: int) -> bool:
        table = RequestTable(self._pool, job.request.block_hashes)
        return self._checkpoints.is_stop(job, blocks * self.cache.block_size, table)

    def before_step(self) -> None:
        for job, stops in list(self._stopping.items()) if self._stopping else ():
            job.request.shared_prefix_boundary = junction = stops.after(job.request.num_computed_tokens)
            if junction == stops.hits[-1]:
                del self._stopping[job]

    def _free(self, request: Any) -> None:
        job, self._leaving = self._jobs[request.request_id], True
        sources = self._sources(job) if self.offload else {}
        self._stock_free(request)
        self._leaving, self._last_holder = False, None
        self._stopping.pop(job, None)
        self._unlist_aliases(job)
        kept = self._checkpoints.release(
            job,
            self._sort_freed(),
            hashes=self.hashes(request),
            computed=request.num_computed_tokens,
            table=RequestTable(self._pool, request.block_hashes),
        )
        if kept and self.offload:
            self.offload(job, kept, sources)

    def _free_blocks(self, *args: Any, **kwargs: Any) -> None:
        self._stock_free_blocks(*args, **kwargs)
        if self._leaving:
            return
        for owner, blocks in self._by_owner(self._sort_freed()):
            if holder := self._holder_of(self._pool.blocks[blocks[-1]], owner):
                self._checkpoints.park(holder, blocks)
            else:
                self.cache.pool.discard(self.cache.account(owner.scope), blocks)

    def _sort_freed(self) -> list[int]:
        """Returns the private blocks that are still cached, and gives back the rest."""
        cache, idle = self.cache, []
        for owner, blocks in self._by_owner(self._free_list.freed_empty()):
            cache.pool.discard(cache.account(owner.scope), blocks)
        for owner, blocks in self._by_owner(self._free_list.freed_idle()):
            if owner is PUBLIC:
                cache.release_public(blocks)
            else:
                idle += blocks
        return idle

    def _by_owner(self, blocks: list[int]) -> list[tuple[Owner, list[int]]]:
        return [(cast(Owner, key), list(run)) for key, run in groupby(blocks, self.cache.owners.__getitem__)]

    def _holder_of(self, block: Any, owner: Owner) -> Job | None:
        """vLLM does not say for which request it frees a block, but the block is on that request's way."""
        index = block.block_hash_num_tokens // self._pool.hash_block_size - 1
        wanted = [kv_cache_utils.get_block_hash(block.block_hash)]
        active = cast(Iterable[Job], self.cache.account(owner.scope).active)
        for job in chain(filter(None, [self._last_holder]), active):
            request = job.request
            if request.block_hashes[index : index + 1] == wanted and job.owner == owner:
                self._last_holder = job
                return job
        return None

    def _unlist_aliases(self, job: Job) -> None:
        """vLLM 0.32 files a state that was hit under the request's own hash too, even a public one."""
        pool = self._pool
        for table in job.hit.blocks if job.hit_tokens and pool.cached_block_hashes_by_block else ():
            if table and self.cache.owners[block := table[-1].block_id] is PUBLIC:
                for key in pool.cached_block_hashes_by_block.pop(block, ()):
                    pool.cached_block_hash_to_block.pop(key, block)


def _with_stops(stock: Callable[..., Any], group: int) -> Callable[..., Any]:
    def mask(*args: Any, **kwargs: Any) -> Any:
        """Says which of a request's new blocks vLLM caches. None means all."""
        chosen, boundaries = stock(*args, **kwargs), kwargs.get("reachable_boundaries")
        if chosen is not None and boundaries and isinstance(junction := boundaries[-1], _Junction):
            kept, start = junction.stops.kept[group], kwargs["start_block"]
            for index in kept[bisect_left(kept, start) : bisect_left(kept, start + len(chosen))]:
                chosen[index - start] = True
        return chosen

    return mask
