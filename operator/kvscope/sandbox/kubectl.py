"""kubectl as a function, for any cluster."""

import json
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvscope.api.admission import admission_policy
from kvscope.sandbox.errors import SandboxError

Object = dict[str, Any]
"""A Kubernetes object, or a part of one, as JSON."""


class KubectlError(SandboxError):
    """Holds what kubectl printed."""


@dataclass(frozen=True)
class Kubectl:
    program: Path
    kubeconfig: Path
    namespace: str = "default"

    def __call__(self, *arguments: str, stdin: str = "") -> str:
        command = [
            str(self.program),
            f"--kubeconfig={self.kubeconfig}",
            f"--namespace={self.namespace}",
            f"--cache-dir={self.kubeconfig.with_name('kubectl-cache')}",
            *arguments,
        ]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        if done.returncode:
            raise KubectlError((done.stderr or done.stdout).strip())
        return done.stdout

    def within(self, namespace: str) -> "Kubectl":
        return replace(self, namespace=namespace)

    def apply(self, *objects: Object, server_side: bool = False) -> str:
        document = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self("apply", f"--server-side={str(server_side).lower()}", "-f", "-", stdin=document)

    def get(self, *arguments: str) -> Object:
        found: Object = json.loads(self("get", *arguments, "-o", "json"))
        return found

    def patch(self, reference: str, change: Object) -> str:
        return self("patch", reference, "--type=merge", "-p", json.dumps(change))

    def wait_ready(self, *references: str, timeout: int = 600) -> str:
        return self("wait", "--for=condition=Ready", f"--timeout={timeout}s", *references)

    def install_crds(self, crds: list[Object]) -> None:
        self.apply(*crds, *admission_policy(), server_side=True)
        names = [f"crd/{crd['metadata']['name']}" for crd in crds]
        self("wait", "--for=condition=Established", "--timeout=120s", *names)
