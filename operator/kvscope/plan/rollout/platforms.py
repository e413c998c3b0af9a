"""What CRI-O, OpenShift, Istio and tainted GPU nodes need of a pod."""

from kvscope.plan.core.world import Manifest

USER = 65532
JOB_ANNOTATIONS = {"sidecar.istio.io/nativeSidecar": "true"}
"""Injected as a plain container, Istio's proxy never exits, so the Job would never end."""


def qualified(image: str) -> str:
    """CRI-O refuses a name without its registry. The operator resolves such a name at Docker Hub."""
    first, slash, _ = image.partition("/")
    if not slash:
        return f"docker.io/library/{image}"
    return image if first == "localhost" or "." in first or ":" in first else f"docker.io/{image}"


def pod_security(*, assigned_users: bool) -> Manifest:
    """OpenShift gives each namespace a range of ids, and refuses a pod that asks for another."""
    ids = {} if assigned_users else {"runAsUser": USER, "runAsGroup": USER, "fsGroup": USER}
    return {
        "runAsNonRoot": True,
        **ids,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def device_tolerations(pod: Manifest) -> list[Manifest]:
    """What the ExtendedResourceToleration admission plugin adds to a pod for the devices that it asks for."""
    asked = {
        name
        for container in pod["containers"]
        for kind in ("limits", "requests")
        for name in (container.get("resources") or {}).get(kind) or ()
    }
    return [
        {"key": name, "operator": "Exists", "effect": "NoSchedule"}
        for name in sorted(asked)
        if "/" in name and "kubernetes.io/" not in name
    ]
