"""Chooses the blocks that the workers overwrite with zeros, and sends them along with a step's plan.

A block is zeroed whenever it is handed out. So it never holds the bytes of two owners, and no kernel that
reads past a sequence's end can meet another's NaN there. A retired owner's blocks are zeroed as soon as they
are free and the gate asks, in a step of their own if the engine is idle.
"""

from collections.abc import Collection
from typing import Any

from kvscope_runtime.cache.accounts import PUBLIC, Owner
from kvscope_runtime.contract.engine import UNPINNED, retired_names
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.engine_core.blocks import StockBlocks
from kvscope_runtime.vllm_bridge.engine_core.job import Job

_NULL_BLOCK = 0


class Eraser:
    def __init__(self, pool: Any, blocks: StockBlocks, jobs: dict[str, Job], *, guard_null: bool) -> None:
        """With `guard_null` the null block, which all requests share, is zeroed in every step."""
        self.due = blocks.to_zero
        self._pool = pool
        self._blocks = blocks
        self._jobs = jobs
        self._guard_null = guard_null
        self._unsent: set[str] = set()

    def after_step(self, plan: Any) -> None:
        if self.due or self._guard_null:
            setattr(plan, wire.BLOCKS_TO_ZERO, [_NULL_BLOCK, *self.due])
            self.due.clear()
            self._unsent.clear()

    def expire(self, scopes: Collection[str]) -> None:
        """Between steps, for those that have a `max_idle`. What they lost in other ways is zeroed too."""
        cache = self._blocks.cache
        for scope in scopes:
            cache.pool.expire(cache.accounts[scope])
        for block in cache.pool.empty:
            if (owner := cache.owners[block]) is not None and owner.scope in scopes and owner is not PUBLIC:
                cache.owners[block] = None
                self.due.append(block)
                self._unsent |= retired_names(cache.policy, *owner[1:])

    def sweep(self) -> set[str]:
        """Returns the names of what is retired, and not yet on its way to being zeroed.

        This runs between steps. Within one, vLLM frees blocks that the step has still to copy from.
        """
        cache = self._blocks.cache
        self._blocks.purge(cache.is_retired)  # A request with an old stamp may have come after the policy.
        owners, pinned = cache.owners, cache.public.pinned()

        def names(owner: Owner) -> set[str]:
            return {UNPINNED} if owner is PUBLIC else retired_names(cache.policy, *owner[1:])

        retired = {owner: found for owner in set(owners) if owner and (found := names(owner))}
        left = {name for job in self._jobs.values() for name in names(job.owner)}
        for block, owner in enumerate(owners):
            if owner is not None and owner in retired and block not in pinned:
                if self._pool.blocks[block].ref_cnt:
                    left |= retired[owner]
                else:
                    owners[block] = None
                    self.due.append(block)
                    self._unsent |= retired[owner]
        return left | self._unsent
