"""What pods report becomes the CacheNamespace's status."""

import pytest

from kvscope.plan.core.world import Child
from kvscope.plan.status.health import pod_trouble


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


@pytest.mark.parametrize(
    ("container", "ended", "cause"),
    [
        (
            "engine",
            {"message": "a\nkvscope refuses to start: why\nleaked semaphore\n"},
            "refuses to start: why",
        ),
        ("engine", {"message": "a\nSegmentation fault\n"}, "code 1: Segmentation fault"),
        ("engine", {"reason": "OOMKilled", "message": "a"}, "out of memory; raise resources.limits.memory"),
        ("fetcher", {"reason": "OOMKilled"}, "out of memory; raise runtime.resources.limits.memory"),
        ("sidecar", {"reason": "OOMKilled"}, "out of memory; raise its memory limit"),
    ],
)
def test_a_crash_is_shown_by_its_cause(container, ended, cause):
    status = {
        "containerStatuses": [{"name": container, "lastState": {"terminated": {"exitCode": 1} | ended}}]
    }
    verdict = pod_trouble(Child({"kind": "Pod", "metadata": {"name": "chat-0"}, "status": status}))
    assert verdict.reason == "PodCrashing"
    assert verdict.message.endswith(cause)


@pytest.mark.parametrize(
    ("finding", "remedy"),
    [
        ("1 node(s) had untolerated taint(s).", "check tolerations"),
        ("3 node(s) didn't match Pod's node affinity/selector.", "check tolerations"),
        ("1 node(s) had untolerated taint(s), 2 Insufficient nvidia.com/gpu.", "add capacity"),
    ],
)
def test_a_pod_that_fits_no_node_is_given_the_remedy_for_its_cause(sim, finding, remedy):
    unscheduled = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": finding}
    pod = sim.serve().template()
    sim.patch("Pod", "chat", spec=pod["spec"], status={"conditions": [unscheduled]})
    sim.step()
    assert f"{finding} ({remedy}" in sim.status("CacheNamespace", "chat", "Stalled")["message"]
