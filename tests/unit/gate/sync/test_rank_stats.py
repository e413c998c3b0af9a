from dataclasses import replace

from kvscope_runtime.contract.engine import CacheStats, ScopeUsage
from kvscope_runtime.gate.sync.rank_stats import merged

IDLE = CacheStats(100, 32, {}, 4, {"p": "pinned", "q": "pinned"}, 1.0, 0, {})


def test_one_rank_is_the_pod():
    assert merged([IDLE]) is IDLE


def test_counts_add_up_a_budget_holds_on_every_rank_and_the_worst_state_wins():
    one = replace(IDLE, scopes={"a": ScopeUsage(1, 2, 10, 20, 1, 0), "b": ScopeUsage(1, 0, 0, None, 0, 0)})
    other = replace(
        IDLE,
        scopes={"b": ScopeUsage(2, 3, 0, None, 0, 5, 1)},
        public={"p": "cold", "q": "pinned"},
        guarantee_scale=0.5,
        owner_mismatches=1,
        disabled={"budgets": "why"},
        overflows={"sha256:1": 2},
    )
    assert merged([one, other]) == replace(
        other,
        blocks=200,
        public_blocks=8,
        scopes={"a": ScopeUsage(1, 2, 20, 40, 1, 0), "b": ScopeUsage(3, 3, 0, None, 0, 5, 1)},
        ranks=(one, other),
    )
