"""Who is admitted to a CacheNamespace and who shares with whom. Doubt never widens access."""

from collections import defaultdict
from dataclasses import dataclass, field

from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.sharing_policy import Conflict, SharingPolicy
from kvscope.api.tenant import Tenant
from kvscope.plan.core.world import World
from kvscope_runtime.contract.bundle import ScopeKind

_NARROWEST_FIRST: tuple[ScopeKind, ...] = ("None", "Principal", "Tenant", "Group")
_OUTSIDERS_IN_ALL, _FEWEST_OUTSIDERS = 6000, 100


@dataclass
class Circle:
    """The Tenants of one scope."""

    kind: ScopeKind
    policy: SharingPolicy
    members: list[Tenant] = field(default_factory=list)


@dataclass
class Sharing:
    circles: dict[str, Circle] = field(default_factory=dict)
    """By scope name."""
    scope_of: dict[str, str] = field(default_factory=dict)
    """From the name of each admitted Tenant to its scope's name."""
    conflicts: list[Conflict] = field(default_factory=list)
    suspended: list[str] = field(default_factory=list)
    """Tenants that would be admitted but for `spec.suspend`."""
    outsiders: list[str] = field(default_factory=list)
    """Tenants that are not admitted but that pods know, and so refuse with 403 and not 401."""


def decide_all(world: World) -> dict[str, Sharing]:
    """By the name of the CacheNamespace."""
    sharings = {name: decide_sharing(cache, world) for name, cache in world.caches.items()}
    # A suspended Tenant still has its home, or suspending it would rewrite every bundle.
    housed = {name for each in sharings.values() for name in (*each.scope_of, *each.suspended)}
    homeless = sorted(world.tenants.keys() - housed)
    # Telling every CacheNamespace of every Tenant would cost their product.
    room = max(_FEWEST_OUTSIDERS, _OUTSIDERS_IN_ALL // max(len(sharings), 1))
    for sharing in sharings.values():
        if len(world.tenants) - len(sharing.scope_of) <= room:
            sharing.outsiders = sorted(world.tenants.keys() - sharing.scope_of.keys())
        else:
            sharing.outsiders = [*sharing.suspended, *homeless[:room]]
    return sharings


def decide_sharing(cache: CacheNamespace, world: World) -> Sharing:
    claims_on: dict[str, dict[str, SharingPolicy]] = defaultdict(dict)
    for policy in world.policies.values():
        if policy.spec.cache_namespace_ref.name == cache.name:
            selector = policy.spec.tenant_selector
            for name in (*policy.spec.tenants, *(world.tenants_matching(selector) if selector else ())):
                claims_on[name][policy.name] = policy
    in_doubt = _has_unreadable_policy(cache, world)

    sharing = Sharing()
    for name, claims in sorted(claims_on.items()):
        tenant = world.tenants.get(name)
        if tenant is None:
            continue
        if tenant.spec.suspend:
            sharing.suspended.append(name)
            continue
        top = max(policy.spec.priority for policy in claims.values())
        tied = [policy for _, policy in sorted(claims.items()) if policy.spec.priority == top]
        policy = min(tied, key=lambda p: _NARROWEST_FIRST.index(p.spec.scope))
        kind = policy.spec.scope
        if len(tied) > 1:
            kind = "Tenant" if kind == "Group" else kind
            sharing.conflicts.append(Conflict(tenant=name, policies=tuple(p.name for p in tied), scope=kind))
        if in_doubt:
            kind = "None"
        scope = f"group/{policy.name}" if kind == "Group" else f"tenant/{name}"
        sharing.circles.setdefault(scope, Circle(kind, policy)).members.append(tenant)
        sharing.scope_of[name] = scope
    return sharing


def _has_unreadable_policy(cache: CacheNamespace, world: World) -> bool:
    """It might have narrowed anyone's scope."""
    return any(
        broken.resource.kind == "SharingPolicy"
        and broken.spec.get("cacheNamespaceRef", {}).get("name") in (cache.name, None)
        for broken in world.unreadable
    )
