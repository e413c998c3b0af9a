"""Stands in for the free list of vLLM's block pool.

vLLM still counts references and keeps hashes. The cache picks the blocks, which brings budgets, adaptive
eviction and public blocks.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kvscope_runtime.cache.accounts import Visit
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.vllm_bridge.compat.hooks import FREE_LIST
from kvscope_runtime.vllm_bridge.compat.patches import Patches

Block = Any
"""vLLM's `KVCacheBlock`."""

_WATCHED = ("append_n", "popleft_n", "prepend_n", "remove")
_IGNORED = ("insert_before_cached", "reset_cached_head")
# An engine without a connector never calls these.
_UNUSED = ("append", "get_all_free_blocks", "iter_blocks_after", "popleft")


def can_replace(pool: Any, patches: Patches) -> bool:
    if patches.fits(FREE_LIST):
        methods = {name for name in vars(type(pool.free_block_queue)) if not name.startswith("_")}
        if unknown := sorted(methods - {*_WATCHED, *_IGNORED, *_UNUSED}):
            patches.give_up(FREE_LIST, f"vLLM's own free list has gained {', '.join(unknown)}")
    return patches.fits(FREE_LIST)


class FreeList:
    def __init__(
        self, pool: Any, cache: ScopedCache, jobs: Mapping[str, Visit], patches: Patches, *, taken: list[int]
    ) -> None:
        """Each block that is handed out is added to `taken`."""
        self.taker = ""
        """The request whose allocation is under way."""
        self.num_free_blocks = cache.blocks
        self._cache = cache
        self._jobs = jobs
        self._taken = taken
        self._blocks = pool.blocks
        self._hit: list[Block] = []
        self._empty: list[Block] = []
        self._idle: list[Block] = []
        # vLLM reports blocks one call at a time. They are gathered, and the cache is told once.
        self.remove, self.prepend_n, self.append_n = self._hit.append, self._empty.extend, self._idle.extend
        self._stock_touch = patches.wrap(FREE_LIST, pool, "touch", self._touch)
        patches.put(FREE_LIST, pool, "free_block_queue", self)()  # Its methods prove that it is used.
        for name in _WATCHED:
            patches.wrap(FREE_LIST, self, name)

    def popleft_n(self, n: int) -> list[Block]:
        self.num_free_blocks -= n
        blocks, taken = self._blocks, self._cache.take(self._jobs[self.taker], n)
        self._taken += taken
        return [blocks[block] for block in taken]

    def insert_before_cached(self, blocks: list[Block]) -> None:
        """vLLM moves a checkpoint that it finds superseded. The cache judges that itself, so they stay."""
        self._hit.clear()

    def reset_cached_head(self) -> None:
        """vLLM's own list keeps a pointer that this one does not need."""

    def freed_idle(self) -> list[int]:
        """The cached blocks that vLLM has let go of since the last call, in the prompt's order."""
        return self._freed(self._idle)

    def freed_empty(self) -> list[int]:
        return self._freed(self._empty)

    def _touch(self, blocks: Sequence[Block]) -> None:
        self._stock_touch(blocks)
        if self._hit:
            self.num_free_blocks -= len(self._hit)
            self._cache.pool.claim([block.block_id for block in self._hit])
            self._hit.clear()

    def _freed(self, gathered: list[Block]) -> list[int]:
        blocks = [block.block_id for block in reversed(gathered)]  # vLLM frees from the end.
        self.num_free_blocks += len(blocks)
        gathered.clear()
        return blocks
