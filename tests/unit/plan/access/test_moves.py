"""A Tenant that moves to another policy keeps its cache, unless who shares changes or a policy rotates."""

import json

import pytest

from kvscope.cli.diff.scopes import gone_cold
from kvscope.plan.namespace import plan_namespace
from kvscope.sandbox.resources import policy
from tests.support.simulation import Simulation
from tests.unit.formats.record import FIXTURES


def own(*tenants, name="own", **spec):
    return policy(name, cache="chat", tenants=tenants, priority=100, budget={"limit": "10%"}, **spec)


def planned(sim):
    world = sim._world()
    return plan_namespace(world).servings["chat"], world


@pytest.mark.parametrize("scope", ["Tenant", "Principal"])
def test_a_tenant_keeps_its_cache_on_the_way_to_its_own_budget_and_back(sim, scope):
    salt = sim.serve("a", "b").patch("SharingPolicy", "everyone", spec={"scope": scope}).settle().salt("a")
    before, sim.events = planned(sim)[0], []
    assert sim.apply(own("a", scope=scope)).settle().salt("a") == salt != sim.salt("b")
    assert sim.bundles().bundle.scopes["tenant/a"].budget.limit.share == 0.1
    assert gone_cold(before, *planned(sim)) == []
    assert sim.delete("SharingPolicy", "own").settle().salt("a") == salt
    assert sim.events == []


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"scope": "Principal"}, "the scope changes from Tenant to Principal"),
        ({"scope": "Group"}, "the scope changes from Tenant to Group"),
        ({"rotateEvery": "24h"}, "own has another rotateEvery than everyone"),
    ],
)
def test_other_terms_retire_it_for_good(sim, spec, cause):
    salt, before = sim.serve("a").salt("a"), planned(sim)[0]
    assert sim.apply(own("a", **spec)).settle().salt("a") != salt
    assert [cold.cause for cold in gone_cold(before, *planned(sim))] == [cause]
    assert sim.delete("SharingPolicy", "own").settle().salt("a") != salt


@pytest.mark.parametrize(
    "rotated", [("SharingPolicy", "everyone"), ("SharingPolicy", "own"), ("Tenant", "a")]
)
def test_a_rotation_in_the_same_step_as_the_move_is_not_lost(sim, rotated):
    salt = sim.serve("a", "b").apply(own("b")).settle().salt("a")
    sim.apply(own("a", "b")).annotate(*rotated, "rotate", "1")
    sim.step(survives=lambda: False)
    assert sim.settle().salt("a") != salt


def test_after_the_move_only_the_new_policy_rotates_it(sim):
    sim.serve("a", "b").apply(own("b")).annotate("SharingPolicy", "own", "rotate", "long ago").settle()
    salt = sim.salt("a")
    assert sim.patch("SharingPolicy", "own", spec={"tenants": ["a", "b"]}).settle().salt("a") == salt
    assert sim.annotate("SharingPolicy", "everyone", "rotate", "1").settle().salt("a") == salt
    assert sim.annotate("SharingPolicy", "own", "rotate", "now").settle().salt("a") != salt


def test_a_policy_that_is_made_anew_under_its_name_retires_it(sim):
    salt = sim.serve("a").apply(own("a")).settle().salt("a")
    assert sim.delete("SharingPolicy", "own").apply(own("a")).settle().salt("a") != salt


@pytest.fixture
def upgraded():
    stored = json.loads((FIXTURES / "0.1.0.json").read_text(encoding="utf-8"))
    sim = Simulation(clock=1_000_000)
    sim.root_key, sim.sources = stored["rootKey"].encode(), dict(stored["sources"])
    sim.objects = {(found["kind"], found["metadata"]["name"]): found for found in stored["objects"]}
    return sim, stored["salts"]["c"], sim.bundles().bundle.scopes["tenant/c"]


def test_an_epoch_of_the_first_release_outlasts_a_move(upgraded):
    sim, salt, scope = upgraded
    assert sim.settle().apply(own("c", scope=scope.kind)).settle().salt("c") == salt
    assert sim.bundles().bundle.scopes["tenant/c"].policy == "own"


def test_a_rotation_asked_for_during_the_upgrade_is_not_lost(upgraded):
    sim, salt, scope = upgraded
    sim.annotate("SharingPolicy", scope.policy, "rotate", "while down").apply(own("c", scope=scope.kind))
    assert sim.settle().salt("c") != salt
