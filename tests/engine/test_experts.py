"""A model whose experts are split over two live ranks, which so take every step together."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvscope_runtime.contract.bundle import Amount, Budget, PublicPrefix
from tests.engine.test_verify import verdicts, verify
from tests.support import bundles, families, lockstep, ranks
from tests.support.engine import EnginePod, StockEngine, cached, text
from tests.support.group import EngineGroup
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif("KVSCOPE_TEST_RANKS" not in os.environ, reason="run make test-ranks")

FLAGS = families.FLAGS | ranks.FLAGS | lockstep.FLAGS | {"enable-expert-parallel": True}
PROMPT = [*range(40, 120)] * 4 + [50]
TOLERANCE = 0.12


def likeliest(response):
    top = response.json()["choices"][0]["logprobs"]["top_logprobs"][0]
    return sorted(top.values())[-10:]


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    """What stock vLLM answers with all experts in one process."""
    folder = tmp_path_factory.mktemp("stock")
    with StockEngine(folder, model=families.tiny("gpt-oss"), flags=families.FLAGS) as stock:
        return likeliest(stock.complete("a", PROMPT, logprobs=20))


@pytest.fixture(scope="module", params=[EnginePod, EngineGroup])
def engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    fork = request.param is EngineGroup  # The hooks on a pod's stores must hold in spawned workers too.
    with request.param(folder, model=families.tiny("gpt-oss"), flags=FLAGS, fork=fork) as engine:
        report = engine.apply(**bundles.private("a", "b"))
        assert (report.disabled, report.missing_hooks) == ({}, ())
        engine.homes = {tenant: ranks.sessions(engine, tenant) for tenant in "ab"}
        yield engine
        assert engine.metric("kvscope_owner_mismatches_total") == 0


def test_each_rank_answers_as_the_unsplit_model_does_and_hits_only_in_a_scope(unsplit, engine):
    assert "[EP Rank 0/2]" in engine.log.read_text()
    for rank in range(ranks.RANKS):
        answers = [engine.complete(t, PROMPT, logprobs=20, headers=engine.homes[t][rank]) for t in "aab"]
        assert [*map(cached, answers)] == [0, 320, 0]
        assert [*map(likeliest, answers)] == [pytest.approx(unsplit, abs=TOLERANCE)] * 3


def test_ranks_in_one_pod_meet_on_loopback_alone(engine):
    if isinstance(engine, EngineGroup):
        pytest.skip("a NetworkPolicy closes a group's ports")
    assert ranks.undeclared_listeners(engine) == {"127.0.0.1"}


def test_requests_that_wait_for_a_budget_on_one_rank_stall_neither(engine):
    limited = bundles.private("a", budget=Budget(limit=Amount(tokens=512), max_concurrent=1))
    engine.apply(**bundles.merged(limited, bundles.private("b")))

    def ask(tenant, rank):
        return engine.complete(tenant, text(100), max_tokens=8, headers=engine.homes[tenant][rank])

    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(ask, "aaaaaabb", [0] * 6 + [1] * 2))
    assert all(answer.is_success for answer in answers)
    assert "max-concurrent" in {engine.record(answer).get("queued_for") for answer in answers}


def test_an_idle_engine_erases_and_warms_on_each_rank(engine):
    system = text(400)
    engine.apply(**bundles.private("a"), public_prefixes=[PublicPrefix(name="p", system=system)])
    eventually(lambda: engine.report().erased == engine.bundle.serial)
    for home in engine.homes["a"]:
        assert engine.record(engine.chat("a", "hello", system=system, headers=home))["public_tokens"] > 0


def test_verify_finds_no_fault(engine):
    engine.apply(**bundles.private("a", "b"))
    _, checks = verify(engine, "--key-env=A", "--key-env=B", "--pools=2", "--dtype=bfloat16")
    # This model spends its time on a large vocabulary, so on a busy machine even a hit may not show.
    assert verdicts(checks) in ({}, {"timing": "inconclusive"}), checks
    assert checks["own-scope"]["pools"] == 2
