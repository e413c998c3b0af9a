"""What `kvscope top` says of cache tiers. Ranks and pods that share a disk all report the whole of it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kvscope.cli.output import Part, line, table
from kvscope.cli.top.scraping import Series, tokens_in

_COLUMNS = {"memory": ("FROM MEMORY", "IN MEMORY"), "disk": ("FROM DISK", "ON DISK")}
_Pools = Sequence[dict[Series, float]]


@dataclass(frozen=True)
class TierUse:
    """In tokens: those served over all pods, and the rest in the pool that holds most."""

    served: int
    held: int
    limit: int | None
    """Of a whole tier, its size."""
    guaranteed: int | None = None


def of_tiers(pools: _Pools, served: Counter[str]) -> dict[str, TierUse]:
    def held(pool: dict[Series, float], tier: str) -> int:
        own = (dict(labels) for name, labels in pool if name == "tier_scope_blocks")
        return sum(tokens_in(pool, "tier_scope_blocks", **labels) for labels in own if labels["tier"] == tier)

    sizes = {
        tier: [(held(p, tier), tokens_in(p, "tier_blocks", tier=tier)) for p in pools] for tier in _COLUMNS
    }
    fullest = {tier: max(each, default=(0, 0)) for tier, each in sizes.items()}
    return {tier: TierUse(served[tier], held, size) for tier, (held, size) in fullest.items() if size}


def of_tenant(pools: _Pools, tiers: Iterable[str], scope: str, served: Counter[str]) -> dict[str, TierUse]:
    def use(tier: str) -> TierUse:
        fullest = max(pools, key=lambda pool: tokens_in(pool, "tier_scope_blocks", tier=tier, scope=scope))
        limit, guaranteed = (
            tokens_in(fullest, "tier_scope_budget_blocks", tier=tier, scope=scope, bound=bound) or None
            for bound in ("limit", "guaranteed")
        )
        held = tokens_in(fullest, "tier_scope_blocks", tier=tier, scope=scope)
        return TierUse(served[tier], held, limit, guaranteed)

    return {tier: use(tier) for tier in tiers}


def draw(whole: Mapping[str, TierUse], tenants: Mapping[str, Mapping[str, TierUse]]) -> list[Part]:
    """Tenants that have nothing to do with a tier are left out."""
    if not whole:
        return []
    header = ("TIERS", *(column for tier in whole for column in _COLUMNS[tier]))
    users = {name: uses for name, uses in tenants.items() if any(u.served or u.held for u in uses.values())}
    rows: list[list[Part]] = [[line(("all tenants", "dim")), *_cells(whole)]]
    rows += [[name, *_cells(uses)] for name, uses in users.items()]
    return ["", *table(header, rows, right=header[1:])]


def _cells(uses: Mapping[str, TierUse]) -> Iterable[str]:
    for use in uses.values():
        yield f"{use.served:,}"
        yield f"{use.held:,} of {use.limit:,}" if use.limit else f"{use.held:,}"
