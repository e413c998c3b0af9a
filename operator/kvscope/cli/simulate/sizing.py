"""Finds the smallest cache that gets most of the reuse that there is, and budgets to go with it."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from kvscope.cli.simulate.compare import Comparison
from kvscope.cli.simulate.records import Recorded
from kvscope_runtime.contract.bundle import Amount, Budget, TierBudget

ENOUGH = 0.9
"""Of what a cache of any size would reuse."""
HARDLY = 0.05
"""A scope that reuses less of its tokens, with all the room that it could want, needs none."""
EVERYONE = "everyone"
"""The policy of a trace's tenants."""
_CLOSE = 1.05


@dataclass(frozen=True)
class PolicySizing:
    """In tokens."""

    needs: dict[str, int]
    """By scope, the room in which it gets `ENOUGH` by itself; 0 where it hardly reuses."""
    guaranteed: int
    limit: int
    guaranteed_in_memory: int


@dataclass(frozen=True)
class Sizing:
    tokens: int
    """Of one pool."""
    running: int
    public: int
    """These two are parts of `tokens`."""
    memory: int
    """The memory tier's tokens."""
    policies: dict[str, PolicySizing]
    reused: float
    """With these sizes and budgets."""
    ceiling: float


def size_up(comparison: Comparison, recorded: Recorded | None, *, context: int, blocks: int) -> Sizing:
    """The engine needs room for a request of `context` tokens. If `blocks` is not 0, the device stays at that
    size, and a memory tier makes up the rest.
    """
    size, ceiling = comparison.block_size, comparison.kvscope(comparison.ample)
    running, public = (recorded.running, recorded.public) if recorded else (0, 0)
    longest, room, memory = comparison.longest * size, blocks * size, 0
    if not blocks:
        room = max(_smallest(comparison, comparison.kvscope, ENOUGH * ceiling) * size, context - running)
    else:
        # No tier helps a prompt that the device cannot hold.
        goal = ENOUGH * (ceiling := comparison.kvscope(blocks, comparison.ample))
        if comparison.kvscope(blocks) < goal:
            memory = _smallest(comparison, partial(comparison.kvscope, blocks), goal) * size
    needs: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for scope, alone in comparison.of_each_tenant():
        most = alone.stock(alone.ample)
        need = _smallest(alone, alone.stock, ENOUGH * most) * size if most >= HARDLY else 0
        needs[recorded.scopes[scope].policy if recorded else EVERYONE][scope] = need
    # Half stays open, so that eviction still has a choice, and no such request breaches a guarantee.
    on_device = max(min(room // 2, room + running - longest), 0)
    cap, memory_cap = (_fair_cap(needs, each) // size * size for each in (on_device, memory // 2))
    policies = {}
    for name, scopes in sorted(needs.items()):
        need = max(scopes.values())
        peak = max(recorded.scopes[scope].running for scope in scopes) if recorded and not need else 0
        limit = -(-2 * peak // size) * size
        policies[name] = PolicySizing(
            scopes, min(need, cap), limit if limit < room else 0, min(need, memory_cap)
        )
    budgets = {scope: _budget(each) for each in policies.values() for scope in each.needs}
    reused = comparison.kvscope(room // size, memory // size, budgets=budgets)
    return Sizing(room + running + public, running, public, memory, policies, reused, ceiling)


def _smallest(comparison: Comparison, reuse: Callable[[int], float], goal: float) -> int:
    low, high = comparison.longest - 1, comparison.ample
    while high > max(low * _CLOSE, low + 1):
        middle = max(math.isqrt(low * high), low + 1)
        low, high = (low, middle) if reuse(middle) >= goal else (middle, high)
    return high


def _fair_cap(needs: Mapping[str, Mapping[str, int]], room: int) -> int:
    """The largest guarantee with which all fit. A policy gives each of its scopes what the neediest gets."""
    wants = sorted(max(scopes.values()) for scopes in needs.values() for _ in scopes)
    for served, want in enumerate(wants):
        if want > (share := room // (len(wants) - served)):
            return share
        room -= want
    return wants[-1]


def _budget(policy: PolicySizing) -> Budget:
    sizes = (policy.guaranteed, policy.limit, policy.guaranteed_in_memory)
    guaranteed, limit, in_memory = (Amount(tokens=each) if each else None for each in sizes)
    return Budget(guaranteed=guaranteed, limit=limit, offload=TierBudget(guaranteed=in_memory))
