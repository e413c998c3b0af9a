"""Runs the caches on one trace, and sums up what each reused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvscope.cli.simulate import replay
from kvscope.cli.simulate.tenants import assign_tenants, salted
from kvscope.cli.simulate.trace import Prompt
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
        self, prompts: Sequence[Prompt], *, block_size: int, tenants: int, eviction: Eviction, budget: Budget
    ) -> None:
        self.block_size = block_size
        self.requests = len(prompts)
        self.prompt_tokens = sum(prompt.tokens for prompt in prompts)
        self._shared = assign_tenants(prompts, tenants)
        self._salted = salted(self._shared)
        self._eviction = eviction
        self._budget = budget

    def at(self, blocks: int) -> Reuse:
        prompts, size = self._salted, self.block_size
        stock = replay.stock(prompts, blocks=blocks, block_size=size)
        ours = replay.kvscope(
            prompts, blocks=blocks, block_size=size, eviction=self._eviction, budget=self._budget
        )
        sent = self._by_tenant([prompt.tokens for prompt in prompts])
        stock_by, ours_by = self._by_tenant(stock), self._by_tenant(ours)
        return Reuse(
            blocks=blocks,
            stock=self._share(stock),
            kvscope=self._share(ours),
            optimal=self._share(replay.optimal(prompts, blocks=blocks, block_size=size)),
            unisolated=self._share(replay.stock(self._shared, blocks=blocks, block_size=size)),
            too_large=sum(prompt.tokens > blocks * size for prompt in prompts),
            by_tenant={
                name: TenantReuse(tokens, stock_by[name] * size / tokens, ours_by[name] * size / tokens)
                for name, tokens in sent.most_common()
            },
        )

    def _share(self, reused: list[int]) -> float:
        return sum(reused) * self.block_size / self.prompt_tokens

    def _by_tenant(self, counts: list[int]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for prompt, count in zip(self._salted, counts, strict=True):
            totals[str(prompt.tenant)] += count
        return totals
