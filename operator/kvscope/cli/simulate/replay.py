"""The three caches, for full attention. Each returns how many blocks of each prompt were reused.

A prompt that is larger than the cache, which vLLM would refuse, reuses and leaves nothing.
`offload` is the size of a memory tier, in blocks.
"""

import heapq
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import takewhile

from kvscope.cli.simulate.offload import ScopedTier, StockTier
from kvscope.cli.simulate.table import HashTable
from kvscope.cli.simulate.trace import Prompt
from kvscope_runtime.cache.accounts import Visit
from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.contract.bundle import Budget, Eviction
from kvscope_runtime.contract.engine import CachePolicy, ScopeRule, Stamp

Budgets = Budget | Mapping[str, Budget] | None
"""One for all, or each tenant's own."""


def stock(prompts: Sequence[Prompt], *, blocks: int, block_size: int, offload: int = 0) -> list[int]:
    """vLLM's one free list: empty blocks first, then the least recently used, a prompt's end first."""
    table, free, reused = HashTable(), OrderedDict.fromkeys(range(blocks)), []
    tier = StockTier(offload) if offload else None
    for prompt in prompts:
        matchable, needed = _shape(prompt, block_size)
        if needed > blocks:
            reused.append(0)
            continue
        hit = table.lookup(prompt.blocks[:matchable])
        for block in hit:
            del free[block]
        new = [free.popitem(last=False)[0] for _ in range(needed - len(hit))]
        table.forget(new)
        table.store(new, prompt.blocks[len(hit) :])
        free.update(dict.fromkeys(reversed(hit + new)))
        if needed > len(prompt.blocks):
            free.move_to_end(new[-1], last=False)
        loaded = tier.serve(prompt.blocks, on_device=len(hit)) if tier else 0
        reused.append(len(hit) + loaded)
    return reused


def kvscope(
    prompts: Sequence[Prompt],
    *,
    blocks: int,
    block_size: int,
    eviction: Eviction = "Adaptive",
    budget: Budgets = None,
    offload: int = 0,
) -> list[int]:
    """The cache that pods run, with each tenant as one scope under `budget`."""
    table, reused, now = HashTable(), [], 0.0
    cache = ScopedCache(
        range(blocks), layout=Layout.plain(block_size), forget=table.forget, clock=lambda: now
    )
    stamps = admit(cache, prompts, eviction=eviction, budget=budget)
    tier = ScopedTier(offload, cache) if offload else None
    for prompt in prompts:
        matchable, needed = _shape(prompt, block_size)
        if needed > blocks:
            reused.append(0)
            continue
        now, whole = prompt.at, len(prompt.blocks)
        visit = visit_of(prompt, stamps[prompt.tenant], cache)
        if tier:
            hit = _restored(prompt.blocks[:matchable], visit, cache, table, tier)
        else:
            cache.pool.claim(hit := table.lookup(prompt.blocks[:matchable]))
        new = cache.take(visit, needed - len(hit))
        table.forget(new)
        table.store(new, prompt.blocks[len(hit) :])
        cache.explain(visit, tokens=(), hashes=prompt.blocks, matched_tokens=len(hit) * block_size)
        held = hit + new
        kept = cache.release(visit, hashes=prompt.blocks, idle=held[:whole], empty=held[whole:])
        if tier and kept:
            tier.store(visit, prompt.blocks, held, kept)
        reused.append(len(hit))
    return reused


def _restored(
    hashes: Sequence[int], visit: Visit, cache: ScopedCache, table: HashTable, tier: ScopedTier
) -> list[int]:
    """The hit, once the device has been given what only the tier had."""
    holders = table.holders
    near = list(takewhile(lambda each: each in holders or tier.has(visit, each), hashes))
    cache.pool.claim([holders[each][0] for each in near if each in holders])
    if missing := [each for each in near if each not in holders]:
        table.forget(new := cache.take(visit, len(missing)))
        table.store(new, missing)
    return table.lookup(near)


def admit(
    cache: ScopedCache, prompts: Sequence[Prompt], *, eviction: Eviction, budget: Budgets
) -> dict[str | None, Stamp]:
    stamps = {one.tenant: Stamp(f"/{one.tenant}", f"tenant/{one.tenant}", "1", "") for one in prompts}
    own = budget if isinstance(budget, Mapping) else dict.fromkeys(map(str, stamps), budget or Budget())
    rules = {stamp.scope: ScopeRule("1", own[str(tenant)]) for tenant, stamp in stamps.items()}
    cache.configure(CachePolicy(rules, eviction=eviction))
    return stamps


def visit_of(prompt: Prompt, stamp: Stamp, cache: ScopedCache) -> Visit:
    visit = Visit(stamp, cache.account(stamp.scope), prompt_tokens=prompt.tokens)
    visit.calls_tool = prompt.calls_tool
    return visit


def optimal(prompts: Sequence[Prompt], *, blocks: int, block_size: int, offload: int = 0) -> list[int]:
    """Belady's rule: evict the block that is next needed latest. No two tiers of these sizes reuse more."""
    fitting = [one if _shape(one, block_size)[1] <= blocks else Prompt(1, ()) for one in prompts]
    cached: dict[int, int] = {}
    """From each block to when it is next needed."""
    latest: list[tuple[int, int, int]] = []
    reused = []
    for prompt, next_uses in zip(fitting, _next_uses(fitting, block_size), strict=True):
        matchable, needed = _shape(prompt, block_size)
        reused.append(len(list(takewhile(cached.__contains__, prompt.blocks[:matchable]))))
        for block in prompt.blocks:
            cached.pop(block, None)
        while len(cached) + needed > blocks + offload:
            when, _, block = heapq.heappop(latest)
            if cached.get(block) == -when:
                del cached[block]
        for depth, (block, when) in enumerate(zip(prompt.blocks, next_uses, strict=True)):
            if when:
                cached[block] = when
                heapq.heappush(latest, (-when, -depth, block))
    return reused


def _next_uses(prompts: Sequence[Prompt], block_size: int) -> list[list[int]]:
    """For each block of each prompt, the index of the next prompt that could hit it, or 0."""
    upcoming: dict[int, int] = {}
    uses = []
    for index in reversed(range(len(prompts))):
        prompt = prompts[index]
        uses.append([upcoming.get(block, 0) for block in prompt.blocks])
        matchable = _shape(prompt, block_size)[0]
        upcoming.update(dict.fromkeys(prompt.blocks[:matchable], index))
        # A last block that this prompt computes anyway need not be kept for it.
        upcoming.update(dict.fromkeys(prompt.blocks[matchable:], 0))
    return uses[::-1]


def _shape(prompt: Prompt, block_size: int) -> tuple[int, int]:
    """How many blocks it can reuse, and how many it needs."""
    return (prompt.tokens - 1) // block_size, -(-prompt.tokens // block_size)
