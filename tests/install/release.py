"""The chart as a Helm release on an API server without a node, and the operator that it describes."""

import json
import subprocess

from manifests.generate import CHART, NAMESPACE, helm
from tests.support.operator import Operator


class Release:
    def __init__(self, plane, namespace=NAMESPACE):
        self.plane = plane
        self.kubectl = plane.kubectl.within(namespace)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": namespace, "labels": labels}
        self.kubectl.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}, server_side=True)

    def install(self, chart=CHART, **values):
        self.helm("upgrade", "--install", "kvscope", chart, "--values=-", stdin=json.dumps(values))
        return self

    def helm(self, *arguments, stdin=""):
        where = [f"--kubeconfig={self.plane.kubeconfig}", f"--namespace={self.kubectl.namespace}"]
        done = subprocess.run([helm(), *where, *arguments], input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def operator(self, folder):
        """With the Deployment's account and settings, but for those that keep a test on this machine."""
        # An earlier test's operator may have been killed while it held the Lease.
        self.kubectl("delete", "leases", "--all")
        pod = self.kubectl.get("deployment/kvscope-operator")["spec"]["template"]["spec"]
        token = self.kubectl("create", "token", pod["serviceAccountName"]).strip()
        settings = {
            variable["name"].removeprefix("KVSCOPE_").lower(): variable.get("value", self.kubectl.namespace)
            for variable in pod["containers"][0]["env"]
            if variable["name"] != "KVSCOPE_ALLOWED_ENDPOINTS"
        }
        kubeconfig = self.plane.write_kubeconfig(folder / "kubeconfig", token=token)
        return Operator(kubeconfig, folder / "operator.log", leader_election="true", **settings)

    def may(self, verb, resource, *, namespace):
        account = f"system:serviceaccount:{self.kubectl.namespace}:kvscope-operator"
        return may(self.kubectl.within(namespace), account, verb, resource)


def may(kubectl, user, verb, resource):
    """`resource` is `plural[.group][/subresource]`."""
    name, _, subresource = resource.partition("/")
    plural, _, group = name.partition(".")
    asked = {"verb": verb, "resource": plural, "group": group, "subresource": subresource}
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SubjectAccessReview",
        "spec": {"user": user, "resourceAttributes": asked | {"namespace": kubectl.namespace}},
    }
    return json.loads(kubectl("create", "-f-", "-ojson", stdin=json.dumps(review)))["status"]["allowed"]
