"""Reads a Kubernetes namespace.

Watch events only say what to read again. Their content is never used: after a gap in a watch,
a store built from events still holds what was deleted meanwhile, and that could be a revoked Tenant.
"""

import asyncio
import base64
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any, NamedTuple

from pydantic import ValidationError

from kvscope.api import names
from kvscope.api.common import Metadata, Resource, Status
from kvscope.api.kinds import KINDS
from kvscope.controllers.kube import PAGE, Kube
from kvscope.controllers.memory import compact
from kvscope.plan.core.stored import BundleSet, RollRecord
from kvscope.plan.core.world import Child, Manifest, Unreadable, World


class Collection(NamedTuple):
    kind: str
    selector: str = ""


SECRETS = Collection("Secret", f"{names.WATCH}={names.WATCH_USER}")
CONFIG_MAPS = Collection("ConfigMap", f"{names.WATCH}={names.WATCH_USER}")
BUNDLES = Collection("Secret", f"{names.WATCH}={names.WATCH_BUNDLE}")
_WORKLOADS = ("Deployment", "StatefulSet", "Job")
CHILDREN = (
    BUNDLES,
    *(
        Collection(kind, f"{names.MANAGED_BY}={names.MANAGER}")
        for kind in (*_WORKLOADS, "ControllerRevision", "Service", "PodDisruptionBudget", "Pod")
    ),
    # All of them: a group's own must not open what the user's close.
    Collection("NetworkPolicy"),
)
ACCESS = (*map(Collection, ("Tenant", "SharingPolicy", "CacheNamespace")), SECRETS)
"""Where a revocation can come from."""
COLLECTIONS = (*map(Collection, KINDS), SECRETS, CONFIG_MAPS, *CHILDREN)
_NUMEROUS = (Collection("Tenant"), SECRETS)
"""Listing thousands takes seconds, so the few that events name are read alone."""
_MOST_READ_ALONE = 32
_NUMEROUS_PAGE = 500


class _Entry(NamedTuple):
    resource_version: str
    signature: int
    value: Any


@dataclass
class _Listing:
    started: float = 0.0
    entries: dict[str, _Entry] = field(default_factory=dict)


def signature(manifest: Mapping[str, Any]) -> int:
    """Changes with anything that a plan reads. The five kinds' statuses are the operator's own writes."""
    metadata = manifest["metadata"]
    if manifest["kind"] not in KINDS:
        return hash(metadata["resourceVersion"])
    marks = [tuple(sorted(metadata.get(key, {}).items())) for key in ("labels", "annotations")]
    return hash((metadata["uid"], metadata["generation"], metadata.get("deletionTimestamp"), *marks))


class Snapshot:
    def __init__(self, kube: Kube, namespace: str, listed: dict[Collection, _Listing] | None = None) -> None:
        self._kube = kube
        self._namespace = namespace
        self._listings = listed or {collection: _Listing() for collection in COLLECTIONS}
        self._stale = set(() if listed else COLLECTIONS)
        self._touched: dict[Collection, set[str]] = defaultdict(set)

    def invalidate(self, *collections: Collection) -> None:
        self._stale.update(collections)

    def touch(self, collection: Collection, name: str) -> None:
        self._touched[collection].add(name)
        if collection not in _NUMEROUS or len(self._touched[collection]) > _MOST_READ_ALONE:
            self._stale.add(collection)

    def holds(self, collection: Collection, manifest: Mapping[str, Any]) -> bool:
        entry = self._listings[collection].entries.get(manifest["metadata"]["name"])
        return entry is not None and entry.signature == signature(manifest)

    async def refresh(self) -> dict[Collection, float]:
        """Gives the collections that had changed, each with the time at which it was listed before."""
        stale, self._stale = list(self._stale), set()
        touched, self._touched = self._touched, defaultdict(set)
        singles = [(c, name) for c in touched.keys() - stale for name in touched[c]]
        try:
            listings, found = await asyncio.gather(
                asyncio.gather(*map(self._list, stale)), asyncio.gather(*starmap(self._list, singles))
            )
        except BaseException:
            self._stale.update(stale, touched)
            raise
        for (collection, name), listing in zip(singles, found, strict=True):
            self._listings[collection].entries.pop(name, None)
            self._listings[collection].entries.update(listing.entries)
        changed = {}
        for collection, listing in zip(stale, listings, strict=True):
            before = self._listings[collection]
            if before.started and _signatures(before) != _signatures(listing):
                changed[collection] = before.started
            self._listings[collection] = listing
        return changed

    def fill(self, world: World, *, latest: Callable[[Resource, float], Resource] = lambda r, _: r) -> None:
        """`latest` adds the status that was written since a resource was listed."""
        targets: dict[str, dict[str, Any]] = {
            "Model": world.models,
            "Adapter": world.adapters,
            "Tenant": world.tenants,
            "SharingPolicy": world.policies,
            "CacheNamespace": world.caches,
        }
        for kind, target in targets.items():
            listing = self._listings[Collection(kind)]
            for name, value in self._values(Collection(kind)):
                if isinstance(value, Unreadable):
                    world.unreadable.append(replace(value, resource=latest(value.resource, listing.started)))
                # What is being deleted grants nothing. A CacheNamespace may still have pods to tell.
                elif kind == "CacheNamespace" or not value.metadata.deletion_timestamp:
                    target[name] = latest(value, listing.started)
        world.secrets = {name: data for name, data in self._values(SECRETS) if data is not None}
        world.config_maps = {name: data for name, data in self._values(CONFIG_MAPS) if data is not None}
        children = defaultdict(list)
        for collection in CHILDREN:
            for _, child in self._values(collection):
                owner = (
                    child.label(names.CACHE_NAMESPACE) or child.label(names.JOB) or child.label(names.ROUTER)
                )
                if child.kind == "NetworkPolicy" and child.label(names.MANAGED_BY) != names.MANAGER:
                    world.network_policies.append(child)
                else:
                    children[owner].append(child)
        world.children = dict(children)

    def _values(self, collection: Collection) -> Iterator[tuple[str, Any]]:
        """By name, so that no message depends on what was read last."""
        entries = self._listings[collection].entries
        return ((name, entries[name].value) for name in sorted(entries))

    async def _list(self, collection: Collection, only: str = "") -> _Listing:
        known = self._listings[collection].entries
        listing = _Listing(time.monotonic())
        async for manifest in _manifests(self._kube, collection, self._namespace, only):
            name, version = manifest["metadata"]["name"], manifest["metadata"]["resourceVersion"]
            entry = known.get(name)
            if entry is None or entry.resource_version != version:
                entry = _Entry(version, signature(manifest), _decode(collection, manifest))
            listing.entries[name] = entry
        return listing


async def survey(kube: Kube, scope: str) -> dict[str, Snapshot]:
    """Every namespace in scope that holds any of the five kinds, with one listing of each collection in all.

    Hundreds of namespaces that each listed their own would keep a revocation waiting for the last of them.
    """
    started = time.monotonic()
    found: dict[str, dict[Collection, _Listing]] = defaultdict(
        lambda: {collection: _Listing(started) for collection in COLLECTIONS}
    )

    async def read(collection: Collection) -> None:
        async for manifest in _manifests(kube, collection, scope):
            metadata = manifest["metadata"]
            entry = _Entry(metadata["resourceVersion"], signature(manifest), _decode(collection, manifest))
            found[metadata["namespace"]][collection].entries[metadata["name"]] = entry

    await asyncio.gather(*map(read, COLLECTIONS))
    return {
        namespace: Snapshot(kube, namespace, listings)
        for namespace, listings in found.items()
        if any(listings[Collection(kind)].entries for kind in KINDS)
    }


def _manifests(kube: Kube, collection: Collection, namespace: str, only: str = "") -> AsyncIterator[Manifest]:
    size = _NUMEROUS_PAGE if collection in _NUMEROUS else PAGE
    return kube.list(collection.kind, namespace, selector=collection.selector, name=only, page_size=size)


def _signatures(listing: _Listing) -> set[int]:
    return {entry.signature for entry in listing.entries.values()}


def _decode(collection: Collection, manifest: Manifest) -> Any:
    if collection.kind in KINDS:
        return decode_resource(manifest)
    if collection in (SECRETS, CONFIG_MAPS):
        return None if "deletionTimestamp" in manifest["metadata"] else decode_entries(manifest)
    return decode_child(manifest)


def decode_resource(manifest: Manifest) -> Resource | Unreadable:
    kind = KINDS[manifest["kind"]]
    try:
        return compact(kind.model_validate(manifest))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except Exception as error:
        cause = f"its spec ({type(error).__name__})"
    status = Status()
    with contextlib.suppress(ValidationError):
        status = Status.model_validate(manifest.get("status", {}))
    shell = kind.model_construct(metadata=Metadata.model_validate(manifest["metadata"]), status=status)
    return Unreadable(shell, manifest.get("spec", {}), cause)


def decode_entries(manifest: Manifest) -> dict[str, bytes]:
    """The entries of a Secret or ConfigMap."""
    encoded, plain = ("data", "stringData") if manifest["kind"] == "Secret" else ("binaryData", "data")
    entries = {key: base64.b64decode(value) for key, value in (manifest.get(encoded) or {}).items()}
    return entries | {key: value.encode() for key, value in (manifest.get(plain) or {}).items()}


def decode_child(manifest: Manifest) -> Child:
    """What cannot be decoded stays a bare child: a bundle is then written anew, a record reported."""
    try:
        if manifest["kind"] == "ControllerRevision":
            return Child(manifest, record=RollRecord.model_validate(manifest.pop("data")))
        if manifest["kind"] == "Secret":
            stored = BundleSet.unpack(decode_entries({"kind": "Secret", "data": manifest.pop("data")}))
            compact(vars(stored))
            return Child(manifest, bundles=stored)
        return Child(compact(manifest))
    except Exception:
        return Child(manifest)
