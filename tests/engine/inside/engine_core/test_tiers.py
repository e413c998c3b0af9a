"""What the tiers keep and give back, under vLLM's real scheduler. Each read is checked; see `CheckedRig`."""

import json

import pytest

from kvscope_runtime.contract.bundle import Amount, Budget, TierBudget
from kvscope_runtime.contract.features import TIERS
from kvscope_runtime.offload import survey
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.engine_core import disk_reads, tiers
from tests.support.checked_rig import BLOCK, PREFIXES, CheckedRig
from tests.support.rig import LAYOUTS, METHODS, policy, stamp
from tests.support.tiering import Tiering

A, B = stamp("a"), stamp("b")


def prompt(seed, blocks=8):
    return [seed, *range(100, 100 + blocks * BLOCK)]


def served(outcome):
    return outcome.matched_tokens, outcome.memory_tokens, outcome.disk_tokens


def flood(rig, who=B, *, times=20):
    for seed in range(times):
        rig.ask(who, prompt(1000 + seed + rig._count))
        rig.tend()


@pytest.fixture
def start(tmp_path):
    values = []

    def start(*, memory=40, disk=0, version="1", budgets=None, public=(), **options):
        tiering = Tiering(memory=memory, disk=disk, folder=tmp_path, version=version, values=values)
        rig = CheckedRig(tiering=tiering, **options)
        rig.configure(policy("a", "b", budgets=budgets, public=public))
        rig.tend()
        return rig

    return start


@pytest.mark.parametrize(
    ("layout", "method"), [*((each, None) for each in LAYOUTS), *(("gemma-3", m) for m in METHODS)]
)
def test_each_tier_gives_what_the_device_would_have_also_in_another_pod(start, layout, method):
    options = {"memory": 200, "disk": 200, "asynchronous": True, "method": method, **LAYOUTS[layout]}
    rig, tokens = start(**options), prompt(1, 11)
    rig.ask(A, tokens)
    near = rig.ask(A, tokens).matched_tokens // rig.block_size * rig.block_size
    rig.tend()
    assert near >= 28
    assert served(rig.ask(stamp("a", from_tier="memory"), tokens)) == (near, near, 0)
    other = start(**options)
    assert served(other.ask(B, tokens)) == (0, 0, 0)
    assert served(other.ask(A, tokens)) == (near, 0, near)


def test_a_hit_is_split_between_the_tiers_that_served_it(start):
    rig = start(disk=100)
    rig.ask(A, prompt(1))
    rig.tend()
    rig.ask(stamp("a", from_tier="disk"), prompt(1))
    memory, job_hashes = rig.scheduler.kvscope.tiers.memory, rig.request(A, prompt(1)).block_hashes
    rig.cache.pool.evict(
        rig.cache.account("a"), [rig.pool.get_cached_block(h, [0])[0].block_id for h in job_hashes[2:]]
    )
    memory.pool.evict(memory.accounts["a"], [memory._slots[each, 0] for each in job_hashes[5:]])
    outcome = rig.ask(A, prompt(1))
    assert (served(outcome), outcome.reason) == ((32, 12, 12), "complete")


def test_a_hit_in_a_tier_is_checked_against_its_owner(start):
    rig = start(disk=100)
    rig.ask(A, prompt(1))
    flood(rig, times=4)
    thief = type(B)(A.salt, "b", "1", "b")
    assert served(rig.ask(thief, prompt(1))) == (0, 0, 0)
    assert rig.cache.owner_mismatches
    assert served(start(disk=100).ask(thief, prompt(1))) == (0, 0, 0)
    assert served(start(disk=100).ask(A, prompt(1))) == (32, 0, 32)


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("is_guaranteed", [True, False])
def test_a_guarantee_outlasts_a_flood(start, tier, is_guaranteed):
    budgets = {"a": Budget(offload=TierBudget(guaranteed=Amount(share=0.2)))} if is_guaranteed else {}
    rig = start(disk=40 * (tier == "disk"), budgets=budgets)
    rig.ask(A, prompt(1))
    flood(rig)
    assert rig.tend().tiers[tier].scopes["b"].held == 40 - 8 * is_guaranteed
    assert rig.ask(stamp("a", from_tier=tier), prompt(1)).matched_tokens == 32 * is_guaranteed


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_scope_at_its_limit_replaces_its_own_oldest_state(start, tier):
    rig = start(disk=40, budgets={"b": Budget(offload=TierBudget(limit=Amount(tokens=12 * BLOCK)))})
    rig.ask(A, prompt(1))
    flood(rig)
    rig.ask(B, prompt(2))
    usage = rig.tend().tiers[tier].scopes["b"]
    assert (usage.held, usage.limit) == (12, 12)
    for scope, seed in (("a", 1), ("b", 2)):
        assert rig.ask(stamp(scope, from_tier=tier), prompt(seed)).matched_tokens == 32


def test_a_prompt_that_is_larger_than_the_tier_keeps_its_start(start):
    rig = start(memory=5, disk=3)
    rig.ask(A, prompt(1))
    rig.tend()
    assert served(rig.ask(stamp("a", from_tier="memory"), prompt(1))) == (20, 20, 0)
    assert served(rig.ask(stamp("a", from_tier="disk"), prompt(1))) == (12, 0, 12)


def test_a_public_prefix_is_in_no_tier_and_what_follows_it_is(start):
    rig = start(disk=40, public=(PREFIXES[0],))
    rig.warm(PREFIXES[0])
    tokens = [*PREFIXES[0].tokens, *prompt(1, 3)]
    rig.ask(A, tokens)
    assert {name: tier.scopes["a"].held for name, tier in rig.tend().tiers.items()} == {
        "memory": 3,
        "disk": 3,
    }
    assert served(rig.ask(stamp("a", from_tier="disk"), tokens)) == (20, 0, 12)
    assert served(rig.ask(stamp("b", from_tier="disk"), tokens)) == (8, 0, 0)


def test_a_scope_that_no_policy_lists_yet_stays_on_the_device(start):
    rig = start(disk=40)
    rig.ask(stamp("new"), prompt(1))
    assert [tier.scopes for tier in rig.tend().tiers.values()] == [{}, {}]
    assert served(rig.ask(stamp("new"), prompt(1))) == (32, 0, 0)


def test_a_new_scopes_first_prompt_is_written_also_if_it_overtakes_the_disks_upkeep(start):
    rig = start(disk=40)
    rig.tiering.pace = 0
    rig.configure(policy("a", "b", "new"))
    rig.add(stamp("new"), prompt(1))
    rig.tiering.work(scope="new")
    rig.drain()
    rig.tiering.work(scope="new")
    rig.tiering.pace = None
    rig.tend()
    assert served(rig.ask(stamp("new", from_tier="disk"), prompt(1))) == (32, 0, 32)


@pytest.mark.parametrize("farthest", ["Memory", "Device"])
def test_a_nearer_max_tier_erases_what_is_beyond_it(start, farthest):
    rig = start(disk=40)
    rig.ask(A, prompt(1))
    rig.tend()
    assert rig.tiering.files() and rig.tiering.in_memory(1)
    rig.configure(policy("a", budgets={"a": Budget(max_tier=farthest)}))
    rig.tend()
    assert (rig.tiering.files(), bool(rig.tiering.in_memory(1))) == ([], farthest == "Memory")
    assert served(rig.ask(A, prompt(1))) == (32, 0, 0)


def test_a_use_keeps_state_from_expiring_and_no_lookup_finds_what_is_overdue(start):
    rig = start(disk=40, budgets={"a": Budget(max_idle=60)})
    rig.ask(A, prompt(1))
    for _ in range(3):
        rig.tend()
        rig.now += 59
        assert rig.ask(stamp("a", from_tier="disk"), prompt(1)).matched_tokens == 32
    rig.tend()
    rig.now += 61  # With no upkeep since.
    outcome = rig.ask(A, prompt(1))
    assert (outcome.matched_tokens, outcome.reason) == (0, "expired")
    rig.tend()
    rig.now += 61
    rig.tend()
    rig.tiering.settle()
    assert not (rig.bytes_of or rig.tiering.in_memory(1) or rig.tiering.files())


def test_erasure_waits_for_a_read_that_is_under_way_and_for_the_files(start):
    rig = start(disk=40)
    rig.ask(A, prompt(1))
    rig.tend()
    request = rig.add(stamp("a", from_tier="disk"), prompt(1))
    rig.tiering.work()
    rig.tiering.pace = 0
    rig.step()
    assert rig.scheduler.kvscope.tiers._reads.reads
    rig.configure(policy("b"))
    rig.abort(request)
    for _ in range(3):
        assert json.loads(rig.control(wire.ERASE)) == ["a@1"]
        rig.step()
    rig.tiering.pace = None
    rig.drain()
    rig.control(wire.ERASE)
    rig.drain()
    assert (rig.control(wire.ERASE), dict(rig.tiering.in_memory(1)), rig.tiering.files()) == (b"[]", {}, [])


def test_an_idle_engine_writes_at_once_and_a_write_that_came_too_late_is_made_the_next_time(start):
    rig, again = start(disk=40), stamp("a", from_tier="disk")
    rig.ask(A, prompt(1))
    assert served(rig.ask(again, prompt(1))) == (32, 0, 32)
    rig.add(A, prompt(2))
    rig.tiering.work()
    rig.tiering.pace = 0
    rig.drain()
    rig.tiering.work()
    rig.tiering.pace = None
    assert [served(rig.ask(again, prompt(2))) for _ in range(2)] == [(0, 0, 0), (32, 0, 32)]


@pytest.mark.parametrize("delay", [12, 25])
def test_a_slow_disk_is_not_overfilled_by_writes_whose_room_has_been_given_away(start, delay):
    rig = start(disk=8)
    rig.tiering.holds_writes = True
    rig.ask(A, prompt(1))
    rig.now += delay
    rig.tend()
    rig.ask(B, prompt(2))
    rig.tiering.holds_writes = False
    rig.tiering.work()
    assert len({path.stem for path in rig.tiering.files()}) == 8


def test_a_search_that_hangs_costs_one_wait_and_then_none(start):
    rig = start(disk=40)
    rig.tiering.pace = 0
    request = rig.add(A, prompt(1))
    for _ in range(5):
        rig.step()
    assert request not in rig.outcomes
    rig.now += disk_reads.SEARCH_PATIENCE
    rig.drain()
    waited = rig.outcomes[request]
    assert (waited.reason, waited.prefill_seconds) == ("cold", disk_reads.SEARCH_PATIENCE)
    assert (waited.queued_seconds, waited.queued_for) == (0, None)
    request = rig.add(A, prompt(2, 2))
    rig.step()
    assert request in rig.outcomes
    assert rig.tend().tiers["disk"].failures["slow"] == 1


def test_nobody_is_suspended_over_and_over_for_a_request_that_waits_for_the_disk(start):
    rig = start(disk=40, max_requests=2)
    rig.ask(A, prompt(1, 2))
    rig.tend()
    running = [rig.scheduler.requests[rig.add(B, [seed], max_tokens=30)] for seed in (1, 2)]
    rig.step()
    request = rig.add(stamp("a", from_tier="disk"), prompt(1, 2))
    rig.tiering.work()
    rig.tiering.pace = 0
    for _ in range(10):
        rig.step()
    assert sum(each.num_preemptions for each in running) == 1
    rig.tiering.pace = None
    rig.drain()
    assert served(rig.outcomes[request]) == (8, 0, 8)


def test_requests_for_one_prompt_read_it_once(start):
    (first := start(disk=40)).ask(A, prompt(1))
    first.tend()
    rig = start(disk=40)
    requests = [rig.add(A, prompt(1)) for _ in range(3)]
    rig.drain()
    assert sorted(served(rig.outcomes[each]) for each in requests) == [(32, 0, 0), (32, 0, 0), (32, 0, 32)]


def test_a_step_takes_no_more_loads_once_it_has_many(start, monkeypatch):
    monkeypatch.setattr(tiers, "LOAD_BYTES", 3 * 8)
    rig = start()
    for seed in (1, 2):
        rig.ask(A, prompt(seed, 3))
    requests = [rig.add(stamp("a", from_tier="memory"), prompt(seed, 3)) for seed in (1, 2)]
    rig.step()
    assert [each in rig.outcomes for each in requests] == [True, False]
    rig.drain()
    assert [served(rig.outcomes[each]) for each in requests] == [(12, 12, 0)] * 2


def test_replicas_stay_within_one_size_and_a_version_that_is_gone_is_removed(start, tmp_path):
    pods = [start(disk=60), start(disk=60)]
    for turn in range(40):
        for pod in pods:
            pod.now += 2
        pods[turn % 2].ask(A, prompt(turn))
        for pod in pods:
            pod.tend()
        assert len(pods[0].tiering.files()) <= 2 * (60 + 8)
    assert len(pods[0].tiering.files()) >= 2 * 45
    assert served(pods[0].ask(A, prompt(39))) == (32, 0, 32)

    (foreign := tmp_path / "not-ours").write_text("kept")
    new = start(disk=60, version="2")
    assert served(new.ask(A, prompt(39))) == (0, 0, 0)
    assert len(list(tmp_path.iterdir())) == 3
    new.now = pods[0].now + 10 + survey.STALE
    new.tend()
    assert sorted(tmp_path.iterdir()) == [tmp_path / ("2" * 32), foreign]


def test_tiers_go_off_with_the_reason_where_they_cannot_work(start):
    assert "smaller than one block" in start(memory=0).cache.disabled[TIERS]
    rig = start(caching=False)
    assert "does not cache" in rig.cache.disabled[TIERS]
    assert rig.ask(A, prompt(1)).reason == "bypassed"
