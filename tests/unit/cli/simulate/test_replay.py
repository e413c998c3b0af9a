import functools
import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvscope.cli.simulate import replay
from kvscope.cli.simulate.tenants import assign_tenants, salted
from kvscope.cli.simulate.trace import Numbering, Prompt
from tests.support import workloads


def trace(requests):
    numbering = Numbering()
    return salted(
        [Prompt(4 * len(ids) + extra, numbering.chain(ids), tenant) for ids, extra, tenant in requests]
    )


def traces(*, longest, most, extra):
    request = st.tuples(
        st.lists(st.integers(0, 1), min_size=1, max_size=longest), extra, st.sampled_from("ab")
    )
    return st.lists(request, min_size=1, max_size=most).map(trace)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(traces(longest=5, most=40, extra=st.integers(0, 1)), st.integers(1, 16))
def test_lru_without_budgets_is_stock_vllm_and_nothing_beats_the_optimum(prompts, blocks):
    size = {"blocks": blocks, "block_size": 4}
    stock = replay.stock(prompts, **size)
    assert replay.kvscope(prompts, eviction="LRU", **size) == stock
    assert sum(replay.optimal(prompts, **size)) >= sum(stock)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(traces(longest=2, most=9, extra=st.just(1)), st.integers(3, 5))
def test_the_optimum_equals_an_exhaustive_search(prompts, blocks):
    @functools.cache
    def best(index, cached):
        if index == len(prompts):
            return 0
        own = prompts[index].blocks
        others = cached - set(own)
        kept = itertools.combinations(others, min(len(others), blocks - len(own) - 1))
        hits = len(list(itertools.takewhile(cached.__contains__, own)))
        return hits + max(best(index + 1, frozenset((*some, *own))) for some in kept)

    assert sum(replay.optimal(prompts, blocks=blocks, block_size=4)) == best(0, frozenset())


@settings(derandomize=True, deadline=None, max_examples=100)
@given(traces(longest=5, most=40, extra=st.just(1)), st.integers(1, 8), st.integers(1, 16))
def test_a_tier_loses_nothing_and_beats_no_optimum(prompts, blocks, offload):
    size = {"blocks": blocks, "block_size": 4}
    alone, best = sum(replay.stock(prompts, **size)), sum(replay.optimal(prompts, offload=offload, **size))
    assert alone <= sum(replay.stock(prompts, offload=offload, **size)) <= best
    assert alone <= sum(replay.kvscope(prompts, offload=offload, eviction="LRU", **size)) <= best
    assert replay.kvscope(prompts, offload=999, **size) == replay.optimal(prompts, offload=999, **size)


def test_a_conversation_stays_with_one_tenant():
    numbering = Numbering()
    chains = ["Sa", "Sb", "Sc", "Sax", "Say", "Sbx", "T", "Tx"]
    prompts = assign_tenants([Prompt(99, numbering.chain(chain)) for chain in chains], 3)
    assert [prompt.tenant[-1] for prompt in prompts] == list("12311211")


def test_questions_on_a_rare_document_stay_with_one_tenant():
    numbering = Numbering()
    chains = ["Da", "Db", "Dc", *([number] for number in range(400))]
    prompts = assign_tenants([Prompt(99, numbering.chain(chain)) for chain in chains], 3)
    assert [prompt.tenant[-1] for prompt in prompts[:5]] == list("11123")


@pytest.mark.parametrize(
    ("name", "blocks", "at_least"),
    [
        ("shifting", 1000, 0.98),
        ("uniform", 2000, 0.98),
        ("drifting", 500, 0.98),
        ("surging", 500, 0.98),
        ("twice", 500, 1.1),
        ("popular", 500, 1.2),
    ],
)
def test_adaptive_eviction_gains_where_it_can_and_loses_nothing_where_it_cannot(name, blocks, at_least):
    prompts = salted(workloads.prompts(name, count=3000))
    size = {"blocks": blocks, "block_size": workloads.BLOCK_SIZE}
    assert sum(replay.kvscope(prompts, **size)) >= at_least * sum(replay.stock(prompts, **size)) > 0


@pytest.mark.parametrize("name", ["tools", "rewriting"])
def test_adaptive_eviction_gains_on_agents_and_more_when_it_sees_their_tool_calls(name):
    prompts = salted(workloads.prompts(name, count=2500))
    size = {"blocks": 500, "block_size": workloads.BLOCK_SIZE}
    stock, ours = (sum(cache(prompts, **size)) for cache in (replay.stock, replay.kvscope))
    blind = sum(replay.kvscope([replace(one, calls_tool=False) for one in prompts], **size))
    assert ours >= 1.2 * stock > 0
    assert ours >= 1.1 * blind >= 1.1 * 0.98 * stock


def test_adaptive_eviction_keeps_part_of_a_loop_that_defeats_lru():
    prompts = salted(workloads.prompts("looping", count=3000))
    size = {"blocks": 3000, "block_size": workloads.BLOCK_SIZE}
    assert sum(replay.stock(prompts, **size)) == 0
    assert sum(replay.kvscope(prompts, **size)) > 0.4 * sum(replay.optimal(prompts, **size))
