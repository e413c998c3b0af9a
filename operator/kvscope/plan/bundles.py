"""Builds one bundle for each live version, and says which must be written."""

import base64
from dataclasses import dataclass, field

from kvscope.api.base import seconds
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.sharing_policy import magnitude
from kvscope.api.source import Location, Pin
from kvscope.plan.access.credentials import Directory
from kvscope.plan.access.roster import MAX_CREDENTIALS, Roster, build_roster
from kvscope.plan.access.scopes import derive, draw_scopes, with_secret
from kvscope.plan.access.sharing import Sharing
from kvscope.plan.content import adapters
from kvscope.plan.content.pins import access_to
from kvscope.plan.content.prefixes import read_prefixes
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.lookups import artifact_of, files_of
from kvscope.plan.core.stored import LEDGER_KEY, BundleSet, Ledger, Version
from kvscope.plan.core.verdicts import Blocked, Caution
from kvscope.plan.core.world import World
from kvscope_runtime.contract import bundle, pod
from kvscope_runtime.contract.artifacts import Access, Download, FetchPlan
from kvscope_runtime.contract.files import Role

MAX_BYTES = 1_000_000
_KEEP_DROPPED = 900.0


@dataclass
class Issue:
    """The bundles that should be in force."""

    roster: Roster
    scopes: dict[str, bundle.Scope]
    cautions: list[Caution]
    bundles: dict[str, BundleSet] = field(default_factory=dict)
    """By short identity."""
    unwritten: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """The entries of each Secret that does not hold its bundle yet."""


def issue_bundles(
    cache: CacheNamespace,
    world: World,
    fleet: Fleet,
    *,
    versions: dict[str, Version],
    directory: Directory,
    sharing: Sharing,
    lineup: adapters.Lineup,
) -> Issue:
    previous = fleet.newest.bundle if fleet.newest else None
    # Restored epochs may have been retired since.
    scopes = draw_scopes(
        cache, sharing, world, previous=previous.scopes if previous and not fleet.rewound else {}
    )
    prefixes, cautions = read_prefixes(cache, world)
    # From the clock too, so that it still rises when the Secrets were deleted.
    seen = [previous.serial if previous else 0, *(p.report.serial for p in fleet.pods if p.report)]
    serial = max(int(world.now * 1000), max(seen) + 1)
    key_salt = derive(world.root_key, "keys", cache.uid)
    keep_dropped = max(_KEEP_DROPPED, seconds(cache.spec.rollout.drain_timeout))
    max_age = cache.spec.runtime.max_policy_age

    def build(version: Version, issue: Issue) -> BundleSet:
        roster = issue.roster
        identity = version.digest
        policy = bundle.Bundle(
            serial=serial,
            issued_at=world.now,
            namespace=world.namespace,
            name=cache.name,
            version=_bundle_version(version),
            served_names=adapters.served_names(cache, version),
            control_token=derive(world.root_key, "control", cache.uid),
            key_salt=key_salt,
            max_policy_age=seconds(max_age) if max_age else None,
            eviction=cache.spec.cache.eviction,
            public_share=magnitude(cache.spec.cache.public_share) / 100,
            scopes={
                name: with_secret(
                    scope, sharing.circles[name], cache=cache, identity=identity, root_key=world.root_key
                )
                for name, scope in issue.scopes.items()
            },
            tenants=roster.tenants,
            gateways=roster.gateways,
            key_sets=roster.key_sets,
            adapters=adapters.bundle_entries(lineup, version, world),
            public_prefixes=tuple(prefixes),
        )
        fetch = FetchPlan(
            serial=serial, downloads=_downloads(version, lineup, world), keep_dropped=keep_dropped
        )
        return BundleSet(policy, fetch, Ledger(version=version, adapters=lineup.states))

    limit = MAX_CREDENTIALS
    while True:
        roster = build_roster(
            cache, world, directory, sharing, key_salt=key_salt, previous=previous, limit=limit
        )
        used = {tenant.scope for tenant in roster.tenants.values()}
        issue = Issue(roster, {name: scope for name, scope in scopes.items() if name in used}, cautions)
        for identity, version in versions.items():
            wanted, stored = build(version, issue), fleet.stored(identity)
            if stored and not fleet.rewound and _is_same(stored, wanted):
                issue.bundles[identity] = stored
            else:
                issue.bundles[identity], issue.unwritten[identity] = wanted, pack(wanted)
        # A Secret that is too large could not be written, and would block every revocation.
        if limit == 0 or all(sum(map(len, data.values())) <= MAX_BYTES for data in issue.unwritten.values()):
            return issue
        limit = min(limit, roster.count) * 9 // 10


def pack(bundles: BundleSet) -> dict[str, bytes]:
    return {
        pod.BUNDLE_KEY: bundles.bundle.pack(),
        pod.FETCH_KEY: bundles.fetch.pack(),
        LEDGER_KEY: bundles.ledger.pack(),
    }


def unpack(data: dict[str, str]) -> BundleSet:
    """From a Secret's `data`."""
    return BundleSet(
        bundle.Bundle.unpack(base64.b64decode(data[pod.BUNDLE_KEY])),
        FetchPlan.unpack(base64.b64decode(data[pod.FETCH_KEY])),
        Ledger.unpack(base64.b64decode(data[LEDGER_KEY])),
    )


def _is_same(stored: BundleSet, wanted: BundleSet) -> bool:
    stamp = {"serial": stored.bundle.serial, "issued_at": stored.bundle.issued_at}
    return (
        wanted.bundle.model_copy(update=stamp) == stored.bundle
        # Templates print a tool's keys in their order, which equality ignores.
        and [p.model_dump_json() for p in wanted.bundle.public_prefixes]
        == [p.model_dump_json() for p in stored.bundle.public_prefixes]
        and wanted.fetch.model_copy(update={"serial": stored.fetch.serial}) == stored.fetch
        and wanted.ledger.model_dump() == stored.ledger.model_dump()
    )


def _bundle_version(version: Version) -> bundle.Version:
    model = version.model
    return bundle.Version(
        number=version.number,
        identity=version.identity,
        model_revision=model.revision,
        model=files_of(model),
        tokenizer=files_of(model.tokenizer) if model.tokenizer else None,
        chat_template=model.chat_template,
    )


def _downloads(version: Version, lineup: adapters.Lineup, world: World) -> tuple[Download, ...]:
    pins: list[tuple[Role, Pin | None]] = [("model", version.model), ("tokenizer", version.model.tokenizer)]
    pins += [("adapter", p.pin) for state in lineup.states.values() for p in adapters.fitting(state, version)]
    return tuple(
        Download(
            role=role,
            artifact=artifact_of(pin),
            access=_access(pin.location, world),
            timeout=seconds(pin.location.timeout),
        )
        for role, pin in pins
        if pin
    )


def _access(location: Location, world: World) -> Access:
    """An old revision gets no Secret that has since been given over to another endpoint."""
    if location.secret_ref:
        origins = world.secret_origins.get(location.secret_ref.name)
        if origins and location.origin not in origins:
            location = location.model_copy(update={"secret_ref": None})
    try:
        return access_to(location, world)
    except Blocked:
        # The Model's or Adapter's own status names the missing Secret, and pods may have the files already.
        return Access()
