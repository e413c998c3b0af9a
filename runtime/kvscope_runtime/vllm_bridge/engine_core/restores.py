"""Brings a prompt's blocks from the memory tier into the pool, in the step in which its request starts.

They are listed at once, as the request's own, and the workers fill them before that step computes. vLLM then
hits them as it would any others.
"""

from typing import Any

from vllm.v1.core import kv_cache_utils

from kvscope_runtime.cache.prompt import Key, PromptBlocks
from kvscope_runtime.cache.tier import Tier
from kvscope_runtime.vllm_bridge.engine_core.blocks import ManagedBlocks
from kvscope_runtime.vllm_bridge.engine_core.free_list import Block
from kvscope_runtime.vllm_bridge.engine_core.job import Job


class Restores:
    def __init__(self, scheduler: Any, blocks: ManagedBlocks, tier: Tier) -> None:
        self.loads: dict[int, int] = {}
        """By block, the slot. The blocks are held until the step is planned, so none is handed out again."""
        self._scheduler = scheduler
        self._pool = scheduler.kv_cache_manager.block_pool
        self._blocks = blocks
        self._cache = blocks.cache
        self._tier = tier
        self._held: list[tuple[Job, list[Block]]] = []

    def on_device(self, job: Job, key: Key) -> Block | None:
        found = self._pool.get_cached_block(key[0], [key[1]])
        return found[0] if found and self._cache.owners[found[0].block_id] == job.owner else None

    def is_near(self, job: Job, key: Key) -> bool:
        return self._tier.find(job.owner, key) is not None or self.on_device(job, key) is not None

    def restore(self, job: Job, prompt: PromptBlocks, reach: int) -> bool:
        """Does nothing if the request would not fit, since it must then wait."""
        pieces = prompt.pieces([reach])
        found = [self.on_device(job, key) for _, _, key in pieces]
        present = [block for block in found if block is not None]
        slots = [
            self._tier.find(job.owner, key) for (_, _, key), b in zip(pieces, found, strict=True) if not b
        ]
        if not slots or None in slots or not self._fits(job, present, len(slots), reach):
            return False
        self._pool.touch(present)
        new = zip(self._blocks.take(job, len(slots)), slots, strict=True)
        held = []
        for (_, end, key), block in zip(pieces, found, strict=True):
            if block is None:
                block, slot = next(new)
                assert slot is not None
                self._pool._insert_block_hash(kv_cache_utils.make_block_hash_with_group_id(*key), block, end)
                self.loads[block.block_id] = slot
            held.append(block)
        self._held.append((job, held))
        return True

    def after_step(self, plan: Any) -> dict[int, int]:
        """Returns the step's loads."""
        while self._held:
            self._blocks.shelter(*self._held.pop())
        loads, self.loads = self.loads, {}
        if loads and plan.new_block_ids_to_zero:  # vLLM's own zeroing comes after the loads.
            plan.new_block_ids_to_zero = [block for block in plan.new_block_ids_to_zero if block not in loads]
        return loads

    def _fits(self, job: Job, present: list[Block], missing: int, reach: int) -> bool:
        layout, tokens = self._cache.layout, job.request.num_tokens
        idle = sum(not block.ref_cnt for block in present)
        rest = layout.to_run(tokens, [reach // group.block_size for group in layout.groups])
        # With a window, a hit can need more blocks than a miss, which vLLM would let in.
        unhit = layout.to_run(tokens) - (len(present) - idle) - job.public_blocks * layout.width
        needed = max(idle + missing, min(idle + missing + rest, unhit))
        reserved = self._cache.pool.reserved(job.account, blocks=needed, hits=idle)
        return bool(needed + reserved * bool(self._scheduler.running) <= self._pool.get_num_free_blocks())
