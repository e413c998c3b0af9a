"""What the demo and the end-to-end tests ask a cluster about a CacheNamespace and its resources."""

import secrets

from kvscope.api import names
from kvscope.sandbox.kubectl import Kubectl, Object


def condition(found: Object, kind: str = "Ready") -> Object:
    """Empty unless the condition describes the present generation."""
    generation = found["metadata"].get("generation")
    conditions = found.get("status", {}).get("conditions", [])
    current = (
        c for c in conditions if c["type"] == kind and c.get("observedGeneration", generation) == generation
    )
    return next(current, {})


def is_ready(found: Object) -> bool:
    return condition(found).get("status") == "True"


def serves(found: Object, commit: str) -> bool:
    """Whether a Model or an Adapter is Ready at this commit."""
    return is_ready(found) and bool(found["status"]["resolved"]["revision"].endswith(f"@{commit}"))


def pods(kubectl: Kubectl, cache: str) -> list[Object]:
    """Without those that are being deleted."""
    found = kubectl.get("pods", "-l", f"{names.CACHE_NAMESPACE}={cache}")["items"]
    return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]


def restarts(kubectl: Kubectl, cache: str) -> dict[str, int]:
    """By pod name, so that the result is equal only while no pod or container has been replaced."""
    lists = ("initContainerStatuses", "containerStatuses")
    return {
        pod["metadata"]["name"]: sum(c["restartCount"] for name in lists for c in pod["status"].get(name, []))
        for pod in pods(kubectl, cache)
    }


def events(kubectl: Kubectl, name: str) -> list[str]:
    found = kubectl.get(
        "events", f"--field-selector=involvedObject.name={name},involvedObject.kind=CacheNamespace"
    )
    return [f"{event['reason']}: {event['message']}" for event in found["items"]]


def service_url(kubectl: Kubectl, name: str) -> str:
    spec = kubectl.get("service", name)["spec"]
    return f"http://{spec['clusterIP']}:{spec['ports'][0]['port']}"


def reconcile(kubectl: Kubectl, reference: str) -> None:
    """Has a source checked now, and not at its next interval."""
    kubectl("annotate", "--overwrite", reference, f"{names.RECONCILE}={secrets.token_hex(4)}")
