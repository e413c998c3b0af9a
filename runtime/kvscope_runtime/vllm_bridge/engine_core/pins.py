"""Keeps the blocks of public prefixes in vLLM's pool, by holding a reference to each."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core import kv_cache_utils

from kvscope_runtime.cache.accounts import PUBLIC
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.vllm_bridge.engine_core.free_list import Block, FreeList
from kvscope_runtime.vllm_bridge.engine_core.job import Job


class Pins:
    def __init__(self, pool: Any, cache: ScopedCache, free_list: FreeList) -> None:
        self._pool = pool
        self._cache = cache
        self._free_list = free_list

    def pin(self, job: Job, blocks: Sequence[Block]) -> None:
        """`blocks` are those that a warming request computed."""
        pinned = self._cache.pin(
            job,
            tokens=job.plain_tokens(),
            blocks=[block.block_id for block in blocks],
            hashes=[kv_cache_utils.get_block_hash(block.block_hash) for block in blocks],
            lora=job.lora,
        )
        self._pool.touch([self._pool.blocks[block] for block in pinned])

    def unpin(self, blocks: list[int]) -> None:
        assert all(self._cache.owners[block] is PUBLIC for block in blocks)
        self._pool.free_blocks([self._pool.blocks[block] for block in blocks])
        self._cache.release_public(self._free_list.freed_idle())
