"""The cache's promises, one at a time, on vLLM's real scheduler."""

import functools
from dataclasses import replace

import pytest
import torch
import vllm
from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import FreeKVCacheBlockQueue
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from kvscope_runtime.contract.bundle import Amount, Budget
from kvscope_runtime.contract.engine import PublicTokens
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.compat.patches import DoesNotFit
from kvscope_runtime.vllm_bridge.engine_core import fit
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from tests.support.rig import Rig, policy, stamp

A, B = stamp("a"), stamp("b")
HYBRID = ("full", "window")


def text(seed, length=33):
    """With the default length, 8 blocks and one token."""
    return [1000 * seed + position for position in range(length)]


def blocks(count):
    return Amount(tokens=4 * count)


SYSTEM = PublicTokens("system", tuple(text(99, 16)))


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def build(request):
    return functools.partial(Rig, asynchronous=request.param)


@pytest.fixture
def rig(build):
    rig = build()
    rig.configure(policy("a", "b"))
    return rig


def flood(rig, who=B, *, count=20, together=False, first=100, **options):
    ids = []
    for seed in range(first, first + count):
        ids.append(rig.add(who, text(seed), **options))
        if not together:
            rig.drain()
    return ids


def test_it_is_asynchronous_only_where_vllm_would_be():
    assert isinstance(Rig(asynchronous=True).scheduler, AsyncScheduler)
    assert not isinstance(Rig().scheduler, AsyncScheduler)


def test_a_version_that_has_moved_a_hook_that_isolation_needs_is_refused(monkeypatch):
    monkeypatch.setattr(KVCacheManager, "get_computed_blocks", lambda self, hashes: None)
    with pytest.raises(DoesNotFit, match=r"the hook `hits`.*get_computed_blocks takes \['hashes'\]"):
        Rig()


@pytest.mark.parametrize(
    ("owner", "name", "off"),
    [
        (FreeKVCacheBlockQueue, "rotate", {"budgets", "publicPrefixes", "adaptiveEviction", "expiry"}),
        (Scheduler, "_preempt_request", {"budgets", "fairQueue"}),
        (
            KVCacheManager,
            "record_prefix_cache_stats",
            {"explanations", "budgets", "fairQueue", "adaptiveEviction"},
        ),
    ],
)
def test_a_version_that_has_moved_any_other_loses_its_features_and_still_isolates(
    monkeypatch, owner, name, off
):
    monkeypatch.setattr(owner, name, lambda self, other, *more: None, raising=False)
    rig = Rig()
    rig.configure(policy("b", budgets={"a": Budget(limit=blocks(2))}))
    disabled = rig.cache_stats().disabled
    assert {feature for feature, why in disabled.items() if name in why} >= off == disabled.keys()
    ids = []
    for who in A, B, A:
        ids.append(rig.add(who, text(1)))
        rig.drain()
    assert [rig.cached_tokens[each] for each in ids] == [0, 0, 32]


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        (None, "diffusion_config", object(), "own diffusion scheduler"),
        (None, "kv_transfer_config", object(), "KV or EC connector"),
    ],
)
def test_a_configuration_that_it_cannot_guard_is_refused(monkeypatch, part, name, value, message):
    config = Rig().scheduler.vllm_config
    monkeypatch.setattr(getattr(config, part) if part else config, name, value)
    with pytest.raises(DoesNotFit, match=message):
        Rig(connector=config.kv_transfer_config)


@pytest.mark.parametrize("layout", [("full",), HYBRID])
def test_a_hit_on_anothers_blocks_is_a_counted_miss(build, layout):
    rig = build(layout=layout)
    rig.ask(A, text(1))
    assert rig.ask(replace(B, salt=A.salt), text(1)).matched_tokens == 0
    assert rig.ask(A, text(1)).matched_tokens == 32
    assert rig.cache_stats().owner_mismatches == 1


@pytest.mark.parametrize("layout", [("full",), HYBRID])
def test_a_bypass_neither_reads_nor_leaves_anything(build, layout):
    rig, bypass = build(layout=layout), replace(A, bypass=True)
    rig.ask(A, text(1))
    outcome = rig.ask(bypass, text(1))
    assert (outcome.matched_tokens, outcome.reason) == (0, "bypassed")
    rig.ask(bypass, text(2))
    assert rig.ask(A, text(2)).reason == "cold"
    assert rig.ask(A, text(1)).reason == "complete"


@pytest.mark.parametrize(
    "forged",
    [
        {"trace_headers": None},
        {"cache_salt": A.salt},
        {"trace_headers": {wire.STAMP_HEADER: "[1"}},
        {"trace_headers": {wire.STAMP_HEADER: "7"}},
    ],
)
def test_a_request_without_a_whole_stamp_runs_outside_the_cache(rig, forged):
    rig.ask(A, text(1))
    for _ in range(2):
        request_id = rig.add(A, text(1), **forged)
        rig.drain()
        assert (rig.finished[request_id], rig.cached_tokens[request_id]) == ("length", 0)
    assert rig.ask(A, text(1)).matched_tokens == 32


def test_reasons_follow_a_conversation(rig):
    assert rig.ask(A, text(1)).reason == "cold"
    assert rig.ask(A, text(1)).reason == "complete"
    edited = rig.ask(A, text(1, 13) + text(2, 20))
    assert (edited.reason, edited.diverged_at_block, edited.matched_tokens) == ("diverged", 3, 12)
    flood(rig)
    lost = rig.ask(A, text(1, 45))
    assert (lost.reason, lost.eviction_cause, lost.evicted_tokens) == ("evicted", "pressure", 32)


def test_prompt_logprobs_are_explained_as_a_bypass(rig):
    rig.ask(A, text(1))
    outcome = rig.ask(A, text(1), sampling=SamplingParams(max_tokens=1, prompt_logprobs=1))
    assert (outcome.matched_tokens, outcome.reason) == (0, "bypassed")


@pytest.mark.parametrize("layout", [("full",), HYBRID])
def test_a_rotation_purges_and_is_explained_only_to_the_same_caller(build, layout):
    rig = build(layout=layout)
    rig.configure(policy("a"))
    rig.ask(A, text(1))
    rig.ask(A, text(2))
    rig.configure(policy("a", generation="2"))
    assert len(rig.pool.cached_block_hash_to_block) == 0
    assert rig.ask(stamp("a", generation="2", caller="newcomer"), text(2)).reason == "cold"
    assert rig.ask(stamp("a", generation="2"), text(1)).reason == "rotated"
    assert rig.ask(stamp("a", generation="2"), text(1)).reason == "complete"


def test_a_request_in_flight_during_a_purge_leaves_nothing(rig):
    request_id = rig.add(A, text(1), max_tokens=8)
    rig.step()
    rig.configure(policy("b"))
    rig.drain()
    assert rig.finished[request_id] == "length"
    assert len(rig.pool.cached_block_hash_to_block) == 0


def test_a_new_adapter_revision_retires_only_that_adapters_blocks(rig):
    rig.configure(policy("a", adapter_revisions=frozenset({"old"})))
    rig.ask(A, text(1))
    rig.ask(stamp("a", revision="old"), text(1))
    rig.configure(policy("a", adapter_revisions=frozenset({"new"})))
    assert rig.cache_stats().scopes["a"].idle == 8
    assert rig.ask(stamp("a", revision="new"), text(1)).reason == "adapter-changed"
    assert rig.ask(A, text(1)).reason == "complete"


def test_a_stamp_that_overtakes_its_policy_keeps_its_blocks(rig):
    rig.ask(stamp("new"), text(1))
    rig.configure(policy("new"))
    assert rig.ask(stamp("new"), text(1)).reason == "complete"


@pytest.mark.parametrize("eviction", ["LRU", "Adaptive"])
def test_an_outcome_is_the_same_whatever_others_have_cached(build, eviction):
    def outcomes(others_seed):
        rig = build()
        rig.configure(policy("a", "b", eviction=eviction))
        seen = []
        for turn in range(150):
            rig.ask(B, text(others_seed + turn % 7))
            seen.append(rig.ask(A, text(turn * turn % 11)))
        return seen

    overlapping = outcomes(0)
    assert overlapping == outcomes(500)
    assert {"cold", "complete", "evicted"} <= {outcome.reason for outcome in overlapping}


@pytest.mark.parametrize("eviction", ["LRU", "Adaptive"])
def test_a_guarantee_outlasts_a_flood(rig, eviction):
    rig.configure(policy("b", budgets={"a": Budget(guaranteed=blocks(8))}, eviction=eviction))
    rig.ask(A, text(1))
    flood(rig, count=100)
    assert rig.ask(A, text(1)).matched_tokens == 32


@pytest.mark.parametrize("guaranteed", [8, 12, 40])
def test_a_guarantee_holds_against_concurrent_requests_of_scopes_without_a_limit(rig, guaranteed):
    rig.configure(policy("b", "c", budgets={"a": Budget(guaranteed=blocks(guaranteed))}))
    prompts = [text(seed) for seed in range(max(guaranteed // 9, 1))]
    for prompt in prompts:
        rig.ask(A, prompt)
    ids = [
        *flood(rig, count=32, together=True, max_tokens=40),
        *flood(rig, stamp("c"), count=32, together=True),
    ]
    for _ in range(30):
        rig.step()
    during = rig.add(A, prompts[0])
    rig.drain()
    assert {rig.finished[request_id] for request_id in ids} == {"length"}
    assert rig.outcomes[during].matched_tokens == 32
    assert [rig.ask(A, prompt).matched_tokens for prompt in prompts] == [32] * len(prompts)
    assert rig.cache_stats().scopes["a"].breached == 0


def test_a_request_that_does_not_fit_beside_the_guarantees_runs_alone_and_the_breach_is_counted(rig):
    rig.configure(policy("b", budgets={"a": Budget(guaranteed=blocks(56))}))
    for seed in range(7):
        rig.ask(A, text(seed))
    assert rig.ask(B, text(9, 60)).reason == "cold"
    outcome = rig.ask(A, text(0))
    assert (outcome.reason, outcome.eviction_cause) == ("evicted", "breach")
    assert rig.cache_stats().scopes["a"].breached >= outcome.evicted_tokens // 4 > 0


def test_scopes_whose_guarantees_fill_the_pool_still_run_side_by_side(rig):
    rig.configure(policy(budgets=dict.fromkeys("ab", Budget(guaranteed=Amount(share=0.5)))))
    flood(rig, A, count=4)
    flood(rig, B, count=4)
    for who in A, B:
        flood(rig, who, count=2, together=True, first=200, max_tokens=8)
    rig.step()
    assert len(rig.scheduler.running) == 4


def test_a_limit_keeps_a_concurrent_flood_off_a_guarantee_that_fills_the_rest(rig):
    half = Amount(share=0.5)
    rig.configure(policy(budgets={"a": Budget(guaranteed=half), "b": Budget(limit=half)}))
    for seed in range(3):
        rig.ask(A, text(seed, 41))
    ids = flood(rig, count=32, together=True, max_tokens=40)
    rig.drain()
    assert {rig.finished[request_id] for request_id in ids} == {"length"}
    assert [rig.ask(A, text(seed, 41)).matched_tokens for seed in range(3)] == [40] * 3


def test_at_its_limit_a_scope_evicts_its_own(rig):
    rig.configure(policy("b", budgets={"a": Budget(limit=blocks(18))}))
    rig.ask(B, text(9))
    flood(rig, A)
    assert rig.cache_stats().scopes["a"].idle <= 18
    assert rig.ask(A, text(100)).eviction_cause == "limit"
    assert rig.ask(B, text(9)).reason == "complete"


def test_budget_waits_are_not_in_vllms_queue(rig):
    rig.configure(policy("a", budgets={"b": Budget(limit=blocks(2))}))
    ids = flood(rig, count=5, together=True, max_tokens=8)
    other = rig.add(A, text(1))
    for _ in range(3):
        rig.step()
        rig.now += 1
    assert (rig.stats.num_running_reqs, rig.stats.num_waiting_reqs) == (1, 0)
    assert rig.cache_stats().scopes["b"].waiting == 4
    assert rig.finished == {other: "length"}
    rig.drain()
    assert [rig.outcomes[request_id].budget_wait_seconds for request_id in ids] == [0, 3, 3, 3, 3]


def test_requests_are_let_in_by_their_prompts_and_not_their_max_tokens(rig):
    rig.configure(policy(budgets={"b": Budget(limit=blocks(32))}))
    flood(rig, count=3, together=True, max_tokens=60)
    rig.step()
    assert len(rig.scheduler.running) == 3


def test_requests_that_share_a_prompt_are_charged_for_it_once(rig):
    rig.configure(policy(budgets={"a": Budget(limit=blocks(17))}))
    for _ in range(3):
        rig.add(A, text(1), max_tokens=4)
    rig.step()
    rig.step()
    assert len(rig.scheduler.running) == 3


def test_after_max_wait_a_request_is_refused_unrun(rig):
    rig.configure(policy(budgets={"a": Budget(limit=blocks(10), max_wait=5)}))
    first = rig.add(A, text(1), max_tokens=8, ticket=77)
    sibling, late = rig.add(A, text(2), ticket=77, width=0), rig.add(A, text(3))
    rig.step()
    rig.now = 5
    rig.drain()
    assert (rig.outcomes[late].refused, rig.outcomes[late].budget_wait_seconds) == ("max-wait", 5)
    assert rig.finished == {first: "length", sibling: "length", late: "abort"}
    assert rig.ask(A, text(3)).reason == "cold"


def test_ending_everything_includes_what_is_held_back(rig):
    rig.configure(policy(budgets={"b": Budget(limit=blocks(2))}))
    ids = flood(rig, count=3, together=True)
    ended = rig.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    assert {request.request_id for request in ended} == set(ids)
    assert not rig.scheduler.has_unfinished_requests()


def test_budgets_change_live(rig):
    flood(rig, A, count=4)
    rig.configure(policy(budgets={"a": Budget(limit=blocks(8))}))
    assert rig.cache_stats().scopes["a"].idle == 8
    rig.configure(policy("b", budgets={"a": Budget(guaranteed=blocks(8))}))
    flood(rig)
    assert rig.ask(A, text(103)).reason == "complete"
    rig.configure(policy("a", "b"))
    flood(rig)
    assert rig.ask(A, text(103)).reason == "evicted"


def test_overcommitted_guarantees_are_scaled_down(rig):
    rig.configure(policy(budgets=dict.fromkeys("ab", Budget(guaranteed=Amount(share=1)))))
    rig.ask(A, text(1))
    stats = rig.cache_stats()
    assert (stats.guarantee_scale, stats.scopes["a"].guaranteed) == (0.5, 32)


def share(rig, *prefixes, **fields):
    rig.configure(policy("a", "b", public=prefixes, **fields))
    for prefix in prefixes:
        rig.warm(prefix)


def test_a_public_prefix_is_private_until_it_is_pinned(rig):
    prompt = [*SYSTEM.tokens, *text(1, 9)]
    rig.configure(policy("a", "b", "c", public=(SYSTEM,)))
    rig.ask(A, prompt)
    assert rig.ask(B, prompt).matched_tokens == 0
    assert rig.cache_stats().public == {"system": "cold"}
    rig.warm(SYSTEM)
    outcome = rig.ask(stamp("c"), prompt)
    assert (outcome.matched_tokens, outcome.public_tokens, outcome.reason) == (16, 16, "cold")
    assert rig.ask(A, prompt).matched_tokens == 24


@pytest.mark.parametrize("private", [0, 1, 3])
def test_a_hundred_tenants_hold_one_copy_of_a_public_prefix(rig, private):
    share(rig, SYSTEM)
    for tenant in range(100):
        outcome = rig.ask(stamp(f"t{tenant}"), [*SYSTEM.tokens, *text(1, private)])
        assert outcome.public_tokens == (16 if private else 12)
    assert len(rig.pool.cached_block_hash_to_block) == rig.cache_stats().public_blocks == 4


def test_what_follows_an_exactly_public_prompt_is_private(rig):
    share(rig, SYSTEM)
    request = rig.request(A, SYSTEM.tokens, max_tokens=14)
    rig.scheduler.add_request(request)
    rig.drain()
    assert rig.ask(B, request.all_token_ids).matched_tokens == 16
    assert rig.ask(A, request.all_token_ids).matched_tokens == 28
    assert rig.cache_stats().owner_mismatches == 0


def test_only_equal_whole_blocks_of_the_same_adapter_are_public(rig):
    share(rig, SYSTEM, adapter_revisions=frozenset({"x"}))
    flood(rig)
    assert rig.ask(A, [*SYSTEM.tokens[:11], *text(1)]).public_tokens == 8
    assert rig.ask(stamp("a", revision="x"), [*SYSTEM.tokens, 1]).matched_tokens == 0


def test_a_prefix_that_changes_under_one_key_keeps_only_the_blocks_that_are_equal(rig):
    share(rig, SYSTEM)
    edited = replace(SYSTEM, tokens=(*SYSTEM.tokens[:8], *text(1, 8)))
    rig.configure(policy("a", "b", public=(edited,)))
    assert (rig.cache_stats().public, rig.cache_stats().public_blocks) == ({"system": "cold"}, 2)
    assert rig.ask(A, [*SYSTEM.tokens, 1]).public_tokens == 8
    rig.warm(SYSTEM)
    assert rig.ask(A, [*edited.tokens, 1]).public_tokens == 8
    rig.warm(edited)
    assert rig.ask(B, [*edited.tokens, 1]).public_tokens == 16


def test_public_prefixes_stay_inside_their_share(rig):
    others = [PublicTokens(key, tuple(text(1, length))) for key, length in (("long", 52), ("short", 3))]
    share(rig, SYSTEM, *others)
    assert rig.cache_stats().public == {"system": "pinned", "long": "too-large", "short": "too-short"}


def test_pinning_leaves_room_for_the_longest_request(build):
    rig = build(blocks=26)
    share(rig, SYSTEM, public_share=1.0)
    assert rig.cache_stats().public == {"system": "too-large"}
    assert rig.ask(A, text(1, 95)).reason == "cold"


def test_media_and_embeddings_end_the_public_part(rig):
    share(rig, SYSTEM)
    cache, prompt = rig.scheduler.kvscope.cache, [*SYSTEM.tokens, 1]
    image = MultiModalFeatureSpec(None, "image", "one", PlaceholderRange(offset=9, length=4))
    for fields, expected in (
        ({}, 4),
        ({"mm_features": [image]}, 2),
        ({"prompt_embeds": torch.zeros(len(prompt), 8)}, 0),
    ):
        job = Job(rig.request(A, prompt, **fields), cache, caching=True)
        assert len(job.public_path(cache.public)) == expected


def test_a_reset_of_the_prefix_cache_unpins_and_empties(rig):
    share(rig, SYSTEM)
    rig.ask(A, text(1))
    assert rig.scheduler.reset_prefix_cache()
    stats = rig.cache_stats()
    assert (stats.public, stats.scopes) == ({"system": "cold"}, {})


@pytest.mark.parametrize("cause", ["SlidingWindowManager", "num_speculative_blocks"])
def test_a_layout_that_it_cannot_read_loses_its_features_and_stays_isolated(build, monkeypatch, cause):
    monkeypatch.delitem(fit._KINDS, "SlidingWindowManager")
    if cause != "SlidingWindowManager":
        monkeypatch.setitem(fit._KINDS, "SlidingWindowManager", "state")
    rig = build(layout=HYBRID)
    share(rig, SYSTEM)
    disabled = rig.cache_stats().disabled
    assert set(disabled) == {"budgets", "publicPrefixes", "adaptiveEviction", "expiry"}
    assert cause in disabled["budgets"]
    prompt = [*SYSTEM.tokens, *text(1, 9)]
    assert [rig.ask(who, prompt).matched_tokens for who in (A, B, A)] == [0, 0, 24]
    rig.configure(policy("a", generation="2"))
    assert len(rig.pool.cached_block_hash_to_block) == 0


@pytest.mark.parametrize("method", ["eagle", "mtp"])
def test_a_block_that_depends_on_the_next_token_is_public_only_if_that_token_is(build, method):
    rig = build(method=method)
    share(rig, SYSTEM)
    assert rig.cache_stats().public_blocks == 3
    dropped = 4 * (vllm.__version__ < "0.33")  # 0.32 computes the last block of every hit again.
    assert rig.ask(A, [*SYSTEM.tokens, 1]).public_tokens == 12 - dropped
    assert rig.ask(B, [*SYSTEM.tokens[:12], *text(1)]).public_tokens == 8 - dropped


def test_without_prefix_caching_every_request_is_a_bypass(build):
    rig = build(caching=False)
    share(rig, SYSTEM)
    assert [rig.ask(A, text(1)).reason for _ in range(2)] == ["bypassed"] * 2
    assert "publicPrefixes" in rig.cache_stats().disabled
