"""Keeps running requests off the idle blocks that guarantees cover, by making the pool look that much fuller.

vLLM then queues or suspends requests as it does for a full pool. A request that runs alone may still take
such blocks, since it would otherwise never end. The check costs time for every token, so it is in place only
for steps that could come near those blocks.
"""

from collections.abc import Mapping
from typing import Any

from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.vllm_bridge.compat.hooks import GUARANTEES
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.table import idle_in


class Guard:
    def __init__(self, scheduler: Any, cache: ScopedCache, jobs: Mapping[str, Job], patches: Patches) -> None:
        self._scheduler = scheduler
        self._pool = cache.pool
        self._jobs = jobs
        self._coordinator = scheduler.kv_cache_manager.coordinator
        self._free_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks
        self._longest = cache.layout.to_run(scheduler.max_model_len)
        self._each = 2 * cache.layout.to_run(cache.block_size)
        self._step_blocks = scheduler.max_num_scheduled_tokens // cache.block_size * cache.layout.width
        self._step_blocks += self._longest
        self._stock = patches.wrap(GUARANTEES, self._coordinator, "get_num_blocks_to_allocate", self._needed)
        self._is_on = True

    def before_step(self) -> None:
        scheduler, protected = self._scheduler, self._pool.protected
        most = (
            self._step_blocks + self._each * len(scheduler.running) + self._longest * len(scheduler.waiting)
        )
        is_near = protected > 0 and self._free_blocks() - protected < most
        if is_near != self._is_on:
            self._coordinator.get_num_blocks_to_allocate = self._needed if is_near else self._stock
            self._is_on = is_near

    def _needed(self, *, request_id: str, new_computed_blocks: Any, **sizes: Any) -> int:
        blocks: int = self._stock(request_id=request_id, new_computed_blocks=new_computed_blocks, **sizes)
        if not blocks:
            return 0
        job, running = self._jobs[request_id], self._scheduler.running
        if not running or running == [job.request]:
            return blocks
        hits = idle_in(new_computed_blocks)
        return blocks + self._pool.reserved(job.account, blocks=blocks, hits=hits)
