"""Drives vLLM's real scheduler with many scopes, public prefixes, preemption, aborts, purges and budgets.

The pretend model writes into each block what it computed and for whom, and checks every block that a request
reads. So a leak is found without the help of kvscope's own record of owners. It also knows
whose bytes are in each block until the block is zeroed.
"""

import functools
import itertools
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
from tests.support.rig import DRAFTS, LAYOUTS, METHODS, NEWER, Rig, sequence, stamp

EXAMPLES = int(os.environ.get("KVSCOPE_FUZZ_EXAMPLES", "60"))
EVERY_LAYOUT = bool(os.environ.get("KVSCOPE_FUZZ_MATRIX"))
BLOCK, BLOCKS = 4, 28
BEYOND_A_CHAIN = {"full": 0, "fine-full": 48, "window": 20, "fine-window": 40, "chunk": 20, "ring": 4}
BEYOND_A_CHAIN |= {"mamba": 10, "inline-mamba": 10}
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
        self.kinds = options.get("layout", ("full",))
        self.blocks = BLOCKS + sum(BEYOND_A_CHAIN[kind] for kind in self.kinds)
        options = {"block_size": BLOCK, **STEP, **options}
        super().__init__(blocks=self.blocks, max_model_len=64, adapters=True, **options)
        self.stamps, self.written, self.bytes_of, self.resumed = {}, {}, {}, set()
        self.cache = self.scheduler.kvscope.cache

    def add(self, stamp, tokens, **options):
        request_id = super().add(stamp, tokens, **options)
        self.stamps[request_id] = stamp
        return request_id

    def execute(self, plan):
        for block in getattr(plan, wire.BLOCKS_TO_ZERO, ()):
            self.written.pop(block, None)
            self.bytes_of.pop(block, None)
        for copy in plan.kv_cache_block_copies or ():
            self.written[copy.dst_block_id] = self.written[copy.src_block_id]
        for request_id in plan.num_scheduled_tokens:
            request = self.scheduler.requests[request_id]
            start, end, _ = self.span(request, plan)
            tokens = tuple(sequence(request, end + DRAFTS))
            tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
            for number, (group, table) in enumerate(zip(self.cache.layout.groups, tables, strict=True)):
                for block in filter(
                    None, table[0 if group.kind == "scratch" else start // group.block_size :]
                ):
                    self.leave_bytes(block, self.stamps[request_id])
                if group.kind == "state":
                    self.run_states(plan, number, table, request, tokens, start, end)
                elif group.kind != "scratch":
                    self.attend(group, table, request_id, tokens, start, end)
            self.resumed.add((request_id, request.num_preemptions))
        return super().execute(plan)

    def attend(self, group, table, request_id, tokens, start, end):
        size = group.block_size
        for index, block in enumerate(table[: -(-end // size)]):
            if size * index < start and (block or index in group.needs(start, start)):
                self.read(block, tokens, min(size * (index + 1), start), request_id)
            if size * (index + 1) > start:
                self.write(block, tokens[: min(size * (index + 1), end)], request_id)

    def run_states(self, plan, group, table, request, tokens, start, end):
        """A step saves the state at its end. Among drafts, or inline, it also saves one that it passes."""
        request_id, size = request.request_id, self.block_size
        if start and (request_id, request.num_preemptions) not in self.resumed:
            block = table[(start - 1) // size]
            assert len(self.written[block][0]) == start, "wrong state"
            self.read(block, tokens, start, request_id)
        places = {end: table[(end - 1) // size]}
        if start < (edge := (end - 1) // size * size):
            passed = table[edge // size - 1]
            if request_id in plan.scheduled_spec_decode_tokens:
                places[edge] = passed
            elif "inline" in self.kinds[group] and not hasattr(plan, "mamba_prefill_checkpoints"):
                places[self.pool.blocks[passed].block_hash_num_tokens or edge] = passed
        if inline := (getattr(plan, "mamba_prefill_checkpoints", None) or {}).get(group, {}).get(request_id):
            places[start + inline[0]] = inline[1]
            self.leave_bytes(inline[1], self.stamps[request_id])
        for place, block in places.items():
            if block:
                self.write(block, tokens[:place], request_id)

    def write(self, block, state, request_id):
        assert self.cache.owners[block] is not PUBLIC
        self.written[block] = (state, request_id)

    def leave_bytes(self, block, writer):
        if (before := self.bytes_of.setdefault(block, writer)) != writer:
            raise Leak(f"{writer} computed over what {before} had left")

    def read(self, block, tokens, length, reader_id):
        found, writer_id = self.written[block]
        reader, writer = self.stamps[reader_id], self.stamps[writer_id]
        assert found[:length] == tokens[:length], "wrong state"
        assert writer.adapter_revision == reader.adapter_revision, "wrong state"
        if writer_id == reader_id:
            return
        depends_on = tokens[: length + (self._method in ("eagle", "mtp"))]
        declared = writer.warms and any(prefix.tokens[: len(depends_on)] == depends_on for prefix in PREFIXES)
        if reader.bypass or writer.bypass or not (declared or reader == writer):
            raise Leak(f"{reader} read what {writer} wrote")


class Machine(RuleBasedStateMachine):
    def __init__(self, seen, **options):
        super().__init__()
        self.seen = seen
        self.rig = CheckedRig(**options)
        self.cache = self.rig.scheduler.kvscope.cache
        assert not self.cache.disabled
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
        assert self.cache.stats().public[PREFIXES[0].key] != "cold"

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
        assert len(self.cache.public.pinned()) <= 0.3 * self.rig.blocks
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


def engines():
    """Every layout once, with the methods and the schedulers in turn; `make test-layouts` runs every mix."""
    methods = (None, *METHODS)
    if EVERY_LAYOUT:
        return list(itertools.product(LAYOUTS, methods, (False, True)))
    turns = itertools.cycle(itertools.product((True, False), methods[::-1]))
    return [(layout, method, mode) for layout, (mode, method) in zip(LAYOUTS, turns, strict=False)]


@pytest.mark.parametrize(("layout", "method", "asynchronous"), engines())
def test_the_same_holds_for_every_layout_and_speculative_method(layout, method, asynchronous):
    if not NEWER and method in ("eagle", "mtp") and "chunk" in str(LAYOUTS[layout]):
        pytest.skip("0.32 turns its hybrid manager off for these")
    options = {"asynchronous": asynchronous, "method": method, **LAYOUTS[layout]}
    assert fuzz(examples=EXAMPLES // 15, shrink=False, **options) >= {"private hit", "cold"}


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("layout", LAYOUTS if EVERY_LAYOUT else ["full", "gemma-3"])
def test_the_same_holds_with_a_step_in_flight_for_each_pipeline_stage(layout, asynchronous):
    options = {"asynchronous": asynchronous, "stages": 4, **LAYOUTS[layout]}
    assert fuzz(examples=EXAMPLES // 15, shrink=False, **options) >= {"private hit", "cold"}


def test_it_finds_the_leak_when_the_exactly_k_protection_is_removed(monkeypatch):
    def overwrite_for_good(self, public, request, *args, **kwargs):
        request.block_hashes[: len(public)] = [node.hashes[0] for node in public]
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
