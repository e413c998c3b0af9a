"""Runs the caches on one trace, and sums up what each reused."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvscope.cli.simulate import hybrid, replay
from kvscope.cli.simulate.model import ModelLayers
from kvscope.cli.simulate.tenants import assign_tenants, salted
from kvscope.cli.simulate.trace import Prompt
from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.contract.bundle import Budget, Eviction


@dataclass(frozen=True)
class TenantReuse:
    prompt_tokens: int
    stock: float
    kvscope: float


@dataclass(frozen=True)
class Reuse:
    """Shares of prompt tokens reused by a cache of `blocks`. All but `unisolated` keep tenants apart."""

    blocks: int
    stock: float
    kvscope: float
    optimal: float
    unisolated: float
    """Stock LRU with no salts, where every tenant reuses every other's blocks."""
    too_large: int
    """Requests that do not fit in the cache."""
    by_tenant: dict[str, TenantReuse]


class Comparison:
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
        self._shared = assign_tenants(prompts, tenants)
        if (per := self._layout.block_size // block_size) > 1:
            self._shared = [replace(one, blocks=one.blocks[per - 1 :: per]) for one in self._shared]
        self._salted = salted(self._shared)
        self._eviction = eviction
        self._budget = budget

    def at(self, blocks: int) -> Reuse:
        """`blocks` of the trace's size, in every layer."""
        prompts, layout, size = self._salted, self._layout, self._layout.block_size
        pool = blocks * self.block_size // size * layout.width
        stock, ours = self._stock(prompts, pool), self._kvscope(pool)
        # With checkpoints the optimum is not known. No cache beats one that got them for nothing.
        chains = sum(group.kind == "full" for group in layout.groups)
        best = replay.optimal(prompts, blocks=pool // chains if chains else sys.maxsize, block_size=size)
        sent = self._by_tenant([prompt.tokens for prompt in prompts])
        stock_by, ours_by = self._by_tenant(stock), self._by_tenant(ours)
        return Reuse(
            blocks=blocks,
            stock=self._share(stock),
            kvscope=self._share(ours),
            optimal=self._share(best),
            unisolated=self._share(self._stock(self._shared, pool)),
            too_large=sum(layout.to_run(prompt.tokens) > pool for prompt in prompts),
            by_tenant={
                name: TenantReuse(tokens, stock_by[name] * size / tokens, ours_by[name] * size / tokens)
                for name, tokens in sent.most_common()
            },
        )

    def _stock(self, prompts: Sequence[Prompt], pool: int) -> list[int]:
        if self._layout.has_checkpoints:
            return hybrid.stock(prompts, blocks=pool, layout=self._layout)
        return replay.stock(prompts, blocks=pool, block_size=self.block_size)

    def _kvscope(self, pool: int) -> list[int]:
        prompts, eviction, budget = self._salted, self._eviction, self._budget
        if self._layout.has_checkpoints:
            return hybrid.kvscope(prompts, blocks=pool, layout=self._layout, eviction=eviction, budget=budget)
        return replay.kvscope(
            prompts, blocks=pool, block_size=self.block_size, eviction=eviction, budget=budget
        )

    def _share(self, reused: list[int]) -> float:
        return sum(reused) * self._layout.block_size / self.prompt_tokens

    def _by_tenant(self, counts: list[int]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for prompt, count in zip(self._salted, counts, strict=True):
            totals[str(prompt.tenant)] += count
        return totals
