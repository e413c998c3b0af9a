"""The input of a plan: one Kubernetes namespace as it was read, and what is known from outside it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kvscope.api import names
from kvscope.api.adapter import Adapter
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.common import KeyReference, Reference, Resource
from kvscope.api.model import Model
from kvscope.api.selector import Selector
from kvscope.api.sharing_policy import SharingPolicy
from kvscope.api.tenant import Tenant
from kvscope.plan.core.faults import Faults
from kvscope.plan.core.lookups import Answer, Lookup
from kvscope.plan.core.stored import BundleSet, RollRecord
from kvscope.plan.core.verdicts import Blocked, Verdict, stalled
from kvscope_runtime.contract.pod import PodReport

Manifest = dict[str, Any]


@dataclass(frozen=True)
class Defaults:
    engine_image: str
    runtime_image: str
    assigned_users: bool = False
    """The cluster gives pods their user and group."""
    router_image: str = "docker.io/haproxytech/haproxy-debian:3.0"


@dataclass(frozen=True)
class Child:
    """An object that carries the operator's labels. A ControllerRevision or bundle comes decoded."""

    manifest: Manifest
    record: RollRecord | None = None
    bundles: BundleSet | None = None

    @property
    def kind(self) -> str:
        return str(self.manifest["kind"])

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.manifest["metadata"]["uid"])

    @property
    def status(self) -> Manifest:
        return self.manifest.get("status") or {}

    @property
    def edition(self) -> str:
        """Changes with every edit, but not with a status where the kind keeps that apart."""
        metadata = self.manifest["metadata"]
        return f"{self.uid}/{metadata.get('generation') or metadata['resourceVersion']}"

    @property
    def terminating(self) -> bool:
        return "deletionTimestamp" in self.manifest["metadata"]

    @property
    def ready(self) -> bool:
        return self.condition("Ready").get("status") == "True" and not self.terminating

    def label(self, key: str) -> str | None:
        return self.manifest["metadata"].get("labels", {}).get(key)  # type: ignore[no-any-return]

    def annotation(self, key: str) -> str | None:
        return self.manifest["metadata"].get("annotations", {}).get(key)  # type: ignore[no-any-return]

    def condition(self, kind: str) -> Manifest:
        return next((c for c in self.status.get("conditions", ()) if c["type"] == kind), {})

    @property
    def owners(self) -> set[str]:
        return {reference["uid"] for reference in self.manifest["metadata"].get("ownerReferences", ())}


@dataclass(frozen=True)
class Contact:
    """What calling a pod has shown."""

    report: PodReport | None = None
    """The last answer, if there was one."""
    error: str | None = None
    """Set when the latest call failed."""
    overdue: bool = False
    """It has failed to confirm for longer than `runtime.confirmTimeout`."""


@dataclass(frozen=True)
class Unreadable:
    """A resource that its CRD admitted and this release cannot parse."""

    resource: Resource
    """Its metadata and conditions alone."""
    spec: Manifest
    error: str


@dataclass
class World:
    namespace: str
    now: float
    defaults: Defaults
    root_key: bytes = field(repr=False)
    draw: Callable[[], str]
    """Gives a new random token."""
    models: dict[str, Model] = field(default_factory=dict)
    adapters: dict[str, Adapter] = field(default_factory=dict)
    tenants: dict[str, Tenant] = field(default_factory=dict)
    policies: dict[str, SharingPolicy] = field(default_factory=dict)
    caches: dict[str, CacheNamespace] = field(default_factory=dict)
    unreadable: list[Unreadable] = field(default_factory=list)
    secrets: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict, repr=False)
    config_maps: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict, repr=False)
    children: Mapping[str, list[Child]] = field(default_factory=dict, repr=False)
    """By the name of their CacheNamespace."""
    network_policies: list[Child] = field(default_factory=list, repr=False)
    """Those that are not the operator's."""
    contacts: Mapping[str, Contact] = field(default_factory=dict)
    """By pod uid; absent until the first call has ended."""
    failures: Mapping[str, Verdict] = field(default_factory=dict)
    """By CacheNamespace uid: why a write of the last plan failed."""
    applied: Collection[str] = ()
    """The editions in which the operator's own writes left children."""
    answers: Mapping[str, Answer] = field(default_factory=dict, repr=False)
    asked: dict[str, Lookup] = field(default_factory=dict, repr=False)
    faults: Faults = field(default_factory=Faults, repr=False)

    def resources(self) -> list[Resource]:
        kinds = (self.models, self.adapters, self.tenants, self.policies, self.caches)
        return [*(r for kind in kinds for r in kind.values()), *(u.resource for u in self.unreadable)]

    def ask(self, lookup: Lookup) -> Answer | None:
        """Notes the question; None until the first attempt at it has ended."""
        key = lookup.key
        self.asked[key] = lookup
        return self.answers.get(key)

    def secret(self, ref: Reference) -> Mapping[str, bytes]:
        return _watched("Secret", ref.name, self.secrets)

    def secret_text(self, ref: Reference, key: str) -> str:
        return _text("Secret", ref.name, key, self.secret(ref))

    def config_text(self, ref: KeyReference) -> str:
        return _text("ConfigMap", ref.name, ref.key, _watched("ConfigMap", ref.name, self.config_maps))

    def certificates(self, ref: Reference | None) -> str | None:
        return self.secret_text(ref, "ca.crt") if ref else None

    def tenants_matching(self, selector: Selector) -> list[str]:
        """Indexed, so that many policies over many Tenants cost their sum and not their product."""
        groups = [self._tenants_by_label.get(label, []) for label in selector.match_labels.items()]
        candidates = min(groups, key=len) if groups else sorted(self.tenants)
        return [name for name in candidates if selector.matches(self.tenants[name].metadata.labels)]

    @cached_property
    def _tenants_by_label(self) -> dict[tuple[str, str], list[str]]:
        index: dict[tuple[str, str], list[str]] = {}
        for name in sorted(self.tenants):
            for label in self.tenants[name].metadata.labels.items():
                index.setdefault(label, []).append(name)
        return index

    @cached_property
    def adapters_by_model(self) -> dict[str, list[Adapter]]:
        index: dict[str, list[Adapter]] = {}
        for adapter in self.adapters.values():
            index.setdefault(adapter.spec.model_ref.name, []).append(adapter)
        return index

    @cached_property
    def secret_origins(self) -> dict[str, set[tuple[str, ...]]]:
        """For each Secret that a source names, the endpoints that it is meant for."""
        sources = [source for m in self.models.values() for source in (m.spec.source, m.spec.tokenizer)]
        origins: dict[str, set[tuple[str, ...]]] = {}
        for source in (*sources, *(adapter.spec.source for adapter in self.adapters.values())):
            if source and source.secret_ref:
                origins.setdefault(source.secret_ref.name, set()).add(source.origin)
        return origins


def selected(selector: Selector | None, world: World) -> tuple[str, ...] | None:
    """The names of the Tenants that it selects; None for all."""
    if selector is None or selector == Selector():
        return None
    return tuple(world.tenants_matching(selector))


def _watched(kind: str, name: str, objects: Mapping[str, Mapping[str, bytes]]) -> Mapping[str, bytes]:
    if name not in objects:
        label = f"{names.WATCH}={names.WATCH_USER}"
        raise Blocked(
            stalled(
                f"{kind}Missing",
                f"{kind} {name} is missing or lacks the label {label}; create it with that label, "
                f"or run: kubectl label {kind.lower()} {name} {label}",
            )
        )
    return objects[name]


def _text(kind: str, name: str, key: str, entries: Mapping[str, bytes]) -> str:
    if key not in entries:
        raise Blocked(stalled(f"{kind}Invalid", f"{kind} {name} has no entry {key!r}; add it"))
    try:
        return entries[key].decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        message = f"the entry {key!r} of {kind} {name} is not UTF-8 text; save it as UTF-8"
        raise Blocked(stalled(f"{kind}Invalid", message)) from None
