from pathlib import Path

from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.contract.engine import CacheStats
from kvscope_runtime.gate.sync import public
from kvscope_runtime.gate.sync.adapters import Adapters
from kvscope_runtime.gate.sync.steward import Steward
from kvscope_runtime.gate.sync.store import StoreView

NOWHERE = StoreView(Path("/nonexistent"), Path("/nonexistent"))


class Engine:
    max_model_len, generates, caches_prefixes, ranks = 4096, True, True, 1

    def __init__(self):
        self.warmed, self.public, self.date = [], (), 1

    async def compute(self, tokens, stamp, *, rank):
        self.warmed.append((stamp.warms, tokens[:-1]))

    async def configure(self, policy):
        self.public = policy.public

    async def stats(self):
        states = {each.key: "pinned" if each.key in dict(self.warmed) else "cold" for each in self.public}
        return CacheStats(100, 32, {}, 0, states, 1.0, 0, {})

    async def erase(self):
        return set()

    async def render(self, opening, *, user):
        return [self.date, *opening["messages"][0]["content"].encode(), *user.encode(), 0]


async def test_a_prefix_is_warmed_again_when_the_template_prints_a_new_date(bench, monkeypatch):
    monkeypatch.setattr(public, "RENDER_EVERY", 0)
    engine = Engine()
    bench.apply(public_prefixes=[PublicPrefix(name="p", system="hi")])
    adapters = Adapters(bench.pod, engine, store=NOWHERE, scratch=Path())
    steward = Steward(bench.pod, engine, adapters=adapters)
    for engine.date in (1, 1, 2):
        await steward.prepare()
    assert [tokens for _, tokens in engine.warmed] == [[1, *b"hi"], [2, *b"hi"]]
    assert [each.tokens for each in engine.public] == [(2, *b"hi")]
