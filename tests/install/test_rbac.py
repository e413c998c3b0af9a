"""The operator under exactly the chart's roles."""

import re

from kvscope.sandbox.resources import resource
from manifests.generate import render
from tests.install.release import Release, may
from tests.support.models import tiny_model
from tests.support.waiting import eventually


def refusals(kubectl):
    """How many calls, of anyone's, the API server has not authorized."""
    pattern = r'^authorization_attempts_total\{result="(?:denied|no-opinion)"\} (\d+)'
    return sum(map(int, re.findall(pattern, kubectl("get", "--raw=/metrics"), re.MULTILINE)))


def make_every_kind_of_call(stage):
    kubectl = stage.kubectl
    kubectl.apply(
        resource("Tenant", "robot", serviceAccounts=[{"name": "default"}]),
        resource("Model", "on-a-claim", source={"uri": "pvc://models/base"}),
    )
    stage.serve("a")
    stage.status("tenant/robot", "Enforced")

    stage.hub.commit("org/base", tiny_model(2))
    stage.status("cachenamespace/chat", "Serving", version=2)
    eventually(lambda: len(kubectl.get("secrets", "-l=kvscope.dev/watch=bundle")["items"]) == 1)
    assert stage.events("NewVersion")
    kubectl("delete", "secret", "a-keys")
    stage.refuses("a", status=401)

    # No node runs the Job. Told that it is done, the operator reads its empty log and deletes it.
    job = eventually(lambda: kubectl.get("jobs")["items"][0])["metadata"]
    pod = eventually(lambda: kubectl.get("pods", f"-l=job-name={job['name']}")["items"][0])["metadata"]
    kubectl("patch", "pod", pod["name"], "--subresource=status", '-p={"status": {"phase": "Succeeded"}}')
    eventually(lambda: job["uid"] not in kubectl("get", "jobs", "-ojson"))


def test_the_cluster_wide_roles_are_enough(release, stage, tmp_path):
    before = refusals(release.kubectl)
    operator = release.operator(tmp_path)
    with operator:
        make_every_kind_of_call(stage)
        operator.stop(grace=30)
    assert refusals(release.kubectl) == before, operator.log.read_text()
    assert not release.kubectl.get("lease/kvscope-operator")["spec"].get("holderIdentity")

    for call in ("create pods/exec", "delete pods", "patch tenants.kvscope.dev", "patch configmaps"):
        assert not release.may(*call.split(), namespace=stage.namespace), call


def test_roles_alone_are_enough_and_reach_no_other_namespace(release, stage, tmp_path):
    values = {"watchNamespaces": [stage.namespace], "crds": {"install": False}}
    assert {found["kind"] for found in render(values)} == {
        "ServiceAccount",
        "Role",
        "RoleBinding",
        "Deployment",
    }
    confined = Release(release.plane, "confined").install(**values)
    before = refusals(release.kubectl)
    with confined.operator(tmp_path) as operator:
        make_every_kind_of_call(stage)
    assert refusals(release.kubectl) == before, operator.log.read_text()

    assert confined.may("list", "secrets", namespace=stage.namespace)
    assert not confined.may("list", "secrets", namespace="default")
    assert not confined.may("list", "secrets", namespace="confined")


def test_a_namespaces_viewers_and_editors_get_the_kinds_but_not_their_status(release):
    kubectl = release.plane.kubectl
    for role, user in (("view", "viewer"), ("edit", "editor")):
        kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={user}")
    eventually(lambda: may(kubectl, "editor", "create", "sharingpolicies.kvscope.dev"))
    eventually(lambda: may(kubectl, "viewer", "list", "sharingpolicies.kvscope.dev"))
    assert not may(kubectl, "viewer", "create", "sharingpolicies.kvscope.dev")
    assert not may(kubectl, "editor", "patch", "models.kvscope.dev/status")
