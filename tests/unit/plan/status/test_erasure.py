"""State is called erased only when every pod that may hold it has said so."""

import copy

import pytest

from kvscope.sandbox.resources import resource
from kvscope_runtime.contract import features

RUNNING = {"containerStatuses": [{"name": "engine", "state": {"running": {}}}]}
NOT_READY = {"conditions": [{"type": "Ready", "status": "False"}]}


def erase(sim, serial=None):
    sim.reports = {"features": features.ALL, "erased": serial or sim.bundles().bundle.serial}
    return sim.settle()


@pytest.fixture
def served(sim):
    return erase(sim.serve("a", "b"))


def erasure(sim, kind="Tenant", name="a"):
    return sim.status(kind, name).get("erasure")


@pytest.mark.parametrize("key", [("Tenant", "a"), ("SharingPolicy", "everyone"), ("CacheNamespace", "chat")])
def test_a_rotation_is_pending_until_the_pod_has_erased_and_then_stays_as_it_is(served, key):
    assert erasure(served, *key) is None
    pending = erasure(served.annotate(*key, "rotate", "1").settle(), *key)
    assert (pending["state"], pending["waitingFor"]) == ("Pending", ["chat"])
    done = erasure(erase(served), *key)
    assert (done["state"], done["pods"]) == ("Erased", ["chat"])
    assert erasure(served.annotate("Tenant", "b", "rotate", "1").settle(), *key) == done
    assert erasure(served.annotate(*key, "rotate", "2").settle(), *key)["state"] == "Pending"


def test_a_suspension_touches_no_other_tenant_and_later_bundles_do_not_hold_it_up(served):
    other = copy.deepcopy(served.objects["Tenant", "b"])
    serial = served.patch("Tenant", "a", spec={"suspend": True}).settle().bundles().bundle.serial
    assert served.objects["Tenant", "b"] == other
    later = served.annotate("Tenant", "b", "rotate", "1").settle().bundles().bundle.serial
    served.annotate("Tenant", "b", "rotate", "2").settle()
    assert erasure(erase(served, serial - 1))["state"] == "Pending"
    assert erasure(erase(served, later))["state"] == "Erased"
    assert erasure(served, name="b")["state"] == "Pending"


def test_a_pod_that_is_not_ready_is_waited_for_while_its_engine_runs(served):
    served.patch("Pod", "chat", status=NOT_READY | RUNNING).annotate("Tenant", "a", "rotate", "1")
    assert erasure(served.settle())["waitingFor"] == ["chat"]
    served.patch("Pod", "chat", status={"containerStatuses": [{"name": "engine", "state": {"waiting": {}}}]})
    assert erasure(served.settle())["state"] == "Erased"


def test_so_is_one_that_has_outlived_its_cache_namespace(served):
    served.patch("Pod", "chat", status=RUNNING).delete("CacheNamespace", "chat")
    assert erasure(served.annotate("Tenant", "a", "rotate", "1").settle())["waitingFor"] == ["chat"]
    assert erasure(served.delete("Pod", "chat").settle())["state"] == "Erased"


@pytest.mark.parametrize(
    ("report", "why"),
    [
        ({"features": features.FIRST_RELEASE}, "too old"),
        ({"features": features.ALL, "disabled": {"erasure": "the hook is gone"}}, "the hook is gone"),
    ],
)
def test_nothing_is_claimed_of_a_pod_that_cannot_erase(served, report, why):
    served.reports = report
    found = erasure(served.annotate("Tenant", "a", "rotate", "1").settle())
    assert (found["state"], found.get("pods") or []) == ("Incomplete", [])
    assert [(each["pod"], why in each["reason"]) for each in found["notErased"]] == [("chat", True)]
    assert "erasedSerial" not in served.status("CacheNamespace", "chat")


def test_the_cache_namespace_says_when_a_deleted_tenant_is_erased(served):
    status = served.delete("Tenant", "a").settle().status("CacheNamespace", "chat")
    assert status["erasedSerial"] < status["enforcedSerial"]
    assert erase(served).status("CacheNamespace", "chat")["erasedSerial"] == status["enforcedSerial"]


def test_an_adapter_that_overflowed_is_reported_and_serves_on(sim):
    sim.sources["hf://org/lora"] = {"adapter_config.json": "{}", "adapter_model.safetensors": "weights"}
    sim.apply(resource("Adapter", "tuned", modelRef={"name": "base"}, source={"uri": "hf://org/lora"}))
    status = sim.serve("a", engine={"maxLoras": 1}).status("Adapter", "tuned", "Overflowed")
    assert status["reason"] is None
    sim.reports = {"overflowed": [status["resolved"]["digest"]]}
    assert "on pod chat" in sim.settle().status("Adapter", "tuned", "Overflowed")["message"]
    assert sim.status("Adapter", "tuned")["reason"] == "Serving"
