"""Drives vLLM's real scheduler with many scopes, public prefixes, preemption, aborts, purges and budgets.

With tiers it adds copies that are in flight, expiry, and a disk that is slow, torn and tampered with.
"""

import functools
import itertools
import json
import os
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kvscope_runtime.cache.accounts import PUBLIC
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.contract.bundle import Amount, Budget, TierBudget
from kvscope_runtime.contract.engine import CachePolicy, retired_names
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.engine_core.erasure import Eraser
from kvscope_runtime.vllm_bridge.engine_core.hits import HitCheck
from kvscope_runtime.vllm_bridge.worker.copies import Copies
from tests.support import rig as rigs
from tests.support.checked_rig import BLOCK, BLOCKS, OPENINGS, PREFIXES, CheckedRig, Leak
from tests.support.rig import LAYOUTS, METHODS, NEWER, sequence, stamp
from tests.support.tiering import Tiering

EXAMPLES = int(os.environ.get("KVSCOPE_FUZZ_EXAMPLES", "60"))
EVERY_LAYOUT = bool(os.environ.get("KVSCOPE_FUZZ_MATRIX"))
SCOPES = "abcdef"

# Hypothesis picks the order of events. Their details are uniform, since its own taste is for small values,
# which would seldom fill the pool.
randoms = st.randoms(use_true_random=True)


class Machine(RuleBasedStateMachine):
    def __init__(self, seen, **options):
        super().__init__()
        self.seen = seen
        self.rig = CheckedRig(**options)
        self.cache = self.rig.scheduler.kvscope.cache
        assert not self.cache.disabled
        self.rules = {scope: rigs.rule(scope, "0", Budget()) for scope in SCOPES}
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
                from_tier=random.choice(["", "", "memory", "disk"]) if self.rig.tiering else "",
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

    def writers(self):
        return list(self.rig.bytes_of.values())

    @rule(steps=st.integers(0, 3))
    def erase(self, steps):
        """What the scheduler no longer names is gone."""
        self.rig.control(wire.ERASE)
        self.run(steps)
        named = set(json.loads(self.rig.control(wire.ERASE)))
        self.seen["erasure waited"] += bool(named)
        for writer in self.writers():
            if not writer.warms:
                retired = retired_names(self.policy, writer.scope, writer.generation, writer.adapter_revision)
                assert retired <= named, "not erased"

    @rule(random=randoms)
    def rotate(self, random):
        for scope in random.sample(SCOPES, 2):
            self.rules[scope] = rigs.rule(scope, self.rules[scope].generation + "'", self.rules[scope].budget)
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
            if self.rig.tiering:
                retention = {
                    "offload": TierBudget(guaranteed=amount(), limit=random.choice([None, amount()])),
                    "max_tier": random.choice(["Disk"] * 6 + ["Memory", "Device"]),
                    "max_idle": random.choice([None, None, 20]),
                }
                budget = budget.model_copy(update=retention)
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
        rig.tend()
        assert (rig.control(wire.ERASE), self.writers()) == (b"[]", []), "not erased"


class TierMachine(Machine):
    def __init__(self, seen, **options):
        self.folder = tempfile.TemporaryDirectory()
        width = len(options.get("layout", "1"))
        self.tiering = Tiering(memory=40 * width, disk=60 * width, folder=Path(self.folder.name))
        super().__init__(seen, tiering=self.tiering, **options)
        self.tiers = self.rig.scheduler.kvscope.tiers

    def writers(self):
        self.tiering.settle()
        return [*super().writers(), *self.tiering.in_memory(1).values()]

    @rule(pace=st.sampled_from([None, None, None, 0, 1, 3]))
    def change_the_disks_pace(self, pace):
        self.tiering.pace = pace

    @rule(random=randoms)
    def come_back(self, random):
        """Earlier prompts again, one at a time, after the copies have caught up."""
        self.tiering.work()
        self.rig.control(wire.STATS)
        for request in random.sample(self.requests, min(len(self.requests), 4)):
            scope = self.rig.stamps[request.request_id].scope
            tier = random.choice(["", "memory", "disk"])
            who = stamp(scope, generation=self.rules[scope].generation, from_tier=tier)
            self.add(who, [*request.all_token_ids[:36], 6])
            self.run(random.randint(0, 8))

    @rule(random=randoms)
    def tamper(self, random):
        scope, tokens = random.choice(SCOPES), [random.randint(10, 99)] * 22
        who = stamp(scope, generation=self.rules[scope].generation, from_tier="disk")
        self.add(who, tokens)
        self.rig.tend(tick=0.1 * (self.tiering.pace == 0))  # Only time ends a wait for a disk that hangs.
        files = self.tiering.files()
        for path in random.sample(files, len(files) // 4):
            other = random.choice(files)
            if random.random() < 0.2:
                path.unlink()
            elif other.exists():
                path.write_bytes(other.read_bytes()[: random.choice([None, None, 30, 0])])
        self.add(who, tokens)
        self.come_back(random)

    @invariant()
    def accounts_balance(self):
        super().accounts_balance()
        tier, idle = self.tiers.memory, Counter()
        listed = {slot for run in tier.pool.runs() for slot in run.blocks}
        assert listed == set(tier._slots.values()) and len(listed) == len(tier._slots)
        for slot in listed:
            owner = tier.holders[slot][-1]
            assert tier.admits(owner), "not purged"
            idle[owner.scope] += 1
        reading = Counter()
        for read in self.tiers._reads.reads.values():
            reading[read.job.stamp.scope] += len(read.parcels)
        assert idle == Counter({scope: account.idle for scope, account in tier.accounts.items()})
        assert reading == Counter({scope: account.running for scope, account in tier.accounts.items()})
        assert len(set(tier.pool.empty) - listed) == tier.size - len(listed) - reading.total()
        assert all(account.excess <= 0 or not account.idle for account in tier.accounts.values())

    @invariant()
    def the_disk_keeps_its_bounds(self):
        shelves = self.tiers.files.shelves
        assert len({(path.parent, path.stem) for path in self.tiering.files()}) <= shelves.blocks
        held = Counter()
        for shelf in shelves._shelves.values():
            held[shelf.tag] += len(shelf.used)
        assert held == shelves.held

    def teardown(self):
        self.tiering.pace = None
        self.seen.update(self.rig.tend().tiers["disk"].failures)
        super().teardown()
        assert not self.tiering.files(), "not erased"
        assert len(self.tiers.memory.pool.empty) == self.tiers.memory.size
        for outcome in self.rig.outcomes.values():
            self.seen.update({"memory hit": outcome.memory_tokens, "disk hit": outcome.disk_tokens})
            assert outcome.memory_tokens + outcome.disk_tokens <= outcome.matched_tokens
        self.folder.cleanup()


def fuzz(*, machine=Machine, examples=EXAMPLES, shrink=True, **options):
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
    run_state_machine_as_test(functools.partial(machine, seen, **options), settings=chosen)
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


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_the_same_holds_in_every_tier_with_transfers_in_flight(asynchronous):
    seen = fuzz(machine=TierMachine, examples=EXAMPLES // 3, shrink=False, asynchronous=asynchronous)
    assert seen >= {"memory hit", "disk hit", "public hit", "preempted", "expired", "invalid", "slow"}


@pytest.mark.parametrize(("layout", "method", "asynchronous"), engines())
def test_the_same_holds_in_every_tier_for_every_layout(layout, method, asynchronous):
    if not NEWER and method in ("eagle", "mtp") and "chunk" in str(LAYOUTS[layout]):
        pytest.skip("0.32 turns its hybrid manager off for these")
    options = {"asynchronous": asynchronous, "method": method, **LAYOUTS[layout]}
    assert "private hit" in fuzz(machine=TierMachine, examples=EXAMPLES // 20, shrink=False, **options)


def test_it_finds_the_wrong_state_when_a_store_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(Copies, "_wait", lambda self, blocks=(), slots=(): slots and self._mover.settle())
    monkeypatch.setattr(TierMachine, "teardown", lambda self: None)
    with pytest.raises((AssertionError, KeyError)):
        fuzz(machine=TierMachine, shrink=False)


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
