from unittest import mock

import pytest

from kvscope_runtime.gate.access.policy import Policy
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync import adapters
from kvscope_runtime.gate.sync.engine import EngineError, Unusable
from kvscope_runtime.gate.sync.store import StoreView
from tests.support import bundles
from tests.support.content import store_content
from tests.support.models import tiny_adapter


@pytest.mark.parametrize(("error", "tries"), [(EngineError, 2), (Unusable, 1)])
async def test_a_revision_that_can_never_load_is_tried_once(tmp_path, monkeypatch, error, tries):
    monkeypatch.setattr(adapters, "RETRY_AFTER", 0.0)
    store, pod = StoreView(tmp_path / "store", tmp_path), PodState(name="chat-0", identity="sha256:0")
    digest = store_content(store.root, tiny_adapter())
    pod.policy.enforce(Policy(bundles.bundle(adapters=[bundles.adapter("support", digest)])))
    engine = mock.Mock(load_adapter=mock.AsyncMock(side_effect=error("why")))
    keeper = adapters.Adapters(pod, engine, store=store, scratch=tmp_path / "scratch")
    for _ in range(2):
        await keeper.reconcile()
    assert (engine.load_adapter.await_count, pod.adapters.progress[digest].message) == (tries, "why")
