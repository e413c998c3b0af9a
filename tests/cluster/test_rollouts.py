"""Versions and rolls, with the real Deployment controller."""

import pytest

from kvscope.sandbox.resources import resource, secret
from tests.support import stand_in
from tests.support.models import tiny_model
from tests.support.waiting import eventually

CHAT = "cachenamespace/chat"


def names(stage):
    return {pod.name for pod in stage.pods()}


def test_new_weights_roll_and_a_readme_does_not(stage):
    stage.serve("a")
    first, salt = names(stage), stage.salt("a")

    commit = stage.hub.commit("org/base", {"README.md": b"new words"})
    stage.status(CHAT, "Serving", version=1, modelRevision=f"main@{commit}")
    assert (names(stage), stage.salt("a")) == (first, salt)

    stage.hub.commit("org/base", tiny_model(2))
    status = stage.status(CHAT, "Serving", version=2)
    assert status["lastRoll"]["cause"].startswith("weights changed")
    assert stage.events("NewVersion")[-1].startswith("version 2: weights changed")
    eventually(lambda: not names(stage) & first)
    assert stage.salt("a") not in (salt, 401, 403)
    eventually(lambda: len(stage.kubectl.get("secrets", "-l=kvscope.dev/watch=bundle")["items"]) == 1)


@pytest.mark.parametrize(
    ("fate", "reason", "words"),
    [
        (stand_in.UNSCHEDULABLE, "Unschedulable", "Insufficient gpu"),
        (stand_in.crashing("Traceback\nCUDA out of memory\n"), "PodCrashing", "code 1: CUDA out of memory"),
    ],
)
def test_a_stuck_roll_names_its_cause_and_the_old_version_still_gets_revocations(stage, fate, reason, words):
    stage.serve("a", "b")
    old = names(stage)
    stage.stand_in.fates[stage.namespace] = fate
    stage.hub.commit("org/base", tiny_model(2))
    assert words in stage.status(CHAT, reason, condition="Stalled", version=2)["message"]

    stage.kubectl.patch("tenant/a", {"spec": {"suspend": True}})
    stage.status("tenant/a", "Suspended")
    assert stage.salt("a") == 403
    assert isinstance(stage.salt("b"), str)

    stage.hub.commit("org/base", tiny_model(1))
    stage.status(CHAT, "Serving", version=3)
    assert names(stage) == old


def test_a_roll_past_its_deadline_is_stalled(stage):
    stage.serve(rollout={"progressDeadline": "2s"})
    stage.stand_in.fates[stage.namespace] = {"phase": "Running"}
    stage.hub.commit("org/base", tiny_model(2))
    stage.status(CHAT, "ProgressDeadlineExceeded", condition="Stalled", readyReplicas=1)


def test_approval_names_a_digest_and_holds_up_neither_scaling_nor_revocation(stage):
    stage.serve("a", rollout={"approval": "Manual"})
    stage.hub.commit("org/base", tiny_model(2))
    reviewed = stage.status(CHAT, "AwaitingApproval", version=1)["pending"]

    stage.hub.commit("org/base", tiny_model(3))
    pending = eventually(lambda: (now := stage.status(CHAT)["pending"]) != reviewed and now)
    stage.annotate(CHAT, "approve", reviewed["digest"])
    stage.kubectl("scale", CHAT, "--replicas=2")
    stage.kubectl("delete", "tenant/a")
    stage.status(CHAT, "AwaitingApproval", version=1, readyReplicas=2, lastHandledApprove=reviewed["digest"])
    stage.refuses("a", status=401)

    stage.annotate(CHAT, "approve", pending["digest"])
    stage.status(CHAT, "Serving", version=2, pending=None)
    scale = stage.kubectl.get(CHAT, "--subresource=scale")["status"]
    assert scale == {"replicas": 2, "selector": "kvscope.dev/cache-namespace=chat"}


def test_a_pinned_version_returns_although_the_alias_has_moved(stage):
    first = stage.serve().status(CHAT)
    stage.hub.commit("org/base", tiny_model(2))
    stage.status(CHAT, "Serving", version=2)

    stage.kubectl.patch(CHAT, {"spec": {"rollout": {"pinnedVersion": 7}}})
    assert "one of: 1, 2" in stage.status(CHAT, "VersionNotFound", version=2)["message"]
    stage.kubectl.patch(CHAT, {"spec": {"rollout": {"pinnedVersion": 1}}})
    stage.status(CHAT, "Serving", version=1, identity=first["identity"], modelRevision=first["modelRevision"])
    stage.kubectl.patch(CHAT, {"spec": {"rollout": {"pinnedVersion": None}}})
    stage.status(CHAT, "Serving", version=3)


def test_an_adapter_switches_without_a_restart_and_a_broken_revision_leaves_the_old_one(stage):
    stage.serve("a", replicas=2)
    pods = names(stage)
    stage.adapter("support")
    first = stage.status("adapter/support", "Serving", loadedPods=2)["resolved"]["digest"]

    stage.adapter("other", seed=2)
    broken = stage.status("adapter/other", "Serving")["resolved"]["digest"]
    stage.kubectl("delete", "adapter/other")
    eventually(lambda: all(len(pod.bundle.adapters) == 1 for pod in stage.pods()))
    stage.stand_in.broken_adapters.add(broken)
    stage.adapter("support", seed=2)
    assert "rank too high" in stage.status("adapter/support", "LoadFailed")["message"]
    assert [pod.bundle.adapters[0].active for pod in stage.pods()] == [first, first]
    stage.status(CHAT, "Serving")

    stage.adapter("support", seed=3)
    third = stage.status("adapter/support", "Serving")["resolved"]["digest"]
    for pod in stage.pods():
        assert [revision.digest for revision in pod.bundle.adapters[0].revisions] == [third]
    assert third not in (first, broken)
    stage.stand_in.broken_adapters.clear()
    assert names(stage) == pods


def test_a_failing_source_says_what_to_do_and_serving_goes_on(stage):
    good = stage.serve("a").status("model/base")["resolved"]
    pods = names(stage)

    stage.hub.repository("org/base").token = "right"
    assert good["revision"] in stage.status(CHAT, condition="SourceStale")["message"]
    assert "org/base" in stage.status("model/base", resolved=good)["message"]
    stage.kubectl.patch("model/base", {"spec": {"source": {"secretRef": {"name": "token"}}}})
    assert "kvscope.dev/watch=true" in stage.status("model/base", "SecretMissing")["message"]
    stage.status(CHAT, "Serving", version=1)

    stage.kubectl.apply(secret("token", token="\ufeffright\r\n"))
    stage.status("model/base", "Resolved")
    assert names(stage) == pods


def test_reconcile_polls_now_and_is_echoed(stage):
    stage.hub.commit("org/slow", tiny_model(1))
    stage.kubectl.apply(resource("Model", "slow", source=stage.source("slow"), interval="24h"))
    stage.status("model/slow", "Resolved")
    commit = stage.hub.commit("org/slow", tiny_model(2))
    stage.annotate("model/slow", "reconcile", "now")
    assert stage.status("model/slow", lastHandledReconcile="now")["resolved"]["revision"] == f"main@{commit}"


def test_an_object_of_the_same_name_is_never_taken_over(stage):
    stage.kubectl("create", "service", "clusterip", "chat", "--tcp=80")
    theirs = stage.kubectl.get("service/chat")
    stage.kubectl.apply(*stage.manifests())
    assert "Service chat" in stage.status(CHAT, "NameTaken", condition="Stalled")["message"]
    assert stage.kubectl.get("service/chat") == theirs
    stage.kubectl("delete", "service/chat")
    stage.status(CHAT, "Serving")


def test_a_pod_template_that_the_api_server_refuses_is_reported_and_can_be_mended(stage):
    stage.serve("a")
    stage.kubectl.patch(CHAT, {"spec": {"podTemplate": {"spec": {"tolerations": [{"operator": "Maybe"}]}}}})
    assert "tolerations" in stage.status(CHAT, "WriteFailed", condition="Stalled")["message"]
    stage.kubectl.patch("tenant/a", {"spec": {"suspend": True}})
    stage.refuses("a", status=403)
    stage.kubectl.patch(CHAT, {"spec": {"podTemplate": None}})
    stage.status(CHAT, "Serving", version=1)


def test_additions_reach_restricted_pods_and_the_service_and_then_nothing_is_written(stage, operator):
    stage.kubectl("label", "namespace", stage.namespace, "pod-security.kubernetes.io/enforce=restricted")
    hardened = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    sidecar = {
        "name": "logs",
        "image": "logs:1",
        "securityContext": hardened,
        "ports": [{"containerPort": 90}],
    }
    toleration = {"key": "nvidia.com/gpu", "operator": "Exists"}
    stage.kubectl.apply(secret("tls", **{"tls.crt": "certificate", "tls.key": "key"}))
    stage.serve(
        engine={"tensorParallelSize": 8, "args": ["--seed", "$(HOME)"], "env": [{"name": "EMPTY"}]},
        resources={"limits": {"nvidia.com/gpu": 8, "memory": "1024Mi", "cpu": "2000m"}},
        podTemplate={
            "metadata": {"labels": {"team": "ml"}},
            "spec": {"tolerations": [toleration], "containers": [sidecar]},
        },
        service={"port": 443, "annotations": {"a": "b"}, "tls": {"secretRef": {"name": "tls"}}},
        rollout={"maxSurge": 0, "drainTimeout": "10m"},
    )
    (pod,) = stage.kubectl.get("pods")["items"]
    engine = pod["spec"]["containers"][0]
    assert [c["name"] for c in pod["spec"]["containers"]] == ["engine", "fetcher", "logs"]
    assert {"--tensor-parallel-size=8", "--seed=$$(HOME)", "--shutdown-timeout=600"} <= set(engine["args"])
    assert engine["resources"]["limits"]["nvidia.com/gpu"] == "8"
    assert engine["startupProbe"]["periodSeconds"] * engine["startupProbe"]["failureThreshold"] > 20 * 60
    assert pod["spec"]["terminationGracePeriodSeconds"] > 600
    assert toleration in pod["spec"]["tolerations"] and pod["metadata"]["labels"]["team"] == "ml"
    assert not any("projected" in volume for volume in pod["spec"]["volumes"])
    strategy = stage.kubectl.get("deployment/chat")["spec"]["strategy"]["rollingUpdate"]
    assert strategy == {"maxSurge": 0, "maxUnavailable": 1}
    assert stage.kubectl.get("pdb/chat")["spec"]["maxUnavailable"] == 1
    assert [port["targetPort"] for port in stage.kubectl.get("service/chat")["spec"]["ports"]] == [8000]
    assert stage.status(CHAT)["endpoint"] == f"https://chat.{stage.namespace}.svc:443"

    writes = operator.writes()
    stage.annotate(CHAT, "reconcile", "again")
    stage.status(CHAT, "Serving", lastHandledReconcile="again")
    assert operator.writes() == writes + 1


def test_children_edited_or_deleted_by_hand_are_restored(stage):
    stage.serve("a", "b")
    stage.kubectl("delete", "service/chat", "pdb/chat")
    stage.kubectl("scale", "deployment/chat", "--replicas=3")
    stage.kubectl("set", "env", "deployment/chat", "-c=engine", "VLLM_BATCH_INVARIANT=1")

    def restored():
        spec = stage.kubectl.get("deployment/chat")["spec"]
        assert "VLLM_BATCH_INVARIANT" not in str(spec) and spec["replicas"] == 1
        return len(stage.kubectl.get("services,pdb")["items"]) == 3

    eventually(restored, timeout=30)
    stage.status(CHAT, "Serving")
    pods, salt = names(stage), stage.salt("b")

    stage.kubectl("delete", "controllerrevisions", "--all")
    eventually(lambda: stage.kubectl.get("controllerrevisions")["items"])
    stage.kubectl("delete", "secrets", "-l=kvscope.dev/watch=bundle")
    stage.kubectl("delete", "tenant/a")
    stage.refuses("a", status=401)
    stage.status(CHAT, "Serving", version=1)
    assert names(stage) == pods
    assert stage.salt("b") not in (salt, 401, 403)
