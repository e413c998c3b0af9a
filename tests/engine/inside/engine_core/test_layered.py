"""The cache's promises where a hit needs a checkpoint, on vLLM's real scheduler at its real retention."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator

from kvscope_runtime.contract.bundle import Amount, Budget
from kvscope_runtime.contract.engine import PublicTokens
from kvscope_runtime.vllm_bridge.engine_core import shortcut
from tests.support.rig import LAYOUTS, Rig, policy, stamp

A, B = stamp("a"), stamp("b")
REMOVE_SKIPPED = KVCacheCoordinator.remove_skipped_blocks
FAMILIES = ("gpt-oss", "gemma-3", "gemma-4", "llama-4", "qwen-3.5", "inline-states", "every-kind")


def text(seed, length=33):
    return [1000 * seed + position for position in range(length)]


SYSTEM = PublicTokens("system", tuple(text(99, 28)))


@pytest.fixture(params=[(name, bool(index % 2)) for index, name in enumerate(FAMILIES)], ids=str)
def build(request):
    name, asynchronous = request.param
    return functools.partial(Rig, asynchronous=asynchronous, blocks=320, max_model_len=128, **LAYOUTS[name])


@pytest.fixture
def rig(build):
    rig = build()
    rig.configure(policy("a", "b"))
    return rig


def flood(rig, count=64, **options):
    ids = [rig.add(B, text(seed), **options) for seed in range(100, 100 + count)]
    rig.drain()
    assert {rig.finished[each] for each in ids} == {"length"}


def use_up_guesses(rig, who=A):
    rig.scheduler.kvscope.cache.account(who.scope).guesses = 0


@pytest.mark.parametrize("eviction", ["LRU", "Adaptive"])
def test_a_guarantee_of_so_many_tokens_keeps_that_many_usable_through_a_flood(rig, eviction):
    rig.configure(policy("b", budgets={"a": Budget(guaranteed=Amount(tokens=4 * 32))}, eviction=eviction))
    prompts = [text(1), text(2), text(3, 9), text(4, 9)]
    for prompt in prompts:
        rig.ask(A, prompt)
    flood(rig, max_tokens=24)
    assert [rig.ask(A, prompt).matched_tokens for prompt in prompts] == [32, 32, 8, 8]
    rig.configure(policy("a", "b"))
    flood(rig, max_tokens=24)
    lost = rig.ask(A, prompts[0])
    assert (lost.reason, lost.eviction_cause, lost.evicted_tokens) == ("evicted", "pressure", 32)


def test_the_capacity_is_what_fits_whatever_the_prompts(rig):
    stats = rig.cache_stats()
    prompts = [text(seed, 5) for seed in range(stats.blocks - 3)]
    for prompt in prompts:
        rig.ask(A, prompt)
    assert {rig.ask(A, prompt).matched_tokens for prompt in prompts} == {4}
    assert rig.cache_stats().scopes["a"].idle == len(prompts)
    assert stats.most_tokens > stats.blocks * stats.block_size


def test_at_its_limit_a_scope_evicts_its_own(rig):
    rig.configure(policy("b", budgets={"a": Budget(limit=Amount(tokens=64))}))
    rig.ask(B, text(9))
    for seed in range(20):
        rig.add(A, text(seed), max_tokens=12)
    rig.drain()
    assert 0 < rig.cache_stats().scopes["a"].idle <= 16
    assert rig.ask(A, text(19)).reason == "complete"
    assert rig.ask(A, text(0)).eviction_cause == "limit"
    assert rig.ask(B, text(9)).reason == "complete"


def test_a_hundred_tenants_hit_all_of_one_copy_of_a_public_prefix(rig):
    rig.configure(policy("a", public=(SYSTEM,)))
    rig.warm(SYSTEM)
    pinned = len(rig.pool.cached_block_hash_to_block)
    for tenant in range(100):
        assert rig.ask(stamp(f"t{tenant}"), [*SYSTEM.tokens, 1]).public_tokens == 28
    assert rig.ask(A, SYSTEM.tokens).public_tokens == 24
    assert len(rig.pool.cached_block_hash_to_block) == pinned
    prompt = [*SYSTEM.tokens, *text(1, 5)]
    assert [rig.ask(who, prompt).matched_tokens for who in (A, B, A)] == [28, 28, 32]


def test_a_prefix_that_starts_like_a_pinned_one_gets_checkpoints_of_its_own(rig):
    shorter = PublicTokens("shorter", SYSTEM.tokens[:16])
    rig.configure(policy("a", public=(SYSTEM,)))
    rig.warm(SYSTEM)
    rig.configure(policy("a", public=(SYSTEM, shorter)))
    rig.warm(shorter)
    assert set(rig.cache_stats().public.values()) == {"pinned"}
    assert rig.ask(A, [*shorter.tokens, *text(1)]).public_tokens == 16
    assert rig.ask(B, [*SYSTEM.tokens, 1]).public_tokens == 28
    assert rig.cache_stats().owner_mismatches == 0


@pytest.mark.parametrize("opening", [12, 20, 28])
def test_a_scopes_own_opening_hits_on_its_second_use(rig, opening):
    outcomes = [rig.ask(who, text(1, opening) + text(seed, 13)) for seed, who in enumerate((A, A, B), 2)]
    assert [each.matched_tokens for each in outcomes] == [0, opening, 0]
    assert [each.reason for each in outcomes] == ["cold", "diverged", "cold"]


def test_stock_needs_three_uses(build):
    rig = build(stock=True)
    ids = []
    for seed in (2, 3, 4):
        ids.append(rig.add(A, text(1, 20) + text(seed, 29)))
        rig.drain()
    hits = [rig.cached_tokens[each] for each in ids]
    # Chunked layers keep every block.
    assert hits == ([0, 20, 20] if build.keywords["layout"] == ("chunk", "full") else [0, 0, 20])


def test_a_miss_for_want_of_a_checkpoint_is_no_eviction_and_leaves_one_copy():
    rig = Rig(**LAYOUTS["qwen-3.5"])
    use_up_guesses(rig)
    rig.ask(A, text(1, 20) + text(2, 13))
    use_up_guesses(rig)
    second = rig.ask(A, text(1, 20) + text(3, 13))
    assert (second.matched_tokens, second.reason, second.diverged_at_block) == (0, "diverged", 5)
    assert rig.scheduler.kvscope.cache.accounts["a"].idle == 5 + 2 * 3 + 3 * 2
    assert [rig.ask(A, text(1, 20) + text(seed, 13)).matched_tokens for seed in (2, 3, 4)] == [32, 32, 20]


def test_a_scope_whose_openings_never_return_stops_guessing():
    rig = Rig(blocks=512, **LAYOUTS["qwen-3.5"])
    account, grew = rig.scheduler.kvscope.cache.account("a"), []
    for seed in range(10):
        before = account.idle
        rig.ask(A, text(seed))
        grew.append(account.idle - before)
    assert grew == [8 * 3] * 8 + [8 + 2] * 2


def test_an_opening_that_was_evicted_gets_its_checkpoint_back_with_its_chain(rig):
    for seed in (2, 3):
        rig.ask(A, text(1, 20) + text(seed, 13))
    flood(rig)
    use_up_guesses(rig)
    assert rig.ask(A, text(1, 20) + text(2, 21)).reason == "evicted"
    assert rig.ask(A, text(1, 20) + text(4, 13)).matched_tokens == 20


def test_a_checkpoint_outlasts_a_long_answer_in_a_busy_pool(rig):
    rig.add(A, text(1), max_tokens=90)
    for seed in range(100, 180):
        rig.add(B, text(seed))
        rig.step()
    rig.drain()
    assert rig.ask(A, text(1)).matched_tokens == 32


def test_an_edited_last_message_hits_and_older_checkpoints_go_first():
    rig = Rig(blocks=40, max_model_len=128, **LAYOUTS["qwen-3.5"])
    use_up_guesses(rig)
    use_up_guesses(rig, B)
    rig.ask(B, text(9, 17))
    for turn in range(1, 11):
        assert rig.ask(A, text(1, 8 * turn + 1)).matched_tokens == 8 * (turn - 1)
    assert rig.ask(B, text(9, 17)).reason == "complete"
    assert rig.ask(A, text(1, 73) + text(2, 8)).matched_tokens == 72


def test_a_chain_and_its_checkpoint_are_evicted_together():
    rig = Rig(blocks=24, **LAYOUTS["qwen-3.5"])
    use_up_guesses(rig)
    use_up_guesses(rig, B)
    rig.ask(A, text(1))
    rig.ask(B, text(2, 45))
    assert "a" not in rig.cache_stats().scopes
    assert rig.ask(B, text(2, 45)).reason == "complete"


def test_no_store_leaves_no_checkpoint_even_while_it_runs(rig):
    rig.add(replace(A, bypass=True), text(1), max_tokens=40)
    while rig.scheduler.has_requests():
        rig.step()
        assert not any(block.block_hash and not block.ref_cnt for block in rig.pool.blocks)
    rig.drain()
    assert len(rig.pool.cached_block_hash_to_block) == 0
    assert [rig.ask(A, text(1)).matched_tokens for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("method", [None, "ngram", "eagle"])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_shortcut_allocates_and_caches_what_the_long_way_does(monkeypatch, asynchronous, method):
    def steps():
        layout = {"layout": ("mamba", "window", "full"), "block_size": 32, "window": 40, "max_model_len": 256}
        rig, seen = Rig(asynchronous=asynchronous, method=method, **layout), []
        request_id = rig.add(A, text(1, 45), max_tokens=150)
        while request_id not in rig.finished:
            rig.step()
            tables = rig.scheduler.kv_cache_manager.get_block_ids(request_id)
            seen.append(([len(table) for table in tables], len(rig.pool.cached_block_hash_to_block)))
        return seen

    with mock.patch.object(KVCacheCoordinator, "remove_skipped_blocks", autospec=True) as walk:
        walk.side_effect = REMOVE_SKIPPED
        short, walks = steps(), walk.call_count
        monkeypatch.setattr(shortcut, "is_reviewed", lambda _: False)
        assert steps() == short
        assert walk.call_count - walks > 2 * walks
