"""Replays prompts as vLLM's hybrid manager runs them, over one of the two free lists in `free_lists`.

Each function returns how many blocks of each prompt were reused. Every group has blocks of one size.
"""

from collections.abc import Sequence

from kvscope.cli.simulate.free_lists import AnyFreeList, ScopedList, StockList
from kvscope.cli.simulate.model import step_of
from kvscope.cli.simulate.replay import Budgets
from kvscope.cli.simulate.trace import Prompt
from kvscope_runtime.cache.layout import Group, Layout
from kvscope_runtime.contract.bundle import Eviction


def stock(prompts: Sequence[Prompt], *, blocks: int, layout: Layout) -> list[int]:
    """`blocks` counts the pool's, of which a token needs one in each group."""
    free = StockList(blocks, layout)
    return [_run(prompt, layout, free, blocks) for prompt in prompts]


def kvscope(
    prompts: Sequence[Prompt],
    *,
    blocks: int,
    layout: Layout,
    eviction: Eviction = "Adaptive",
    budget: Budgets = None,
) -> list[int]:
    free = ScopedList(blocks, layout, prompts, eviction=eviction, budget=budget)
    return [_run(prompt, layout, free, blocks) for prompt in prompts]


def _run(prompt: Prompt, layout: Layout, free: AnyFreeList, blocks: int) -> int:
    if layout.to_run(prompt.tokens) > blocks:
        return 0
    size, count = layout.block_size, len(layout.groups)
    keys = [[block * count + number for block in prompt.blocks] for number in range(count)]
    hit, junction = _lookup(layout, keys, free, (prompt.tokens - 1) // size)
    held = [
        {
            index: free.table.holders[own[index]][0]
            for index in (group.needs(hit * size, hit * size) if hit else ())
        }
        for group, own in zip(layout.groups, keys, strict=True)
    ]
    last = (prompt.tokens - 1) // size * size
    stops = free.begin(prompt, held, hit=hit * size, junction=junction * size)
    kept = [set(each) for each in layout.to_keep(sorted({*stops, last, len(prompt.blocks) * size} - {0}))]
    start = hit * size
    while start < prompt.tokens:
        end = min(start + step_of(size), prompt.tokens)
        if layout.has_states:
            end = min(stop for stop in (end, last, *stops) if stop > start)
        for group, table in zip(layout.groups, held, strict=True):
            if group.kind != "full" and start:
                first = group.needs(start, start).start
                free.let_go([table.pop(index) for index in sorted(table, reverse=True) if index < first])
        for group, table, own, chosen in zip(layout.groups, held, keys, kept, strict=True):
            indices = range((end - 1 if group.kind == "state" else start) // size, -(-end // size))
            table.update(zip(indices, free.take(len(indices)), strict=True))
            is_dense = group.kind in ("full", "chunk")
            whole = [index for index in indices if index < end // size and (is_dense or index in chosen)]
            free.store(whole, table, own)
        if start == hit * size:
            free.started()
        start = end
    free.end(held)
    return hit


def _lookup(layout: Layout, keys: list[list[int]], free: AnyFreeList, most: int) -> tuple[int, int]:
    """The hit, and how far a chain goes on beyond it or else 0, in blocks."""
    alike: dict[Group, list[list[int]]] = {}
    for group, own in sorted(zip(layout.groups, keys, strict=True), key=lambda pair: pair[0].kind != "full"):
        alike.setdefault(group, []).append(own)
    longest, hit, before = 0, most, most + 1
    while hit < before:
        before = hit
        for group, tables in alike.items():
            hit = _longest_hit(group, tables, free, hit)
            longest = max(longest, hit)
    return hit, longest if longest > hit and len(keys) > 1 else 0


def _longest_hit(group: Group, tables: list[list[int]], free: AnyFreeList, most: int) -> int:
    size, cached = group.block_size, free.table.holders
    if group.kind in ("full", "chunk"):
        start = group.needs(most * size, most * size).start
        return start + min(len(free.table.lookup(own[start:most])) for own in tables)
    need, run = -(-(group.span - 1) // size) if group.kind == "window" else 1, 0
    for index in reversed(range(most)):
        run = run + 1 if all(own[index] in cached for own in tables) else 0
        if run >= need:
            return index + run
    return run
