"""Two data-parallel ranks under the operator, in one pod and in two. Only `make test-ranks` runs them."""

import os

import pytest

from tests.e2e.site import MODEL, new_prompt, serving
from tests.e2e.test_traffic import steady_traffic
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif("KVSCOPE_TEST_RANKS" not in os.environ, reason="run make test-ranks")


@pytest.fixture(scope="module", params=[1, 2], ids=["one-pod", "two-pods"])
def ranks(request, cluster):
    with serving(cluster, "ranks", engine={"dataParallelSize": 2, "nodes": request.param}) as site:
        yield site


def test_verify_finds_both_ranks_and_passes(ranks):
    (target,) = ranks.verify()
    assert {check["verdict"] for check in target["checks"].values()} == {"pass"}
    assert target["checks"]["own-scope"]["pools"] == 2
    assert set(ranks.restarts().values()) == {0}


def test_the_commands_know_ranks(ranks):
    (tenant,), prompt = ranks.admitted(1), new_prompt()
    miss, hit = (ranks.ask(tenant, prompt) for _ in range(2))
    assert (miss.cached, hit.cached) == (0, 256)
    assert "2 ranks in each  8,160 tokens of cache a rank" in ranks.kvscope("status")
    assert "Each rank has its own cache" in ranks.kvscope("explain", miss.request_id)

    def held():
        top = ranks.kvscope("top", "--once", "--direct")
        assert "with 2 ranks of 8,160 tokens" in top
        return " 256 " in next(row for row in top.splitlines() if row.startswith(tenant))

    eventually(held)


def test_streams_run_through_a_roll(ranks):
    (tenant,) = ranks.admitted(1)
    with steady_traffic(ranks, tenant) as (answers, flowing):
        flowing()
        ranks.follow(f"model/{MODEL}", ranks.commit(MODEL))
        ranks.settle(version=2)
        flowing()
    print(f"{len(answers)} streams through a roll, none lost")
