"""What pods report becomes the CacheNamespace's status."""


def test_capacity_overcommit_and_disabled_features_are_shown(sim):
    sim.reports = {
        "blocks": 100,
        "block_size": 32,
        "guarantee_scale": 0.8,
        "disabled": {"publicPrefixes": "the model has sliding-window layers"},
        "public_prefixes": {"long": {"state": "failed", "message": "it exceeds cache.publicShare"}},
    }
    status = sim.serve().status("CacheNamespace", "chat")
    assert (status["reason"], status["capacity"]["tokens"]) == ("Serving", 3200)
    warnings = {
        "Overcommitted": "80%",
        "FeaturesDisabled": "sliding",
        "PublicPrefixUnavailable": "publicShare",
    }
    for condition, words in warnings.items():
        assert words in sim.status("CacheNamespace", "chat", condition)["message"]
    sim.reports = {}
    assert len(sim.settle().status("CacheNamespace", "chat")["conditions"]) == 1


def test_a_policy_that_cannot_be_read_turns_reuse_off_and_says_so(sim):
    salt = sim.serve("a").salt("a")
    assert sim.salt("a") == salt
    sim.apply(
        {"kind": "SharingPolicy", "metadata": {"name": "new"}, "spec": {"scope": "FromTheFuture"}}
    ).settle()
    assert len({salt, sim.salt("a"), sim.salt("a"), 401, 403}) == 5
    assert sim.status("SharingPolicy", "new", "Stalled")["reason"] == "InvalidSpec"


def test_a_tenant_is_not_ready_before_the_cache_namespace_that_selects_it_has_a_version(sim):
    model = sim.sources.pop("hf://org/base")
    assert sim.serve("a").status("Tenant", "a", "Reconciling")["reason"] == "CacheNamespaceNotReady"
    sim.sources["hf://org/base"] = model
    assert sim.settle().status("Tenant", "a")["reason"] == "Enforced"
    assert sim.delete("SharingPolicy", "everyone").settle().status("Tenant", "a")["reason"] == "NotAdmitted"
