"""The verdicts of the self-test. `tests/engine/inside` runs it against real vLLM."""

import pytest

from kvscope_runtime.contract.engine import CacheStats, MissingHook
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.lifecycle.selftest import run as self_test
from kvscope_runtime.gate.sync.engine import Computed, EngineError


class Engine:
    """Finds a prompt by `key` of its stamp, and then checks its owner, as the scheduler does."""

    max_model_len, generates, caches_prefixes, ranks = 4096, True, True, 1

    def __init__(self, key=lambda stamp: stamp.salt, *, checks_owners=True, guarded=True, missing=()):
        self.key, self.checks_owners, self.guarded, self.missing = key, checks_owners, guarded, missing
        self.owners, self.mismatches = {}, 0

    async def compute(self, tokens, stamp, *, rank):
        if stamp is None and self.guarded:
            raise EngineError("unstamped")
        if stamp is None:
            return Computed(0, explained=False)
        key = self.key(stamp)
        found = key in self.owners
        if self.owners.setdefault(key, stamp) != stamp and self.checks_owners:
            self.mismatches += 1
            found = False
        return Computed(32 * found, explained=True)

    async def stats(self):
        return CacheStats(100, 32, {}, 0, {}, 1.0, self.mismatches, {})

    async def missing_hooks(self, **_):
        return list(self.missing)

    async def start_over(self, without):
        self.owners, self.mismatches, self.without = {}, 0, without


async def report(bench, engine, version="0.36.0"):
    await self_test(bench.pod, engine, engine, version=version, undecided=["/new"])
    return bench.pod.report()


@pytest.mark.parametrize(
    ("engine", "finding"),
    [
        (Engine(lambda stamp: "no salt"), "ignores salts"),
        (Engine(lambda stamp: "no salt", checks_owners=False), "reused 32 tokens of another scope"),
        (Engine(checks_owners=False), "past the owner check"),
        (Engine(lambda stamp: object()), "reused nothing in its own scope"),
        (Engine(guarded=False), "had not passed the gate"),
        (Engine(missing=[MissingHook("hits", "hits are checked", (), "gone")]), "the hook `hits`"),
    ],
)
async def test_the_self_test_fails_an_engine_that_does_not_isolate(bench, engine, finding):
    with pytest.raises(Unfit, match=finding):
        await report(bench, engine)


async def test_a_fault_on_one_rank_fails_the_pod(bench):
    class TwoRanks(Engine):
        ranks = 2

        async def compute(self, tokens, stamp, *, rank):
            self.checks_owners = rank == 0
            return await super().compute(tokens, stamp, rank=rank)

    with pytest.raises(Unfit, match=r"on rank 1, .* past the owner check"):
        await report(bench, TwoRanks())


async def test_a_sound_engine_passes_with_every_feature(bench):
    passed = await report(bench, Engine())
    assert (bench.pod.abilities.engine_version, passed.disabled, passed.unreviewed) == ("0.36.0", {}, None)


async def test_a_hook_that_isolation_does_not_need_is_taken_out_with_its_features(bench):
    engine = Engine(missing=[MissingHook("queue", "scopes wait", ("budgets",), "gone")])
    passed = await report(bench, engine, "0.99.0rc1")
    assert (passed.missing_hooks, list(passed.disabled), engine.without) == (
        ("queue",),
        ["budgets"],
        engine.missing,
    )
    assert "refuses /new" in passed.unreviewed
