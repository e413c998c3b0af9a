"""What Argo CD, Flux and kubectl need of an operator."""

import json
import subprocess

import pytest
import yaml

from kvscope.api.kinds import KINDS
from kvscope.sandbox.installs import conda_programs
from kvscope.sandbox.resources import resource
from manifests.generate import ROOT
from tests.support import stand_in as fates
from tests.support.cluster import merged
from tests.support.models import tiny_adapter, tiny_model
from tests.support.waiting import eventually

CHAT = "cachenamespace/chat"
ALL = ("model/base", "adapter/support", "tenant/a", "sharingpolicy/everyone", CHAT)
CHILDREN = "deployments,replicasets,pods,services,poddisruptionbudgets,controllerrevisions,secrets"
TRACKING = {
    "labels": {"app.kubernetes.io/instance": "tracked", "kustomize.toolkit.fluxcd.io/name": "tracked"},
    "annotations": {"argocd.argoproj.io/tracking-id": "tracked"},
}
CHECKS = yaml.safe_load((ROOT / "gitops" / "argocd-cm.yaml").read_text())["data"]


@pytest.fixture(scope="module")
def operator(release, tmp_path_factory):
    with release.operator(tmp_path_factory.mktemp("operator")) as operator:
        yield operator


def repository(stage, **spec):
    stage.hub.commit("org/support", tiny_adapter(1))
    source = stage.source("support")
    adapter = resource("Adapter", "support", modelRef={"name": "base"}, source=source, interval="1s")
    # Values that the API server or the operator might be tempted to normalise.
    spec |= {"resources": {"requests": {"cpu": "1000m"}}, "cache": {"sizePerDevice": "1024Mi"}}
    return [merged(found, {"metadata": TRACKING}) for found in (*stage.manifests("a", **spec), adapter)]


def lua(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"[{lua(key)}]={lua(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ",".join(map(lua, value)) + "}"
    return json.dumps(value, ensure_ascii=False)


def health(stage, reference):
    """As Argo CD asks: Lua 5.1, with the object in `obj` and none of the libraries."""
    found = stage.kubectl.get(reference)
    script = f"""
        local function check() {CHECKS[f"resource.customizations.health.kvscope.dev_{found['kind']}"]} end
        getmetatable("").__index = nil
        local result = setfenv(check, {{obj = {lua(found)}, ipairs = ipairs}})()
        print(result.status .. ": " .. result.message)
    """
    program = conda_programs("lua=5.1") / "lua"
    return subprocess.run([program, "-"], input=script, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("server_side", [False, True])
def test_any_order_converges_and_leaves_no_diff(operator, stage, server_side):
    objects = repository(stage)
    if server_side:
        stage.kubectl.apply(*objects, server_side=True)
    else:
        # One by one, each before what it refers to.
        order = ["SharingPolicy", "Adapter", "CacheNamespace", "Tenant", "Model", "Secret"]
        for found in sorted(objects, key=lambda found: order.index(found["kind"])):
            stage.kubectl.apply(found)
    stage.status(CHAT, "Serving", version=1)
    stage.kubectl.wait_ready(*ALL, timeout=120)
    stage.refuses("a", status=None)

    document = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    assert stage.kubectl("diff", f"--server-side={server_side}", "-f-", stdin=document) == ""
    for found in stage.kubectl.get("kvscope")["items"]:
        assert found["metadata"]["generation"] == 1
        assert "finalizers" not in found["metadata"]

    children = stage.kubectl.get(CHILDREN, "-l=kvscope.dev/cache-namespace")["items"]
    assert len({child["kind"] for child in children}) == len(CHILDREN.split(","))
    assert "tracked" not in json.dumps([child["metadata"] for child in children])


def test_argo_cd_reads_each_state(operator, stage):
    assert len(CHECKS) == len(KINDS)
    stage.kubectl.apply(*repository(stage, rollout={"approval": "Manual"}))
    stage.status("adapter/support", "Serving")
    eventually(lambda: all(health(stage, reference).startswith("Healthy: ") for reference in ALL))

    stage.hub.commit("org/support", tiny_adapter(2))
    stage.status("adapter/support", "AwaitingApproval")
    assert health(stage, "adapter/support").startswith("Suspended: ")
    stage.hub.commit("org/base", tiny_model(2))
    eventually(lambda: "weights" in stage.status(CHAT, "AwaitingApproval")["message"])
    digest = stage.status(CHAT, "AwaitingApproval")["pending"]["digest"]
    assert health(stage, CHAT).startswith("Suspended: ") and digest in health(stage, CHAT)

    stage.stand_in.fates[stage.namespace] = {"phase": "Running"}
    stage.annotate(CHAT, "approve", digest)
    stage.status(CHAT, "Progressing", version=2)
    assert health(stage, CHAT).startswith("Progressing: ")

    stage.stand_in.fates[stage.namespace] = fates.UNSCHEDULABLE
    stage.kubectl("delete", "pods", "--all")
    stage.status(CHAT, "Unschedulable", condition="Stalled")
    assert health(stage, CHAT).startswith("Degraded: pod ")


def test_while_the_operator_is_down_an_edit_is_progressing_and_everything_can_be_deleted(operator, stage):
    """Stops the module's operator, so it stays last."""
    kubectl = stage.kubectl
    kubectl.apply(*repository(stage), resource("CacheNamespace", "other", modelRef={"name": "base"}))
    kubectl.wait_ready(*ALL, "cachenamespace/other", timeout=120)
    operator.stop(grace=30)

    kubectl.patch("tenant/a", {"spec": {"suspend": True}})
    kubectl.apply(resource("Model", "new", source=stage.source("base")))
    for reference in ("tenant/a", "model/new"):
        assert health(stage, reference).startswith("Progressing: Waiting")

    kubectl("delete", CHAT, "--cascade=foreground", "--timeout=120s")
    # The garbage collector does not wait for a child of which it has yet to hear.
    eventually(lambda: not kubectl.get(CHILDREN, "-l=kvscope.dev/cache-namespace=chat")["items"])
    kubectl("delete", "namespace", stage.namespace, "--timeout=120s")
