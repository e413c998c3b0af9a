"""Runs the caches on one trace, and sums up what each reused."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from kvscope.cli.simulate import MOST_BLOCKS, hybrid, replay
from kvscope.cli.simulate.model import ModelLayers
from kvscope.cli.simulate.tenants import assign_tenants, salted
from kvscope.cli.simulate.trace import Prompt
from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.contract.bundle import Budget, Eviction

_POOL = attrgetter("pool")


@dataclass(frozen=True)
class TenantReuse:
    prompt_tokens: int
    stock: float
    kvscope: float


@dataclass(frozen=True)
class Reuse:
    """Shares of prompt tokens reused by a cache of `blocks`. All but `unisolated` keep tenants apart."""

    blocks: int
    offload_blocks: int
    stock: float
    kvscope: float
    optimal: float
    unisolated: float | None
    """Stock LRU with no salts, where every tenant reuses every other's blocks. Records cannot tell."""
    too_large: int
    """Requests that do not fit in the cache."""
    by_tenant: dict[str, TenantReuse]


class Curves(NamedTuple):
    """Around a chosen size: the device's without a tier, and the tier's beside the chosen device."""

    device: Sequence[Reuse] = ()
    memory: Sequence[Reuse] = ()


class Comparison:
    """Sizes are in blocks of the trace's size, in every layer. Each of the prompts' pools has that many.

    `offload` is the memory tier's, which only full attention may have.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        *,
        block_size: int,
        tenants: int,
        eviction: Eviction,
        budget: Budget,
        model: ModelLayers | None = None,
    ) -> None:
        self.block_size = block_size
        self.model = model
        self._layout = model.layout(block_size) if model else Layout.plain(block_size)
        self.requests = len(prompts)
        self.prompt_tokens = sum(prompt.tokens for prompt in prompts)
        self.pools = len(set(map(_POOL, prompts)))
        self._given = self._shared = sorted(assign_tenants(prompts, tenants), key=_POOL)
        if (per := self._layout.block_size // block_size) > 1:
            self._shared = [replace(one, blocks=one.blocks[per - 1 :: per]) for one in self._shared]
        self._salted = salted(self._shared)
        self._eviction = eviction
        self._budget = budget

    @cached_property
    def longest(self) -> int:
        """The size in which every prompt can run."""
        size = self._layout.block_size
        return -(-max(prompt.tokens for prompt in self._salted) // size) * size // self.block_size

    @cached_property
    def ample(self) -> int:
        """One in which nothing of use is evicted."""
        distinct = len({block for prompt in self._salted for block in prompt.blocks}) + self.requests
        return min(distinct * self._layout.block_size // self.block_size + self.longest, MOST_BLOCKS)

    def of_each_tenant(self) -> Iterator[tuple[str, "Comparison"]]:
        own: defaultdict[str, list[Prompt]] = defaultdict(list)
        for prompt in self._given:
            own[str(prompt.tenant)].append(prompt)
        alike = partial(Comparison, block_size=self.block_size, eviction=self._eviction, model=self.model)
        return ((name, alike(prompts, tenants=1, budget=Budget())) for name, prompts in own.items())

    def stock(self, blocks: int) -> float:
        return self._share(self._stock(self._salted, blocks, 0))

    def kvscope(self, blocks: int, offload: int = 0, *, budgets: Mapping[str, Budget] | None = None) -> float:
        return self._share(self._kvscope(blocks, offload, budgets or self._budget))

    def around(self, chosen: Reuse) -> Curves:
        def sizes(middle: int) -> list[int]:
            return sorted({min(max(int(middle * 2**step), 1), MOST_BLOCKS) for step in range(-3, 4)})

        def at(blocks: int, offload: int) -> Reuse:
            is_chosen = (blocks, offload) == (chosen.blocks, chosen.offload_blocks)
            return chosen if is_chosen else self.at(blocks, offload)

        tiers = sizes(chosen.offload_blocks) if chosen.offload_blocks else ()
        return Curves(
            [at(size, 0) for size in sizes(chosen.blocks)], [at(chosen.blocks, size) for size in tiers]
        )

    def at(self, blocks: int, offload: int = 0) -> Reuse:
        prompts, layout, size, pool = self._salted, self._layout, self._layout.block_size, self._pool(blocks)
        stock, ours = self._stock(prompts, blocks, offload), self._kvscope(blocks, offload, self._budget)
        # With checkpoints the optimum is not known. No cache beats one that got them for nothing.
        chains = sum(group.kind == "full" for group in layout.groups)
        room = pool // chains if chains else sys.maxsize
        best = _in_each_pool(prompts, partial(replay.optimal, blocks=room, block_size=size, offload=offload))
        sent = self._by_tenant([prompt.tokens for prompt in prompts])
        stock_by, ours_by = self._by_tenant(stock), self._by_tenant(ours)
        return Reuse(
            blocks=blocks,
            offload_blocks=offload,
            stock=self._share(stock),
            kvscope=self._share(ours),
            optimal=self._share(best),
            unisolated=None if prompts[0].pool else self._share(self._stock(self._shared, blocks, offload)),
            too_large=sum(layout.to_run(prompt.tokens) > pool for prompt in prompts),
            by_tenant={
                name: TenantReuse(tokens, stock_by[name] * size / tokens, ours_by[name] * size / tokens)
                for name, tokens in sent.most_common()
            },
        )

    def _pool(self, blocks: int) -> int:
        return blocks * self.block_size // self._layout.block_size * self._layout.width

    def _stock(self, prompts: Sequence[Prompt], blocks: int, offload: int) -> list[int]:
        run = partial(replay.stock, block_size=self.block_size, offload=offload)
        if self._layout.has_checkpoints:
            run = partial(hybrid.stock, layout=self._layout)
        return _in_each_pool(prompts, partial(run, blocks=self._pool(blocks)))

    def _kvscope(self, blocks: int, offload: int, budget: replay.Budgets) -> list[int]:
        run = partial(replay.kvscope, block_size=self.block_size, offload=offload)
        if self._layout.has_checkpoints:
            run = partial(hybrid.kvscope, layout=self._layout)
        run = partial(run, blocks=self._pool(blocks), eviction=self._eviction, budget=budget)
        return _in_each_pool(self._salted, run)

    def _share(self, reused: list[int]) -> float:
        return sum(reused) * self._layout.block_size / self.prompt_tokens

    def _by_tenant(self, counts: list[int]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for prompt, count in zip(self._salted, counts, strict=True):
            totals[str(prompt.tenant)] += count
        return totals


def _in_each_pool(prompts: Sequence[Prompt], run: Callable[[list[Prompt]], list[int]]) -> list[int]:
    return [reused for _, own in groupby(prompts, _POOL) for reused in run(list(own))]
