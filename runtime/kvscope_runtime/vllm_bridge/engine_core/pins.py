"""Keeps the blocks of public prefixes in vLLM's pool, by holding a reference to each."""

from typing import Any

from vllm.v1.core import kv_cache_utils

from kvscope_runtime.cache.accounts import PUBLIC
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.vllm_bridge.engine_core.free_list import FreeList
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.table import RequestTable, public_hashes


class Pins:
    def __init__(self, pool: Any, cache: ScopedCache, free_list: FreeList) -> None:
        self._pool = pool
        self._cache = cache
        self._free_list = free_list

    def pin(self, job: Job) -> None:
        """Makes what a warming request computed public: all that the prefix lacks, or nothing."""
        cache, pool, hashes = self._cache, self._pool, job.request.block_hashes
        revision, own = job.stamp.adapter_revision, RequestTable(pool, hashes)
        path = cache.public.to_warm(job.stamp.warms, job.plain_tokens(), adapter_revision=revision)
        lacking = [(node, slot) for node in path for slot, block in node.slots.items() if block is None]
        ends = [(index + 1) * cache.layout.groups[group].block_size for _, (group, index) in lacking]
        found = [own.find(slot[0], end) for (_, slot), end in zip(lacking, ends, strict=True)]
        blocks = [block for block in found if block is not None]
        if len(blocks) < len(found):
            return
        stride = cache.block_size // pool.hash_block_size
        for position, node in enumerate(path):
            if not node.hashes:
                node.hashes, node.lora = hashes[position * stride : (position + 1) * stride], job.lora
        pool.touch([pool.blocks[block] for block in blocks])
        public = RequestTable(pool, public_hashes(path))
        for (node, slot), end, block in zip(lacking, ends, blocks, strict=True):
            node.slots[slot] = block
            if public.hash_at(end) != own.hash_at(end):  # A checkpoint for what another prefix has pinned.
                pool.evict_blocks({block})
                key = kv_cache_utils.make_block_hash_with_group_id(public.hash_at(end), slot[0])
                pool._insert_block_hash(key, pool.blocks[block], end)
        cache.pin(job, blocks)

    def unpin(self, blocks: list[int]) -> None:
        assert all(self._cache.owners[block] is PUBLIC for block in blocks)
        self._pool.free_blocks([self._pool.blocks[block] for block in blocks])
        self._cache.release_public(self._free_list.freed_idle())
