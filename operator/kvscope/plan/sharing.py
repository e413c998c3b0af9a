"""Who is admitted to a CacheNamespace and who shares with whom. Doubt never widens access."""

from collections import defaultdict
from dataclasses import dataclass, field

from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.sharing_policy import Conflict, SharingPolicy
from kvscope.api.tenant import Tenant
from kvscope.plan.world import World
from kvscope_runtime.contract.bundle import ScopeKind

_NARROWEST_FIRST: tuple[ScopeKind, ...] = ("None", "Principal", "Tenant", "Group")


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


def decide_sharing(cache: CacheNamespace, world: World) -> Sharing:
    policies = [p for _, p in sorted(world.policies.items()) if p.spec.cache_namespace_ref.name == cache.name]
    by_name: dict[str, list[SharingPolicy]] = defaultdict(list)
    for policy in policies:
        for name in set(policy.spec.tenants):
            by_name[name].append(policy)
    by_label = [(p, p.spec.tenant_selector) for p in policies if p.spec.tenant_selector is not None]
    in_doubt = _has_unreadable_policy(cache, world)

    sharing = Sharing()
    for name, tenant in sorted(world.tenants.items()):
        claims = {p.name: p for p in by_name.get(name, ())}
        claims |= {p.name: p for p, selector in by_label if selector.matches(tenant.metadata.labels)}
        if tenant.spec.suspend or not claims:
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
