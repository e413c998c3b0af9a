"""Puts access into each version's draft, and says which bundles must be written.

Nothing here reads a source, an Adapter or a rollout, so none of them can keep a revocation from its pods.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvscope.api.cache_namespace import CacheNamespace
from kvscope.plan.access.credentials import Directory
from kvscope.plan.access.roster import MAX_CREDENTIALS, Roster, build_roster
from kvscope.plan.access.scopes import derive, draw_scopes, with_secret
from kvscope.plan.access.sharing import Sharing
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.stored import BundleSet, size_of
from kvscope.plan.core.world import World
from kvscope_runtime.contract.bundle import Scope

MAX_BYTES = 1_000_000


@dataclass
class Issue:
    """The bundles that should be in force."""

    roster: Roster
    scopes: dict[str, Scope]
    bundles: dict[str, BundleSet] = field(default_factory=dict)
    """By short identity."""
    unwritten: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """The entries of each Secret that does not hold its bundle yet."""


def issue_bundles(
    cache: CacheNamespace,
    world: World,
    fleet: Fleet,
    *,
    drafts: Mapping[str, BundleSet],
    directory: Directory,
    sharing: Sharing,
) -> Issue:
    previous = fleet.newest.bundle if fleet.newest else None
    # Restored epochs may have been retired since.
    scopes = draw_scopes(
        cache, sharing, world, previous=previous.scopes if previous and not fleet.rewound else {}
    )
    # From the clock too, so that it still rises when the Secrets were deleted.
    seen = [previous.serial if previous else 0, *(p.report.serial for p in fleet.pods if p.report)]
    serial = max(int(world.now * 1000), max(seen) + 1)
    key_salt = derive(world.root_key, "keys", cache.uid)

    def admit(draft: BundleSet, issue: Issue) -> BundleSet:
        identity = draft.ledger.version.digest
        access = {
            "control_token": derive(world.root_key, "control", cache.uid),
            "key_salt": key_salt,
            "scopes": {
                name: with_secret(
                    scope, sharing.circles[name], cache=cache, identity=identity, root_key=world.root_key
                )
                for name, scope in issue.scopes.items()
            },
            "tenants": issue.roster.tenants,
            "gateways": issue.roster.gateways,
            "key_sets": issue.roster.key_sets,
        }
        return BundleSet(draft.bundle.model_copy(update=access), draft.fetch, draft.ledger)

    limit, spare_served = MAX_CREDENTIALS, False
    while True:
        roster = build_roster(
            cache,
            world,
            directory,
            sharing,
            key_salt=key_salt,
            previous=previous,
            limit=limit,
            spare_served=spare_served,
        )
        used = {tenant.scope for tenant in roster.tenants.values()}
        issue = Issue(roster, {name: scope for name, scope in scopes.items() if name in used})
        for identity, draft in drafts.items():
            wanted, stored = admit(draft, issue), fleet.stored(identity)
            if stored and not fleet.rewound and _is_stored(wanted, stored):
                issue.bundles[identity] = stored
            else:
                issue.bundles[identity] = _stamped(wanted, serial, world.now)
                issue.unwritten[identity] = issue.bundles[identity].pack()
        # A Secret that is too large could not be written, and would block every revocation.
        fits = all(size_of(entries) <= MAX_BYTES for entries in issue.unwritten.values())
        if fits or not (limit or spare_served):
            return issue
        # Those who are served lose their place only once every addition has been held back.
        spare_served = limit == MAX_CREDENTIALS or (spare_served and 0 < roster.count <= limit)
        limit = min(limit, roster.count) * 9 // 10


def _stamped(bundles: BundleSet, serial: int, now: float) -> BundleSet:
    return BundleSet(
        bundles.bundle.model_copy(update={"serial": serial, "issued_at": float(now)}),
        bundles.fetch.model_copy(update={"serial": serial}),
        bundles.ledger,
    )


def _is_stored(wanted: BundleSet, stored: BundleSet) -> bool:
    """A draft holds the stored ledger itself unless its content has changed."""
    stamped = _stamped(wanted, stored.bundle.serial, stored.bundle.issued_at)
    return wanted.ledger is stored.ledger and stamped.bundle == stored.bundle
