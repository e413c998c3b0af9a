"""The router in the plan: when the Service leads to it, and what restarts it."""

from dataclasses import replace

import pytest

from kvscope.api import names

ON, OFF = ({"routing": {"affinity": affinity}} for affinity in ("Conversation", "None"))
ROUTER = "chat-haproxy"
UNREADY = {"conditions": [{"type": "Ready", "status": "False"}]}


def is_routed(sim):
    return sim.objects["Service", "chat"]["spec"]["selector"] == {names.ROUTER: "chat"}


def change(sim, **spec):
    return sim.patch("CacheNamespace", "chat", spec=spec)


def test_it_is_turned_on_and_off_with_the_service_always_leading_to_ready_pods(sim):
    before, template = set(sim.serve("a").objects), sim.template()
    version = sim.status("CacheNamespace", "chat")["identity"]
    change(sim, **ON).step()
    assert ("Deployment", ROUTER) in sim.objects and not is_routed(sim)
    status = sim.settle().status("CacheNamespace", "chat")
    assert is_routed(sim) and sim.objects["Deployment", ROUTER]["spec"]["replicas"] == 2
    assert (status["reason"], status["router"]) == ("Serving", {"readyReplicas": 1, "inService": True})
    assert (status["replicas"], status["identity"], sim.template()) == (1, version, template)
    assert sim.objects["PodDisruptionBudget", ROUTER]["spec"]["maxUnavailable"] == 1

    change(sim, **OFF).step()
    assert ("Deployment", ROUTER) in sim.objects and not is_routed(sim)
    sim.settle()
    assert ("Deployment", ROUTER) not in sim.objects and ("Service", "chat-direct") in sim.objects
    sim.delete("Pod", ROUTER).settle()
    assert set(sim.objects) == before and "router" not in sim.status("CacheNamespace", "chat")


def test_without_a_ready_router_the_service_leads_to_the_pods_and_the_status_says_why(sim):
    sim.serve("a", **ON).patch("Pod", ROUTER, status=UNREADY).settle()
    status = sim.status("CacheNamespace", "chat")
    assert not is_routed(sim) and status["reason"] == "RouterStarting"
    assert "NetworkPolicies" in status["message"] and "straight to the pods" in status["message"]
    waiting = {"waiting": {"reason": "ErrImagePull", "message": "no such image"}}
    sim.patch("Pod", ROUTER, status={"containerStatuses": [{"name": "router", "state": waiting}]}).settle()
    status = sim.status("CacheNamespace", "chat", "Stalled")
    assert status["reason"] == "RouterUnavailable" and "no such image" in status["message"]


def test_more_pods_than_it_has_places_for_go_without_it(sim):
    change(sim.serve("a", **ON), replicas=201).settle()
    assert not is_routed(sim)
    assert "200 replicas at most" in sim.status("CacheNamespace", "chat", "Stalled")["message"]


@pytest.mark.parametrize(
    "leaving", [{"labels": {names.SERVING: "false"}}, {"deletionTimestamp": "2026-01-01T00:00:00Z"}]
)
def test_a_pod_that_leaves_the_service_is_barred_until_it_has_gone(sim, leaving):
    def barred():
        return sim.objects["Pod", ROUTER]["metadata"].get("annotations", {}).get(names.BARRED)

    sim.serve("a", **ON)
    assert not barred()
    sim.patch("Pod", "chat", metadata=leaving).step()
    assert barred() == "127.0.0.1"
    sim.delete("Pod", "chat").step()
    assert barred() == ""


def test_a_new_operator_restarts_it_only_with_the_next_roll_and_scaling_never_does(sim):
    before = sim.serve("a", **ON).template(ROUTER)
    sim.defaults = replace(sim.defaults, router_image="haproxy:next")
    assert change(sim, replicas=3).settle().template(ROUTER) == before
    change(sim, engine={"maxModelLen": 2048}).settle()
    assert sim.template(ROUTER)["spec"]["containers"][0]["image"] == "docker.io/library/haproxy:next"


def test_an_edit_by_hand_is_undone_and_one_of_the_spec_reaches_it(sim):
    sim.serve("a", **ON).patch("Deployment", ROUTER, spec={"replicas": 0}).settle()
    assert sim.objects["Deployment", ROUTER]["spec"]["replicas"] == 2
    gateway = {"serviceAccounts": [{"name": "gateway"}], "tenantHeader": "X-Org", "tenantSelector": {}}
    pods = sim.template()
    change(sim, gateways=[gateway], routing={"podTemplate": {"spec": {"nodeSelector": {"pool": "cpu"}}}})
    spec = sim.settle().template(ROUTER)["spec"]
    assert {"name": "KVSCOPE_GATEWAY_HEADERS", "value": "x-org"} in spec["containers"][0]["env"]
    assert spec["nodeSelector"] == {"pool": "cpu"} and sim.template() == pods


def test_a_network_policy_that_guards_the_pods_but_not_the_router_is_pointed_out(sim):
    def exposed(label, rule):
        spec = {
            "podSelector": {"matchLabels": {label: "chat"}},
            "policyTypes": ["Ingress"],
            "ingress": [rule],
        }
        sim.apply({"kind": "NetworkPolicy", "metadata": {"name": label}, "spec": spec}).settle()
        return sim.status("CacheNamespace", "chat", "RouterExposed")["reason"]

    sim.serve("a", **ON)
    assert not exposed(names.CACHE_NAMESPACE, {"ports": [{"port": 8000}]})
    assert exposed(names.CACHE_NAMESPACE, {"from": [{"podSelector": {}}]}) == "NoNetworkPolicy"
    assert not exposed(names.ROUTER, {"from": [{"podSelector": {}}]})
