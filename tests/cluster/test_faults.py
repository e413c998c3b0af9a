"""Faults of the operator, the API server and sources. After each: convergence, and nothing given away."""

import asyncio
import itertools
import signal
import sys
import threading
import time

import pytest

from kvscope.sandbox.hub import HubReply
from kvscope.sandbox.processes import Process
from kvscope.sandbox.resources import policy, resource
from tests.support.api_proxy import ApiProxy, is_write, refusal
from tests.support.callers import salt_of
from tests.support.models import tiny_adapter, tiny_model
from tests.support.operator import Operator
from tests.support.stage import Stage, key_of
from tests.support.waiting import eventually

CHAT = "cachenamespace/chat"
ELECTED = {"leader_election": "true", "lease_seconds": 9}
OTHER_OPERATOR = """
import kopf

@kopf.on.create("tenants.kvscope.dev")
@kopf.on.delete("tenants.kvscope.dev")
def handle(**_):
    pass
"""


@pytest.fixture
def proxy(plane, tmp_path):
    with ApiProxy(plane, tmp_path) as proxy:
        yield proxy


@pytest.fixture
def operator(proxy, tmp_path):
    """One for each test, behind the proxy."""
    with Operator(proxy.kubeconfig, tmp_path / "operator.log") as operator:
        yield operator


def check_nothing_was_given_away(stage, pods, *, versions):
    """Over every policy that each pod has enforced."""
    records = [item["data"] for item in stage.kubectl.get("controllerrevisions")["items"]]
    assert sorted(record["version"]["number"] for record in records) == list(range(1, versions + 1))
    for pod in pods:
        secrets = [{scope.secret for scope in each.bundle.scopes.values()} for each in pod.history]
        retired = set()
        for before, after in itertools.pairwise(secrets):
            retired |= before - after
            assert not retired & after
        for a, b in ((salt_of(each, key_of("a")), salt_of(each, key_of("b"))) for each in pod.history):
            assert a != b or a in (401, 403)
    assert isinstance(stage.salt("b"), str)


def test_an_operator_killed_after_each_of_its_writes_still_gets_there(stage, operator, proxy):
    """Each operator lives for one write, so every gap between two writes sees a crash."""
    stage.serve("a", "b").adapter("support")
    old_adapter = stage.status("adapter/support", "Serving")["resolved"]["digest"]
    pods, salt = stage.pods(), stage.salt("a")
    allowed = threading.Semaphore(0)

    async def one_write(request):
        if is_write(request) and not allowed.acquire(blocking=False):
            await asyncio.Event().wait()

    def crash_until(done):
        first = len(proxy.writes)
        while not done():
            assert len(proxy.writes) - first < 30, proxy.writes[first:]
            count = len(proxy.writes)
            operator.start()
            allowed.release()
            eventually(lambda count=count: len(proxy.writes) > count or done(), timeout=60, interval=0.02)
            operator.stop()
            allowed.acquire(blocking=False)
            assert stage.pods(), "some pod serves throughout"
        return {path.split("/namespaces/")[1].split("/")[1] for path in proxy.writes[first:]}

    operator.stop()
    proxy.intercept = one_write
    stage.annotate("tenant/a", "rotate", "1")
    assert {"secrets", "pods"} <= crash_until(lambda: stage.salt("a") != salt)

    stage.hub.commit("org/support", tiny_adapter(2))
    written = crash_until(lambda: stage.pods()[0].bundle.adapters[0].active != old_adapter)
    assert {"adapters", "secrets", "pods"} <= written
    assert stage.pods() == pods

    stage.hub.commit("org/base", tiny_model(2))
    written = crash_until(lambda: any(pod.bundle.version.number == 2 for pod in stage.pods()))
    assert {"models", "controllerrevisions", "secrets", "deployments"} <= written
    crash_until(lambda: len(stage.kubectl.get("secrets", "-l=kvscope.dev/watch=bundle")["items"]) == 1)

    proxy.intercept = None
    operator.start()
    stage.status(CHAT, "Serving", version=2)
    stage.status("adapter/support", "Serving")
    check_nothing_was_given_away(stage, pods + stage.pods(), versions=2)


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_a_standby_takes_over_and_the_old_leader_writes_no_more(plane, empty_stage, proxy, tmp_path, fault):
    stage = empty_stage
    with Operator(proxy.kubeconfig, tmp_path / "leader.log", **ELECTED) as leader:
        stage.serve("a", "b")
        with Operator(plane.kubeconfig, tmp_path / "standby.log", **ELECTED) as standby:
            stage.status("tenant/b", "Enforced")
            assert (standby.writes(), standby.metric("kvscope_operator_leader")) == (0, 0)
            if fault == "frozen":
                leader.process.popen.send_signal(signal.SIGSTOP)
            else:
                proxy.intercept = lambda request: asyncio.Event().wait()
            stage.kubectl.patch("tenant/a", {"spec": {"suspend": True}})
            stage.hub.commit("org/base", tiny_model(2))
            stage.status(CHAT, "Serving", version=2)
            stage.refuses("a", status=403)

            writes = len(proxy.writes)
            leader.process.popen.send_signal(signal.SIGCONT)
            assert leader.process.popen.wait(60) == 1
            assert "was not renewed in time" in leader.log.read_text()
            assert len(proxy.writes) == writes
            check_nothing_was_given_away(stage, stage.pods(), versions=2)

            standby.stop(grace=30)
            assert standby.process.popen.returncode == 0
            assert (
                "holderIdentity"
                not in plane.kubectl.within("kvscope-system").get("lease/kvscope-operator")["spec"]
            )


def test_another_kopf_operator_keeps_its_finalizer_and_delays_no_revocation(plane, stage, tmp_path):
    (tmp_path / "other.py").write_text(OTHER_OPERATOR)
    command = [
        sys.executable,
        "-m",
        "kopf",
        "run",
        "--standalone",
        "-n",
        stage.namespace,
        tmp_path / "other.py",
    ]
    with Process(command, log=tmp_path / "other.log", env={"KUBECONFIG": str(plane.kubeconfig)}):
        stage.serve("a", "b")
        finalizers = eventually(lambda: stage.kubectl.get("tenant/a")["metadata"]["finalizers"])
    stage.kubectl("delete", "tenant/a", "--wait=false")
    stage.refuses("a", status=401)
    assert stage.kubectl.get("tenant/a")["metadata"]["finalizers"] == finalizers
    assert isinstance(stage.salt("b"), str)
    for name in "ab":
        stage.kubectl.patch(f"tenant/{name}", {"metadata": {"finalizers": None}})


def test_an_api_server_that_is_slow_throttles_conflicts_and_restarts(plane, stage, proxy):
    pods = stage.serve("a", "b").pods()
    turns = itertools.count()

    async def trouble(request):
        turn = next(turns) % 7
        if turn in (1, 4):
            return refusal(409 if turn == 4 and is_write(request) else 429)
        return await asyncio.sleep(0.05 * turn)

    proxy.intercept = trouble
    stage.hub.commit("org/base", tiny_model(2))
    stage.kubectl.patch("tenant/a", {"spec": {"suspend": True}})
    stage.status(CHAT, "Serving", version=2)
    stage.status("tenant/a", "Suspended")

    proxy.intercept = None
    plane.restart_api_server()
    stage.kubectl("delete", "tenant/a")
    stage.refuses("a", status=401)
    check_nothing_was_given_away(stage, pods + stage.pods(), versions=2)


def test_a_tenant_deleted_during_a_gap_in_the_watch_is_revoked(stage, proxy):
    stage.serve("a", "b").status("tenant/a", "Enforced")
    proxy.silent = True
    stage.kubectl("delete", "tenant/a")
    proxy.expire_watches()
    proxy.silent = False
    stage.refuses("a", status=401, timeout=20)
    check_nothing_was_given_away(stage, stage.pods(), versions=1)


def test_a_watch_that_goes_silent_is_made_up_for_by_the_resync(empty_stage, proxy, tmp_path):
    with Operator(proxy.kubeconfig, tmp_path / "operator.log", resync_seconds=2):
        empty_stage.serve("a", "b")
        proxy.silent = True
        empty_stage.kubectl("delete", "secret/a-keys")
        empty_stage.refuses("a", status=401, timeout=20)
    check_nothing_was_given_away(empty_stage, empty_stage.pods(), versions=1)


def test_a_source_that_hangs_fails_or_flaps_delays_nothing_else_and_skips_no_version(stage):
    stage.serve("a", "b")
    hub, released = stage.hub, threading.Event()
    hub.commit("org/hangs", tiny_model(3))

    def hang(request, reply):
        if "hangs" in request.path:
            released.wait()
        return reply

    hub.intercept = hang
    stage.kubectl.apply(resource("Model", "hangs", source=stage.source("hangs")))
    stage.adapter("support")
    stage.status("adapter/support", "Serving")
    stage.status("model/hangs", "Resolving")
    released.set()

    good = stage.status("model/base", "Resolved")["resolved"]
    hub.intercept = lambda request, reply: HubReply(429, {"Retry-After": "4"})
    eventually(lambda: stage.status("model/base", resolved=good)["conditions"][0]["status"] == "False")
    began, asked = time.monotonic(), len(hub.requests)
    stage.kubectl("delete", "tenant/a", "adapter/support", "model/hangs")
    stage.refuses("a", status=401)
    stage.status(CHAT, "Serving", version=1)
    polls = [request for request in hub.requests[asked:] if "org/base" in request.path]
    assert len(polls) <= 1 + (time.monotonic() - began) / 4

    hub.intercept = None
    branches = hub.repository("org/base").branches
    commits = [branches["main"], hub.commit("org/base", tiny_model(2))]
    for version in (2, 3, 4):
        branches["main"] = commits[(version + 1) % 2]
        stage.status(CHAT, version=version)
    stage.status(CHAT, "Serving", version=4)
    check_nothing_was_given_away(stage, stage.pods(), versions=4)


def test_a_restored_bundle_brings_no_retired_salt_back(stage, operator):
    stage.serve("a", "b")
    (name,) = stage.kubectl("get", "secrets", "-l=kvscope.dev/watch=bundle", "-o=name").split()
    backup, salt = stage.kubectl.get(name)["data"], stage.salt("a")
    stage.annotate("tenant/a", "rotate", "1")
    stage.status("tenant/a", "Enforced", lastHandledRotate="1")

    operator.stop()
    stage.kubectl("annotate", "tenant/a", "kvscope.dev/rotate-")
    stage.kubectl.patch(name, {"data": backup})
    rotated = stage.salt("a")
    operator.start()
    eventually(lambda: stage.salt("a") != rotated)
    stage.status(CHAT, "Serving")
    assert stage.salt("a") not in (salt, 401, 403)
    check_nothing_was_given_away(stage, stage.pods(), versions=1)


def test_resources_restored_where_nothing_else_is_serve_the_same_version_cold(plane, stage):
    stage.serve("a", "b").kubectl.apply(
        policy("team", cache="chat", tenants=["a"], scope="Group", priority=1)
    )
    stage.status("sharingpolicy/team", "Enforced")
    backup = (
        stage.kubectl.get("kvscope")["items"]
        + stage.kubectl.get("secrets", "-l=kvscope.dev/watch=true")["items"]
    )
    for item in backup:
        item["metadata"] = {key: item["metadata"].get(key) for key in ("name", "labels")}

    restored = Stage(plane.kubectl, stage.hub, stage.stand_in)
    restored.kubectl.apply(*reversed(backup))
    restored.status(CHAT, "Serving", version=1, identity=stage.status(CHAT)["identity"])
    restored.refuses("a", "b", status=None)
    assert len({each.salt(name) for each in (stage, restored) for name in "ab"}) == 4
    restored.close()


def test_children_left_without_an_owner_are_taken_up_again_and_their_pods_run_on(stage):
    stage.serve("a", "b")
    stage.hub.commit("org/base", tiny_model(2))
    stage.status(CHAT, "Serving", version=2)
    eventually(lambda: len(stage.pods()) == 1)
    pods, salt, spec = stage.pods(), stage.salt("a"), stage.kubectl.get(CHAT)["spec"]
    stage.kubectl("delete", CHAT, "--cascade=orphan")
    stage.kubectl.apply(resource("CacheNamespace", "chat", **spec))
    stage.status(CHAT, "Serving", version=2)
    assert stage.pods() == pods and stage.salt("a") not in (salt, 401, 403)
    children = stage.kubectl.get("deployments,services,controllerrevisions")["items"]
    owners = [[owner["uid"] for owner in child["metadata"]["ownerReferences"]] for child in children]
    assert owners == [[stage.kubectl.get(CHAT)["metadata"]["uid"]]] * 5


def test_an_upgrade_writes_nothing_restarts_no_pod_and_still_revokes(stage, operator, proxy):
    stage.serve("a", "b").adapter("support")
    for reference in ("adapter/support", CHAT):
        stage.status(reference, "Serving")
    for reference in ("tenant/a", "tenant/b", "sharingpolicy/everyone"):
        stage.status(reference, "Enforced")
    pods = stage.pods()
    operator.stop(grace=30)

    writes, polls = len(proxy.writes), len(stage.hub.requests)
    operator.start(runtime_image="example.com/kvscope:2", engine_image="example.com/vllm@sha256:" + "2" * 64)
    eventually(lambda: len(stage.hub.requests) >= polls + 6)
    assert proxy.writes[writes:] == []

    stage.kubectl("delete", "tenant/a")
    stage.refuses("a", status=401)
    assert stage.pods() == pods
    check_nothing_was_given_away(stage, pods, versions=1)
