"""Spares vLLM its walk over every group of layers for a token in the middle of a block.

Such a token needs no block and completes none, and a block that has left a window can as well be freed at the
next edge, before a new one is taken. This pays for the rest of kvscope's work in the scheduler. It rests on
what vLLM does not do there, so a release that has not been reviewed goes the long way.
"""

import math
from typing import Any

import vllm

from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.contract.engine_releases import is_reviewed
from kvscope_runtime.vllm_bridge.compat.hooks import SHORTCUT
from kvscope_runtime.vllm_bridge.compat.patches import Patches


def skip_within_blocks(scheduler: Any, layout: Layout, patches: Patches) -> None:
    if not (is_reviewed(vllm.__version__) and patches.fits(SHORTCUT)):
        return
    manager = scheduler.kv_cache_manager
    nothing = manager.empty_kv_cache_blocks
    # A ring, which has a single block, has no edges.
    size = math.gcd(scheduler.hash_block_size, *(each.block_size for each in layout.groups if each.most > 1))
    step = 1 + scheduler.num_spec_tokens
    # What an edge brings about may take two steps, and wait for the tokens that a block's hash covers.
    first, last = 2 * step + layout.lookahead, size - step - scheduler.num_lookahead_tokens - 1

    def allocate(request: Any, num_new_tokens: int, *args: Any, **kwargs: Any) -> Any:
        start = request.num_computed_tokens
        if (
            first <= start % size <= last
            and num_new_tokens <= step
            and start - first > request.num_prompt_tokens
        ):
            return nothing
        return stock_allocate(request, num_new_tokens, *args, **kwargs)

    def cache(request: Any, tokens: int) -> None:
        if tokens % size < first or tokens - first <= request.num_prompt_tokens:
            stock_cache(request, tokens)

    stock_allocate = patches.wrap(SHORTCUT, manager, "allocate_slots", allocate)
    if scheduler.scheduler_config.async_scheduling:
        stock_cache = patches.wrap(SHORTCUT, manager, "cache_blocks", cache)
