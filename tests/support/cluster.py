"""The cluster that end-to-end tests run on: a sandbox, or any other that these variables describe.

KVSCOPE_E2E_KUBECONFIG     a cluster that runs the operator, and whose pod and Service IPs are reachable
KVSCOPE_E2E_HOST           an address of this machine at which its pods reach the servers that tests start
KVSCOPE_E2E_RUNTIME_IMAGE  the kvscope image, for the tests' own pods
KVSCOPE_E2E_SPEC           YAML merged into each CacheNamespace's spec: engine image, args and env, resources
"""

import contextlib
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from kvscope.sandbox.control_plane import kubernetes_programs
from kvscope.sandbox.kubectl import Kubectl
from kvscope.sandbox.node.images import RUNTIME_IMAGE


@dataclass(frozen=True)
class Cluster:
    kubectl: Kubectl
    host: str = "127.0.0.1"
    runtime_image: str = RUNTIME_IMAGE
    spec: dict = field(default_factory=dict)

    @classmethod
    def from_environment(cls):
        return cls(
            Kubectl(kubernetes_programs() / "kubectl", Path(os.environ["KVSCOPE_E2E_KUBECONFIG"])),
            os.environ["KVSCOPE_E2E_HOST"],
            os.environ["KVSCOPE_E2E_RUNTIME_IMAGE"],
            yaml.safe_load(os.environ.get("KVSCOPE_E2E_SPEC", "{}")),
        )

    @contextlib.contextmanager
    def namespace(self, purpose):
        """Gives kubectl in a new namespace that enforces Pod Security `restricted`."""
        name = f"{purpose}-{secrets.token_hex(3)}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        self.kubectl.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        kubectl = self.kubectl.within(name)
        try:
            kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=120s")
            yield kubectl
        finally:
            self.kubectl("delete", "namespace", name, "--wait=false")

    def container(self, script, *arguments, name="main", **fields):
        """Runs a Python script."""
        return {
            "name": name,
            "image": self.runtime_image,
            "command": ["python", "-u", "-c", script, *arguments],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            **fields,
        }


def pod(name, *containers, labels=None, **spec):
    security = {"runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {
            "containers": containers,
            "securityContext": security,
            "terminationGracePeriodSeconds": 1,
            **spec,
        },
    }


def claim(name):
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def merged(base, change):
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    return base | {key: merged(base.get(key), value) for key, value in change.items()}
