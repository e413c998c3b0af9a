"""Drives vLLM's real scheduler with many scopes, public prefixes, preemption, aborts, purges and budgets.

The pretend model writes into each block what it computed and for whom, and checks every block that a request
reads. So a leak is found without the help of kvscope's own record of owners. It also knows
whose bytes are in each block until the block is zeroed.
"""

import functools
import json
import os
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kvscope_runtime.cache.accounts import PUBLIC
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.contract.bundle import Amount, Budget
from kvscope_runtime.contract.engine import CachePolicy, PublicTokens, ScopeRule, retired_names
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.engine_core.erasure import Eraser
from kvscope_runtime.vllm_bridge.engine_core.hits import HitCheck
from tests.support.rig import Rig, sequence, stamp

EXAMPLES = int(os.environ.get("KVSCOPE_FUZZ_EXAMPLES", "60"))
BLOCK, BLOCKS = 4, 28
STEP = {"batch_tokens": 24, "max_requests": 8}
"""Small, so that prompts are cut into chunks and seats run out."""
SCOPES = "abcdef"
OPENINGS = [(7,) * 8, (7,) * 8 + (8,) * 5, (9,) * 4, ()]
PREFIXES = [
    PublicTokens(f"{index}{revision}", tokens, revision)
    for index, tokens in enumerate(OPENINGS[:3])
    for revision in ("", "x")
]

# Hypothesis picks the order of events. Their details are uniform, since its own taste is for small values,
# which would seldom fill the pool.
randoms = st.randoms(use_true_random=True)


class Leak(AssertionError):
    pass


class CheckedRig(Rig):
    def __init__(self, **options):
        # The longest request must fit, as vLLM itself checks at its start.
        self.blocks = BLOCKS + 6 * ("layout" in options)
        super().__init__(
            blocks=self.blocks, block_size=BLOCK, max_model_len=64, adapters=True, **STEP | options
        )
        self.stamps, self.written, self.bytes_of = {}, {}, {}
        self.attention_groups = 1 if "mamba" in options.get("layout", ()) else 2

    def add(self, stamp, tokens, **options):
        request_id = super().add(stamp, tokens, **options)
        self.stamps[request_id] = stamp
        return request_id

    def execute(self, plan):
        for block in getattr(plan, wire.BLOCKS_TO_ZERO, ()):
            self.written.pop(block, None)
            self.bytes_of.pop(block, None)
        for request_id, count in plan.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            end = request.num_computed_tokens
            tokens = sequence(request, end)
            for table in self.scheduler.kv_cache_manager.get_block_ids(request_id):
                for block in table[(end - count) // BLOCK :]:
                    if block:
                        self.leave_bytes(block, self.stamps[request_id])
            # A Mamba layer's blocks hold states and not tokens, and are left to the owner check.
            for table in self.scheduler.kv_cache_manager.get_block_ids(request_id)[: self.attention_groups]:
                for index, block in enumerate(table[: -(-end // BLOCK)]):
                    state = tuple(tokens[: BLOCK * (index + 1)])
                    if BLOCK * (index + 1) > end - count:
                        assert block not in self.scheduler.kvscope.cache.public.pinned()
                        self.written[block] = (state, request_id)
                    elif block:
                        self.read(block, state, request_id)
        return super().execute(plan)

    def leave_bytes(self, block, writer):
        if (before := self.bytes_of.setdefault(block, writer)) != writer:
            raise Leak(f"{writer} computed over what {before} had left")

    def read(self, block, state, reader_id):
        found, writer_id = self.written[block]
        reader, writer = self.stamps[reader_id], self.stamps[writer_id]
        assert (found, writer.adapter_revision) == (state, reader.adapter_revision), "wrong state"
        if writer_id == reader_id:
            return
        declared = writer.warms and any(prefix.tokens[: len(state)] == state for prefix in PREFIXES)
        if reader.bypass or writer.bypass or not (declared or reader == writer):
            raise Leak(f"{reader} read what {writer} wrote")


class Machine(RuleBasedStateMachine):
    def __init__(self, seen, **options):
        super().__init__()
        self.seen = seen
        self.rig = CheckedRig(**options)
        self.cache = self.rig.scheduler.kvscope.cache
        self.managed = "budgets" not in self.cache.disabled
        self.rules = dict.fromkeys(SCOPES, ScopeRule("0", Budget()))
        self.policy = CachePolicy(self.rules, frozenset("x"), public_share=0.3)
        self.requests = []

    def apply(self, **changes):
        self.policy = replace(self.policy, **changes)
        self.rig.configure(self.policy)
        for block in self.rig.pool.blocks:
            if block.block_hash is not None and not block.ref_cnt:
                writer = self.cache.owners[block.block_id]
                assert writer.generation == self.rules[writer.scope].generation, "not purged"
                assert writer.adapter_revision in {"", *self.policy.adapter_revisions}, "not purged"

    @initialize(eviction=st.sampled_from(["LRU", "Adaptive"]), random=randoms)
    def start(self, eviction, random):
        # As if it had learnt that kinds differ, so that adaptive eviction leaves LRU order at once.
        forecast = self.cache.history.forecast
        forecast.at_least = forecast.at_most = [
            [1 + kind % 3] * len(row) for kind, row in enumerate(forecast.at_most)
        ]
        self.change_budgets(random)
        self.apply(eviction=eviction, public=tuple(PREFIXES[:3]))
        self.rig.warm(PREFIXES[0])

    @rule(random=randoms)
    def send(self, random):
        opening, crowd = random.choice(OPENINGS), random.sample(SCOPES, random.choice([1, 2, 6]))
        for _ in range(random.randint(1, 10)):
            scope = random.choice(crowd)
            who = stamp(
                scope,
                generation=self.rules[scope].generation,
                revision=random.choice(["", "", "", *self.policy.adapter_revisions]),
                bypass=random.random() < 0.1,
            )
            tokens = [*opening, *[random.choice([1, 2])] * random.choice([0, 0, 2, 4, 9, 21])] or [3]
            if self.requests and random.random() < 0.3:
                tokens = [*random.choice(self.requests).all_token_ids[:36], 5]  # Anyone's next turn.
            self.add(who, tokens, max_tokens=random.choice([1, 6, 24]))
        self.run(random.randint(0, 30))

    @rule(random=randoms)
    def send_one_prompt_from_every_scope(self, random):
        """They generate the same tokens, and those that are preempted look them up."""
        tokens = random.choice(OPENINGS[:3])
        for scope, scope_rule in self.rules.items():
            self.add(stamp(scope, generation=scope_rule.generation), tokens, max_tokens=32)
        self.run(random.randint(0, 60))

    def add(self, who, tokens, **options):
        request_id = self.rig.add(who, tokens, **options)
        self.requests.append(self.rig.scheduler.kvscope.jobs[request_id].request)

    @rule(steps=st.integers(1, 40))
    def run(self, steps):
        for _ in range(steps):
            self.rig.now += 1
            self.rig.step()
            self.accounts_balance()
            for account in self.cache.accounts.values():
                assert account.excess <= 0 or len(account.active) == 1, "over its limit"

    @rule(index=st.integers(0, 99))
    def abort(self, index):
        if live := list(self.rig.scheduler.kvscope.jobs):
            self.rig.abort(live[index % len(live)])

    @rule(random=randoms)
    def overflow(self, random):
        rig = self.rig
        running = [each.request_id for each in rig.scheduler.running]
        if not (adapted := [each for each in running if rig.stamps[each].adapter_revision]):
            return
        rig.overflowing.add(victim := random.choice(adapted))
        for _ in range(3):
            held = rig.scheduler.kv_cache_manager.get_block_ids(victim)
            rig.step()
            if rig.finished.get(victim) == "error":
                self.seen["overflow"] += 1
                for block in (rig.pool.blocks[block] for table in held for block in table):
                    owner = self.cache.owners[block.block_id]
                    assert block.block_hash is None or block.ref_cnt or owner is PUBLIC, "poison is listed"
                return

    @rule(steps=st.integers(0, 3))
    def erase(self, steps):
        """What the scheduler no longer names is gone."""
        self.rig.control(wire.ERASE)
        self.run(steps)
        named = set(json.loads(self.rig.control(wire.ERASE)))
        self.seen["erasure waited"] += bool(named)
        for writer in self.rig.bytes_of.values():
            if not writer.warms:
                retired = retired_names(self.policy, writer.scope, writer.generation, writer.adapter_revision)
                assert retired <= named, "not erased"

    @rule(random=randoms)
    def rotate(self, random):
        for scope in random.sample(SCOPES, 2):
            self.rules[scope] = replace(self.rules[scope], generation=self.rules[scope].generation + "'")
        self.apply()
        self.send(random)

    @rule(random=randoms)
    def change_budgets(self, random):
        def amount():
            return random.choice([None, Amount(tokens=BLOCK * random.randint(1, BLOCKS // 2))])

        for scope in random.sample(SCOPES, 4):
            budget = Budget(
                guaranteed=amount(),
                limit=amount(),
                max_wait=random.choice([None, None, 0, 9]),
                weight=random.choice([1, 1, 5]),
                max_concurrent=random.choice([None, None, 1, 3]),
                max_queued=random.choice([None, None, None, 0, 4]),
            )
            self.rules[scope] = replace(self.rules[scope], budget=budget)
        self.apply()

    @rule(revisions=st.frozensets(st.sampled_from("xy")))
    def change_adapters(self, revisions):
        self.apply(adapter_revisions=revisions)

    @rule(
        prefixes=st.lists(st.sampled_from(PREFIXES), unique=True), warmed=st.lists(st.sampled_from(PREFIXES))
    )
    def change_prefixes(self, prefixes, warmed):
        self.apply(public=tuple(prefixes))
        for prefix in (*prefixes[1:], *warmed[:2]):
            self.rig.add(stamp("", revision=prefix.adapter_revision, warms=prefix.key), [*prefix.tokens, 1])

    @invariant()
    def accounts_balance(self):
        if not self.managed:
            return
        running, idle = Counter(), Counter()
        empty = set(self.cache.pool.empty)
        for block in self.rig.pool.blocks[1:]:
            owner = self.cache.owners[block.block_id]
            assert (block.block_id in empty) == (not block.ref_cnt and block.block_hash is None)
            if block.block_id not in empty and not (owner is PUBLIC and block.ref_cnt):
                (running if block.ref_cnt else idle)[owner.scope] += 1
        accounts = self.cache.accounts
        assert running == Counter({scope: account.running for scope, account in accounts.items()})
        assert idle == Counter({scope: account.idle for scope, account in accounts.items()})
        assert sum(len(run.blocks) for run in self.cache.pool.runs()) == idle.total()
        assert self.rig.pool.get_num_free_blocks() == len(self.cache.pool.empty) + idle.total()
        covered = [max(min(each.idle, each.guaranteed - each.running), 0) for each in accounts.values()]
        assert self.cache.pool.protected == sum(covered)
        assert len(self.cache.public.pinned()) <= 0.3 * BLOCKS
        for account in accounts.values():
            assert account.excess <= 0 or not account.idle

    def teardown(self):
        rig = self.rig
        rig.drain()
        assert rig.finished.keys() == rig.stamps.keys()
        assert not rig.scheduler.kvscope.jobs
        assert not rig.scheduler.kvscope.unreported
        assert not (rig.scheduler.waiting or rig.scheduler.kvscope.admission.busy)
        assert not any(each.unstarted or each.refusable for each in self.cache.accounts.values())
        assert self.cache.owner_mismatches == 0
        self.accounts_balance()
        for request in self.requests:
            outcome = rig.outcomes.get(request.request_id)
            if rig.finished[request.request_id] == "error":
                assert request.request_id in rig.overflowing
            elif rig.finished[request.request_id] != "abort":
                assert outcome.matched_tokens == rig.cached_tokens[request.request_id]
                assert list(request.all_token_ids) == sequence(
                    request, request.num_prompt_tokens + request.max_tokens
                )
            self.seen["preempted"] += request.num_preemptions
            if outcome:
                self.seen[outcome.reason] += 1
                self.seen["public hit"] += outcome.public_tokens > 0
                self.seen["private hit"] += outcome.matched_tokens > outcome.public_tokens
                self.seen[outcome.refused] += 1
                self.seen[outcome.queued_for] += 1
                self.seen[outcome.eviction_cause] += 1
        rig.configure(CachePolicy({}))
        assert rig.pool.get_num_free_blocks() == rig.blocks, "a block leaked"
        assert len(rig.pool.cached_block_hash_to_block) == 0
        assert not self.cache.accounts
        rig.control(wire.ERASE)
        rig.drain()
        assert (rig.control(wire.ERASE), rig.bytes_of) == (b"[]", {}), "not erased"


def fuzz(*, examples=EXAMPLES, shrink=True, **options):
    seen = Counter()
    chosen = settings(
        max_examples=examples,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
    )
    run_state_machine_as_test(functools.partial(Machine, seen, **options), settings=chosen)
    return {name for name, count in seen.items() if count}


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_no_hit_crosses_a_scope_no_block_leaks_and_every_request_ends(asynchronous):
    assert fuzz(asynchronous=asynchronous) >= {
        *("public hit", "private hit", "preempted", "pressure", "limit"),
        *("max-wait", "max-queued", "max-concurrent", "engine-full"),
        *("complete", "cold", "diverged", "evicted", "rotated", "bypassed"),
        *("overflow", "erasure waited"),
    }


@pytest.mark.parametrize("layers", ["window", "mamba"])
def test_the_same_holds_for_a_hybrid_layout(layers):
    assert fuzz(examples=EXAMPLES // 4, asynchronous=True, layout=("full", layers)) >= {
        "private hit",
        "preempted",
    }


def test_it_finds_the_leak_when_the_exactly_k_protection_is_removed(monkeypatch):
    def overwrite_for_good(self, public, request, *args, **kwargs):
        request.block_hashes[: len(public)] = [node.hash for node in public]
        return self._stock_lookup(request, *args, **kwargs)

    monkeypatch.setattr(HitCheck, "_lookup_with", overwrite_for_good)
    # The owner check would turn the leak into a counted miss.
    monkeypatch.setattr(ScopedCache, "owns", lambda *_: True)
    monkeypatch.setattr(Machine, "teardown", lambda self: None)
    with pytest.raises(Leak, match="read what"):
        fuzz(examples=500, shrink=False)


def test_it_finds_the_leftovers_when_no_block_is_zeroed(monkeypatch):
    monkeypatch.setattr(Eraser, "after_step", lambda self, _: self.due.clear())
    monkeypatch.setitem(globals(), "retired_names", lambda *_: set())
    monkeypatch.setattr(Machine, "teardown", lambda self: None)
    with pytest.raises(Leak, match="computed over"):
        fuzz(shrink=False)
