from pathlib import Path

from kvscope_runtime.contract.engine import CacheStats
from kvscope_runtime.gate.sync.adapters import Adapters
from kvscope_runtime.gate.sync.cache_sync import CacheSync
from kvscope_runtime.gate.sync.store import StoreView
from tests.support import bundles

DIGEST = "sha256:" + "1" * 64


class Engine:
    async def configure(self, policy):
        self.revisions = policy.adapter_revisions

    async def stats(self):
        return CacheStats(100, 32, {}, 0, {}, 1.0, 0, {})

    async def erase(self):
        return set()

    async def settle(self):
        pass


async def test_the_scheduler_hears_of_a_revision_with_its_bundle_and_so_before_its_first_request(
    bench, tmp_path
):
    engine = Engine()
    adapters = Adapters(bench.pod, engine, store=StoreView(tmp_path, tmp_path), scratch=Path())
    sync = CacheSync(bench.pod, engine, adapters=adapters)
    bench.apply(adapters=[bundles.adapter("tuned", DIGEST)])
    await sync.reconcile()
    assert (engine.revisions, adapters.loaded) == ({DIGEST}, set())
    bench.apply()
    await sync.reconcile()
    assert not engine.revisions
