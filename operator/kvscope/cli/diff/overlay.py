"""Reads a namespace, and makes a second world in which the files are applied."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from kvscope.api import names
from kvscope.api.common import Resource
from kvscope.api.kinds import KINDS
from kvscope.api.selector import LABELS_EMPTIED, has_empty_labels
from kvscope.cli.diff.merging import applied, differences
from kvscope.cli.diff.report import NEW_CONTENT, Change, Unknown
from kvscope.cli.errors import CliError
from kvscope.cli.files.validation import Declared, is_watched, references
from kvscope.controllers import gather
from kvscope.plan.core.verdicts import listing, timestamp
from kvscope.plan.core.world import Manifest, Unreadable, World

Entries = dict[str, Mapping[str, bytes]]


@dataclass
class Worlds:
    before: World
    after: World
    changes: list[Change] = field(default_factory=list)
    not_in_files: list[str] = field(default_factory=list)
    hidden: set[str] = field(default_factory=set)
    """Secrets that exist as stand-ins only, since the user may not read them or the files encrypt them."""
    unknown: list[Unknown] = field(default_factory=list)


class Baseline(Protocol):
    @property
    def is_whole(self) -> bool:
        """What it lacks does not exist."""

    async def read(self) -> tuple[World, bool]:
        """And whether Secrets may be read."""

    async def list(self, kind: str, selector: str = "") -> dict[str, Manifest]:
        """By name, with the record of who set each field."""

    async def get(self, kind: str, name: str) -> Manifest | None: ...


async def overlay(baseline: Baseline, objects: Sequence[Declared], *, prune: bool) -> Worlds:
    before, may_read_secrets = await baseline.read()
    worlds = Worlds(before, _copy_of(before))
    for kind in KINDS:
        declared = [each for each in objects if each.kind == kind]
        live = await baseline.list(kind) if declared else {}
        for each in declared:
            _apply_resource(worlds, each, live.get(each.name))
        for name in sorted(of_kind(before, kind).keys() - {each.name for each in declared}):
            if prune:
                del of_kind(worlds.after, kind)[name]
                worlds.changes.append(Change("delete", kind, name))
            else:
                worlds.not_in_files.append(f"{kind} {name}")
    for kind, selector in (gather.SECRETS, gather.CONFIG_MAPS):
        declared = [each for each in objects if each.kind == kind]
        readable = declared and (may_read_secrets or kind != "Secret")
        watched = await baseline.list(kind, selector) if readable else None
        for each in declared:
            await _apply_data(baseline, worlds, each, watched)
    _hide_unseen(worlds, may_read_secrets=may_read_secrets, is_whole=baseline.is_whole)
    return worlds


def _copy_of(world: World) -> World:
    maps = ("models", "adapters", "tenants", "policies", "caches", "secrets", "config_maps", "children")
    copies: dict[str, Any] = {name: dict(getattr(world, name)) for name in maps}
    return replace(world, **copies, asked={})


def of_kind(world: World, kind: str) -> dict[str, Any]:
    maps = (world.models, world.adapters, world.tenants, world.policies, world.caches)
    found: dict[str, Any] = dict(zip(KINDS, maps, strict=True))[kind]  # type: ignore[assignment]
    return found


def _apply_resource(worlds: Worlds, declared: Declared, live: Manifest | None) -> None:
    kind, name = declared.kind, declared.name
    old = of_kind(worlds.before, kind).get(name)
    if old is None or live is None:
        born = {"uid": f"new/{kind}/{name}", "creationTimestamp": timestamp(worlds.before.now)}
        live = {"metadata": {"name": name, "namespace": worlds.before.namespace, **born}}
    elif has_empty_labels(declared.manifest.get("spec", {})) and not has_empty_labels(live.get("spec", {})):
        raise CliError(f"{kind} {name} would be refused: {LABELS_EMPTIED}")
    new = gather.decode_resource(applied(declared.manifest, live))
    if isinstance(new, Unreadable):
        raise CliError(f"{kind} {name} would be invalid once merged with the live object: {new.error}")
    of_kind(worlds.after, kind)[name] = new
    if old is None:
        worlds.changes.append(Change("create", kind, name))
    elif fields := list(differences(_meaning(old), _meaning(new))):
        worlds.changes.append(Change("update", kind, name, fields))


def _meaning(resource: Resource) -> Manifest:
    """Of the annotations, only kvscope's own mean anything to it."""
    content = resource.dump()
    requests = {k: v for k, v in resource.metadata.annotations.items() if k.startswith(f"{names.GROUP}/")}
    return {
        "spec": content["spec"],
        "metadata": {"labels": resource.metadata.labels, "annotations": requests},
    }


async def _apply_data(
    baseline: Baseline, worlds: Worlds, declared: Declared, watched: dict[str, Manifest] | None
) -> None:
    """`watched` holds the live ones that have the label, and is None if they may not be read."""
    kind, name = declared.kind, declared.name
    entries = _entries(worlds.after, kind)
    old = entries.get(name)
    if old is None and not is_watched(declared.manifest):
        return
    if "sops" in declared.manifest:
        message = f"{kind} {name} is encrypted, so what changes in it is not known"
        # A ConfigMap may hold a chat template or a public prefix.
        worlds.unknown.append(Unknown(message, (*NEW_CONTENT, "sharing") if kind == "ConfigMap" else ()))
        worlds.hidden |= {name} if old is None and kind == "Secret" else set()
    elif watched is None:
        worlds.hidden.add(name)
    else:
        live = watched.get(name) or await baseline.get(kind, name)
        merged = applied(declared.manifest, live) if live else declared.manifest
        new = gather.decode_entries(merged)
        if not is_watched(merged):
            entries.pop(name, None)
            worlds.changes.append(Change("update", kind, name, ["metadata.labels"]))
        elif new != old:
            entries[name] = new
            fields = list(differences(old, new, "data")) if old is not None else ["metadata.labels"]
            worlds.changes.append(
                Change("update", kind, name, fields) if live else Change("create", kind, name)
            )


def _entries(world: World, kind: str) -> Entries:
    entries = world.secrets if kind == "Secret" else world.config_maps
    assert isinstance(entries, dict)
    return entries


def _hide_unseen(worlds: Worlds, *, may_read_secrets: bool, is_whole: bool) -> None:
    in_files = set(worlds.hidden)
    used = [secrets_used(world) for world in (worlds.before, worlds.after)]
    if not (may_read_secrets and is_whole):
        absent = (used[0] | used[1]) - worlds.before.secrets.keys() - worlds.after.secrets.keys()
        worlds.hidden |= absent
        unseen = sorted((set() if may_read_secrets else in_files) | (used[0] ^ used[1]) & absent)
        cause = "the files lack some Secrets" if may_read_secrets else "you may not list Secrets"
        if unseen:
            worlds.unknown.append(Unknown(f"{cause}, so what would change in {listing(unseen)} is not known"))
    for world in (worlds.before, worlds.after):
        stand_in_for_secrets(world, worlds.hidden)
    if not is_whole and (maps := sorted(_used(worlds.after, "ConfigMap") - worlds.after.config_maps.keys())):
        message = f"the files lack the ConfigMap {listing(maps)}, so what depends on it is not known"
        worlds.unknown.append(Unknown(message, (*NEW_CONTENT, "sharing")))


def stand_in_for_secrets(world: World, unseen: Collection[str]) -> None:
    """A Secret that cannot be seen is taken to be in order, or its absence would hide every other effect."""
    holders = [
        *(t.spec for t in world.tenants.values()),
        *(g for c in world.caches.values() for g in c.spec.gateways),
    ]
    keys = {entry.secret_ref.name for holder in holders for entry in holder.api_keys}
    for name in unseen:
        stand_in = {} if name in keys else dict.fromkeys(("ca.crt", "tls.crt", "tls.key"), b"")
        _entries(world, "Secret")[name] = stand_in


def secrets_used(world: World) -> set[str]:
    return _used(world, "Secret")


def _used(world: World, wanted: str) -> set[str]:
    specs = (resource.dump()["spec"] for resource in world.resources())
    return {name for spec in specs for kind, name in references(spec) if kind == wanted}
