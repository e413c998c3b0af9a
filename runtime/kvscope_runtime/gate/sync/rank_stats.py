"""A pod's figures, from those of its ranks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from kvscope_runtime.contract.engine import CacheStats, ScopeUsage

V = TypeVar("V")

_WORST_FIRST = ("cold", "too-short", "too-large", "pinned")


def merged(ranks: Sequence[CacheStats]) -> CacheStats:
    """Every field of `CacheStats` has its rule here."""
    if len(ranks) == 1:
        return ranks[0]
    rules: dict[str, Callable[[list[Any]], object]] = {
        "blocks": sum,
        "block_size": max,
        "scopes": lambda each: _by_key(each, lambda usages: _usage(usages, ranks=len(ranks))),
        "public_blocks": sum,
        "public": lambda each: _by_key(each, lambda states: min(states, key=_WORST_FIRST.index)),
        "guarantee_scale": min,
        "owner_mismatches": sum,
        "tool_calls": sum,
        "disabled": lambda each: _by_key(each, min),
        "overflows": lambda each: dict(sum(map(Counter, each), Counter())),
        "most_tokens": lambda each: None if None in each else sum(each),
        "tiers": lambda _: {},  # Read from each rank, since all of them see the one disk.
        "ranks": lambda _: tuple(ranks),
    }
    names = [field.name for field in fields(CacheStats)]
    values: dict[str, Any] = {name: rules[name]([getattr(rank, name) for rank in ranks]) for name in names}
    return CacheStats(**values)


def _by_key(mappings: Iterable[Mapping[str, V]], merge: Callable[[list[V]], V]) -> dict[str, V]:
    values: defaultdict[str, list[V]] = defaultdict(list)
    for mapping in mappings:
        for key, value in mapping.items():
            values[key].append(value)
    return {key: merge(each) for key, each in values.items()}


def _usage(usages: list[ScopeUsage], *, ranks: int) -> ScopeUsage:
    """A rank lists only the scopes that use it, but the budget holds on the others too."""
    totals: dict[str, Any] = {}
    for field in fields(ScopeUsage):
        values = [getattr(usage, field.name) for usage in usages]
        totals[field.name] = None if None in values else sum(values)
    for bound in ("guaranteed", "limit"):
        totals[bound] = totals[bound] and totals[bound] * ranks // len(usages)
    return ScopeUsage(**totals)
