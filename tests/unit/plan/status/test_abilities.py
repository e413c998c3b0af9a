"""A field counts as enforced only on pods that say that they enforce it."""

import json

from kvscope.sandbox.resources import policy, resource
from kvscope_runtime.contract import features
from kvscope_runtime.contract.bundle import Budget
from tests.unit.plan.access.test_sharing import KEYS


def with_a_budget(sim):
    sim.serve("a", "b").apply(
        policy("rich", cache="chat", tenants=["a"], priority=9, budget={"limit": "50%"})
    )
    return sim.settle()


def test_a_budget_is_not_enforced_on_a_pod_whose_runtime_ignores_it(sim):
    sim.reports = {"features": ["adaptiveEviction"]}
    stalled = with_a_budget(sim).status("SharingPolicy", "rich", "Stalled")
    assert stalled["reason"] == "RuntimeTooOld"
    assert "feature budgets" in stalled["message"]
    assert "spec.runtime.image" in stalled["message"]
    assert sim.status("SharingPolicy", "everyone")["reason"] == "Enforced"
    sim.reports = {}
    assert sim.settle().status("SharingPolicy", "rich")["reason"] == "Enforced"


def test_the_same_holds_for_a_field_of_the_cache_namespace(sim):
    sim.reports = {"features": ["budgets"]}
    assert "adaptiveEviction" in sim.serve().status("CacheNamespace", "chat", "Stalled")["message"]


def test_a_feature_that_is_off_shows_on_the_policy_that_asks_for_it(sim):
    sim.reports = {"disabled": {"budgets": "the hook is gone"}, "missing_hooks": ["queue"]}
    assert with_a_budget(sim).status("SharingPolicy", "rich")["reason"] == "PartlyEnforced"
    for kind, name in ("SharingPolicy", "rich"), ("CacheNamespace", "chat"):
        off = sim.status(kind, name, "FeaturesDisabled")
        assert (off["reason"], off["message"]) == ("HookMissing", "budgets is off: the hook is gone")
    assert len(sim.status("SharingPolicy", "everyone")["conditions"]) == 1


def test_an_unreviewed_engine_serves_with_a_condition(sim):
    sim.reports = {"unreviewed": "vLLM 0.99.0 is newer"}
    assert sim.serve().status("CacheNamespace", "chat")["reason"] == "Serving"
    assert sim.status("CacheNamespace", "chat", "EngineUnreviewed")["message"] == "vLLM 0.99.0 is newer"


def test_the_share_of_the_engine_reaches_pods_and_is_not_enforced_by_the_first_runtime(sim):
    sim.reports = {"features": features.FIRST_RELEASE}
    budget = {"weight": 3, "maxConcurrent": 2, "maxQueued": 0}
    sim.serve("a").apply(policy("everyone", cache="chat", tenantSelector={}, budget=budget)).settle()
    assert sim.bundles().bundle.scopes["tenant/a"].budget == Budget(weight=3, max_concurrent=2, max_queued=0)
    assert "fairQueue" in sim.status("SharingPolicy", "everyone", "Stalled")["message"]


def test_a_hybrid_models_capacity_shows_for_short_and_for_long_prompts(sim):
    sim.reports = {"blocks": 100, "block_size": 16, "most_tokens": 9000}
    capacity = sim.serve().status("CacheNamespace", "chat")["capacity"]
    assert capacity == {"blocks": 100, "blockSize": 16, "tokens": 1600, "mostTokens": 9000}


def test_forms_of_claims_reach_pods_and_are_not_enforced_by_the_first_runtime(sim):
    rule = {"issuer": "https://i", "audience": "a", "jwks": json.dumps(KEYS), "claims": {"a.b": "c"}}
    rule |= {"nestedClaims": True, "spaceSeparatedClaims": ["a.b"]}
    gateway = {"oidc": [rule | {"audience": "b"}], "tenantHeader": "x-team_id", "tenantSelector": {}}
    sim.reports = {"features": set(features.ALL) - {features.CLAIM_FORMS}}
    sim.serve("a").apply(resource("Tenant", "b", oidc=[rule])).settle()
    (token,) = sim.bundles().bundle.tenants["b"].tokens
    assert (token.nested_claims, token.space_separated_claims) == (True, ("a.b",))
    assert [sim.status("Tenant", name)["reason"] for name in "ab"] == ["Enforced", "RuntimeTooOld"]
    sim.patch("CacheNamespace", "chat", spec={"gateways": [gateway]}).settle()
    assert "claimForms" in sim.status("CacheNamespace", "chat", "Stalled")["message"]
    sim.reports = {"features": features.ALL}
    assert sim.settle().status("Tenant", "b")["reason"] == "Enforced"
