"""The status of Tenants and SharingPolicies: Ready only once every Ready pod has confirmed them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kvscope.api import names
from kvscope.api.common import Resource, Status
from kvscope.api.sharing_policy import SharingPolicy, SharingPolicyStatus
from kvscope.api.tenant import Tenant, TenantStatus
from kvscope.plan.access.credentials import Directory, Proofs
from kvscope.plan.access.scopes import mark
from kvscope.plan.access.sharing import Circle
from kvscope.plan.core.verdicts import (
    Caution,
    Verdict,
    enforcement,
    listing,
    ready,
    stalled,
    summarise,
    waiting,
)
from kvscope.plan.core.world import World
from kvscope.plan.rollout import tiers
from kvscope.plan.serving import Serving
from kvscope.plan.status import abilities, health
from kvscope.plan.status.cache_status import credential_limit
from kvscope.plan.status.erasure import Holders
from kvscope_runtime.contract.encoding import digest_of, short
from kvscope_runtime.contract.features import TIERS, needed_by

_MAX_CONFLICTS = 20
_OF_ITS_SPEC = {"tokens": {"__all__": {"nested_claims", "space_separated_claims"}}}
"""The generation covers these, and without them a Tenant's digest is what the first release gave it."""


def access_statuses(
    servings: dict[str, Serving], world: World, directory: Directory
) -> Iterator[tuple[Resource, Callable[[], Status]]]:
    circles: dict[str, dict[str, Circle]] = defaultdict(dict)
    for serving in servings.values():
        for name, circle in serving.sharing.circles.items():
            circles[circle.policy.name][name] = circle
    for policy in world.policies.values():
        target = servings.get(policy.spec.cache_namespace_ref.name)
        yield policy, partial(_policy_status, policy, target, circles[policy.name], world)

    live = [serving for serving in servings.values() if serving.versions]
    # A Tenant may just have been removed from any of them, so all must confirm.
    unconfirmed = next(filter(None, map(health.policy_not_confirmed, live)), None)
    holders = Holders(servings.values(), world, with_strays=True)
    full = {name: serving.cache.name for serving in live for name in serving.issue.roster.refused}
    homes: dict[str, list[Serving]] = defaultdict(list)
    for serving in live:
        for name in serving.sharing.scope_of:
            homes[name].append(serving)
    awaited = {name: s.cache.name for s in servings.values() if not s.versions for name in s.sharing.scope_of}
    for name, tenant in world.tenants.items():
        yield (
            tenant,
            partial(
                _tenant_status,
                tenant,
                directory.tenants[name],
                homes[name],
                world,
                unconfirmed=unconfirmed,
                holders=holders,
                full=full.get(name),
                awaited=awaited.get(name),
            ),
        )


def _tenant_status(
    tenant: Tenant,
    proofs: Proofs,
    servings: Sequence[Serving],
    world: World,
    *,
    unconfirmed: Verdict | None,
    holders: Holders,
    full: str | None,
    awaited: str | None,
) -> TenantStatus:
    # A Group's epoch is left out, or one member's change would rewrite the status of all.
    seen = hashlib.sha256(repr((mark(tenant), tenant.metadata.generation)).encode())
    admitted = []
    too_old = None
    for serving in servings:
        entry = serving.issue.roster.tenants.get(tenant.name)
        if entry and entry.scope:
            admitted.append(serving.cache.name)
            scope = serving.issue.scopes[entry.scope]
            seen.update(f"{entry.model_dump_json(exclude=_OF_ITS_SPEC)}{scope.kind}/{scope.policy}".encode())
            needed = (feature for rule in entry.tokens for feature in needed_by(rule))
            too_old = too_old or abilities.runtime_too_old(
                needed, serving.fleet.ready_pods, image=world.defaults.runtime_image
            )
    # Labels decide which adapters and gateways are open to it.
    seen.update(repr(sorted(tenant.metadata.labels.items())).encode())
    enforced = enforcement(
        tenant.status.enforced, seen.hexdigest()[:16], confirmed=not unconfirmed, now=world.now
    )

    if proofs.problems:
        verdict = proofs.problems[0]
    elif full:
        verdict = stalled("TooManyCredentials", credential_limit(full, tenant.name))
    elif unconfirmed and not enforced:
        verdict = unconfirmed
    elif too_old:
        verdict = too_old
    elif tenant.spec.suspend:
        verdict = ready("Suspended", "every Ready pod refuses this Tenant")
    elif admitted:
        verdict = ready("Enforced", f"admitted to {listing(admitted)}")
    elif awaited:
        verdict = _no_version(awaited)
    else:
        verdict = ready("NotAdmitted", "no SharingPolicy admits this Tenant to a running CacheNamespace")
    return TenantStatus(
        **summarise(tenant, verdict, now=world.now, cautions=proofs.cautions),
        last_handled_reconcile=tenant.annotation(names.RECONCILE),
        last_handled_rotate=tenant.annotation(names.ROTATE),
        principals=len(proofs.keys) + len(proofs.tokens),
        epoch=short(digest_of(mark(tenant))),
        enforced=enforced,
        erasure=holders.erasure(tenant, tenant.status.erasure, suspended=tenant.spec.suspend),
    )


def _policy_status(
    policy: SharingPolicy, serving: Serving | None, circles: dict[str, Circle], world: World
) -> SharingPolicyStatus:
    name = policy.spec.cache_namespace_ref.name
    members = sum(len(circle.members) for circle in circles.values())
    conflicts = [c for c in serving.sharing.conflicts if policy.name in c.policies] if serving else []
    epoch = enforced = None
    cautions = []
    if serving is None:
        message = f"CacheNamespace {name} does not exist; create it, or fix spec.cacheNamespaceRef"
        verdict = waiting("CacheNamespaceNotFound", message)
    elif not serving.versions:
        verdict = _no_version(name)
    else:
        epochs = {key: scope.epoch for key in circles if (scope := serving.issue.scopes.get(key))}
        epoch = epochs.get(f"group/{policy.name}") or short(digest_of([mark(policy), mark(serving.cache)]))
        digest = short(digest_of([policy.metadata.generation, mark(policy), epochs]))
        enforced = enforcement(policy.status.enforced, digest, confirmed=serving.confirmed, now=world.now)
        unconfirmed = None if enforced else health.policy_not_confirmed(serving)
        pods = serving.fleet.ready_pods
        # All of a policy's scopes have the same budget.
        needed = sorted(needed_by(serving.issue.scopes[next(iter(epochs))].budget)) if epochs else []
        too_old = abilities.runtime_too_old(needed, pods, image=world.defaults.runtime_image)
        message = f"every Ready pod of {name} enforces it for {members} Tenant(s)"
        verdict = unconfirmed or too_old or ready("Enforced", message)
        if why := tiers.idle_budget(policy.spec, serving.cache.spec):
            cautions.append(Caution("BudgetUnused", "NoTier", f"spec.budget.offload {why}"))
        elif policy.spec.budget and policy.spec.budget.offload:
            needed.append(TIERS)
        if off := abilities.features_off(pods, needed):
            cautions.append(off)
            if verdict.state == "ready":
                verdict = ready("PartlyEnforced", f"{message}, but only in part: {off.message}")

    if conflicts:
        others = sorted({other for c in conflicts for other in c.policies} - {policy.name})
        message = (
            f"ties with {listing(others)} over {listing([c.tenant for c in conflicts])}, so the narrowest "
            "scope applies; give one policy a higher priority"
        )
        cautions.append(Caution("Conflict", "PriorityTie", message))
    if missing := [tenant for tenant in policy.spec.tenants if tenant not in world.tenants]:
        message = f"spec.tenants names {listing(missing)}, which no Tenant is called; create or remove them"
        cautions.append(Caution("TenantsMissing", "TenantNotFound", message))
    holders = Holders([serving] if serving else [], world, with_strays=serving is None)
    return SharingPolicyStatus(
        **summarise(policy, verdict, now=world.now, cautions=cautions),
        last_handled_reconcile=policy.annotation(names.RECONCILE),
        last_handled_rotate=policy.annotation(names.ROTATE),
        members=members,
        epoch=epoch,
        conflicts=tuple(conflicts[:_MAX_CONFLICTS]),
        enforced=enforced,
        erasure=holders.erasure(policy, policy.status.erasure),
    )


def _no_version(cache: str) -> Verdict:
    return waiting("CacheNamespaceNotReady", f"CacheNamespace {cache} has no version yet")
