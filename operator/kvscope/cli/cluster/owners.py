"""Which tool manages an object, by the marks that it leaves."""

from kvscope.plan.core.world import Manifest

_MARKS = {
    "argocd.argoproj.io/tracking-id": "Argo CD",
    "argocd.argoproj.io/instance": "Argo CD",
    "kustomize.toolkit.fluxcd.io/name": "Flux",
    "helm.toolkit.fluxcd.io/name": "Flux",
    "meta.helm.sh/release-name": "Helm",
}
_MANAGERS = {"argocd-controller": "Argo CD", "argocd-application-controller": "Argo CD"}


def owner_of(manifest: Manifest) -> str | None:
    """The tool that would undo a change by hand."""
    metadata = manifest["metadata"]
    marks = {**metadata.get("labels", {}), **metadata.get("annotations", {})}
    owners = [tool for mark, tool in _MARKS.items() if mark in marks]
    owners += [_MANAGERS.get(entry.get("manager"), "") for entry in metadata.get("managedFields", ())]
    owners += [f"{r['kind']} {r['name']}" for r in metadata.get("ownerReferences", ()) if r.get("controller")]
    return next(filter(None, owners), None)
