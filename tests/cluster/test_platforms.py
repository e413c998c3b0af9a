"""The operator on an API server that says that it is OpenShift."""

from kvscope.sandbox.resources import resource
from tests.support.operator import Operator
from tests.support.waiting import eventually

GROUP = "security.openshift.io"
CONSTRAINTS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": f"securitycontextconstraints.{GROUP}"},
    "spec": {
        "group": GROUP,
        "scope": "Cluster",
        "names": {"kind": "SecurityContextConstraints", "plural": "securitycontextconstraints"},
        "versions": [
            {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        ],
    },
}


def test_no_pod_names_a_user_unless_it_is_asked_to(plane, empty_stage, tmp_path):
    stage, own = empty_stage, {"runAsNonRoot": True, "supplementalGroups": [7]}
    plane.kubectl.install_crds([CONSTRAINTS])
    try:
        eventually(lambda: GROUP in plane.kubectl("api-versions"))
        with Operator(plane.kubeconfig, tmp_path / "log"):
            serving = stage.serve().kubectl.get("deployment/chat")["spec"]["template"]
            stage.kubectl.apply(
                resource("Model", "usual", source={"uri": "pvc://models/a"}),
                resource("Model", "own", source={"uri": "pvc://models/b", "job": {"securityContext": own}}),
            )
            eventually(lambda: len(stage.kubectl.get("jobs")["items"]) == 2)
            jobs = {
                job["metadata"]["ownerReferences"][0]["name"]: job["spec"]["template"]
                for job in stage.kubectl.get("jobs")["items"]
            }
    finally:
        plane.kubectl("delete", "crd", CONSTRAINTS["metadata"]["name"])
    for template in (serving, jobs["usual"]):
        assert set(template["spec"]["securityContext"]) == {
            "runAsNonRoot",
            "seccompProfile",
            "fsGroupChangePolicy",
        }
    assert jobs["own"]["spec"]["securityContext"] == own
    assert jobs["usual"]["metadata"]["annotations"] == {"sidecar.istio.io/nativeSidecar": "true"}
