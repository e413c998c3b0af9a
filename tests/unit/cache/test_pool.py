import itertools
import random

import pytest

from kvscope_runtime.cache.accounts import Visit
from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.contract.bundle import Amount, Budget
from kvscope_runtime.contract.engine import CachePolicy, ScopeRule, Stamp

BLOCKS = 60


def random_policy(rng, eviction):
    budgets = {scope: Budget(guaranteed=Amount(tokens=rng.choice([0, 5, 15, 25]))) for scope in "abcd"}
    return CachePolicy(
        {scope: ScopeRule("1", budget) for scope, budget in budgets.items()}, eviction=eviction
    )


@pytest.mark.parametrize("eviction", ["LRU", "Adaptive"])
@pytest.mark.parametrize("seed", range(3))
def test_a_guaranteed_block_goes_only_when_no_other_is_left_and_is_then_counted(seed, eviction):
    rng, running, breaches = random.Random(seed), [], 0
    cache = ScopedCache(
        range(BLOCKS), layout=Layout.plain(1), forget=lambda blocks: None, clock=itertools.count().__next__
    )
    for number in range(2000):
        if number % 200 == 0:
            cache.configure(random_policy(rng, eviction))
        count = rng.randint(1, 9)
        while running and (rng.random() < 0.45 or count + sum(len(held) for _, held, _ in running) > BLOCKS):
            visit, held, hashes = running.pop(rng.randrange(len(running)))
            cache.release(visit, hashes=hashes, idle=held, empty=[])
        scope, accounts = rng.choice("abcd"), cache.accounts.values()
        visit = Visit(Stamp(scope, scope, "1", ""), cache.account(scope), prompt_tokens=count)
        hashes = [(rng.randrange(3) if rng.random() < 0.5 else number, count)]
        hashes = [(*hashes[0], position) for position in range(count)]
        cache.explain(visit, tokens=(), hashes=hashes, matched_tokens=0)
        before = [(account.idle, account.breached) for account in accounts]
        running.append((visit, cache.take(visit, count), hashes))
        for account, (idle, breached) in zip(accounts, before, strict=True):
            below_guarantee = min(idle - account.idle, max(-account.surplus, 0))
            assert account.breached - breached == below_guarantee
            if below_guarantee:
                breaches += 1
                assert not cache.pool.empty
                assert not any(other.idle and other.surplus > 0 for other in accounts)
    assert breaches
