"""The output of a plan: what to write, and what to expect of pods."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from kvscope.api import names
from kvscope.api.base import amount_of
from kvscope.api.common import Resource
from kvscope.plan.core.world import Child, Manifest
from kvscope_runtime.contract.encoding import digest_of, short


@dataclass(frozen=True)
class Event:
    about: Resource
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Apply:
    manifest: Manifest = field(repr=False)
    existing: Child | None
    """Without one, the name must be free: kvscope takes over no object that it does not own."""
    events: tuple[Event, ...] = ()
    """To emit once it is written."""


@dataclass(frozen=True)
class Delete:
    child: Child


@dataclass(frozen=True)
class SetServing:
    """Moves a pod into or out of the Services."""

    child: Child
    serving: bool
    events: tuple[Event, ...] = ()


@dataclass(frozen=True)
class SetGroup:
    """Labels a leader, which is born with the labels of all its Deployment's pods."""

    child: Child
    group: str


@dataclass(frozen=True)
class Annotate:
    """Tells a pod something, through a downward API volume."""

    child: Child
    key: str
    value: str


@dataclass(frozen=True)
class Adopt:
    child: Child
    owner: Resource


Write = Apply | Delete | SetServing | SetGroup | Annotate | Adopt


@dataclass(frozen=True)
class Expectation:
    """The bundle that a pod should confirm."""

    name: str
    ip: str
    ready: bool
    serial: int
    token: str = field(repr=False)
    timeout: float


def owner_references(owner: Resource) -> list[Manifest]:
    return [{**owner.reference(), "controller": True}]


def child_manifest(
    owner: Resource,
    api_version: str,
    kind: str,
    name: str,
    *,
    labels: dict[str, str] | None = None,
    annotations: dict[str, str] | None = None,
    **body: Any,
) -> Manifest:
    """The owner's labels are not copied: a GitOps tool would take the child for its own and prune it."""
    metadata = {
        "name": name,
        "namespace": owner.metadata.namespace,
        "labels": {**(labels or {}), names.MANAGED_BY: names.MANAGER, names.CACHE_NAMESPACE: owner.name},
        "annotations": annotations or {},
        "ownerReferences": owner_references(owner),
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def apply_if_changed(manifest: Manifest, existing: Child | None, *, applied: Collection[str]) -> list[Write]:
    """The annotation shows a change of plan, and the comparison an edit by hand.

    A difference that the operator's own write left is an admission webhook's, and is not fought.
    """
    digest = _plan_digest(manifest)
    annotations = {**manifest["metadata"]["annotations"], names.APPLIED: digest}
    manifest = {**manifest, "metadata": {**manifest["metadata"], "annotations": annotations}}
    same_plan = existing is not None and existing.annotation(names.APPLIED) == digest
    if existing and same_plan and (existing.edition in applied or covers(existing.manifest, manifest)):
        return []
    return [Apply(manifest, existing)]


def was_planned_as(existing: Child, manifest: Manifest) -> bool:
    return existing.annotation(names.APPLIED) == _plan_digest(manifest)


def _plan_digest(manifest: Manifest) -> str:
    return short(digest_of(manifest))


def covers(actual: Any, wanted: Any) -> bool:
    """Whether `actual` is `wanted` as the API server stores it: defaulted, trimmed and normalised."""
    if isinstance(wanted, dict):
        actual = actual or {}
        return isinstance(actual, dict) and all(covers(actual.get(k), v) for k, v in wanted.items())
    if isinstance(wanted, list):
        actual = actual or []
        return isinstance(actual, list) and len(actual) == len(wanted) and all(map(covers, actual, wanted))
    if actual == wanted or (actual is None and not wanted):
        return True
    try:
        return amount_of(actual) == amount_of(wanted)
    except ValueError:
        return False
