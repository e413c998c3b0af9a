"""Epochs and secrets.

An epoch is kept only from one bundle to the next, and only while everything that it was drawn for is
unchanged. Nothing else remembers it, so a retired salt cannot return.
"""

import base64
import hmac
from collections.abc import Mapping

from kvscope.api import names, sharing_policy
from kvscope.api.base import seconds
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.common import Resource
from kvscope.api.sharing_policy import SharingPolicy
from kvscope.plan.access.sharing import Circle, Sharing
from kvscope.plan.core.portable import is_portable
from kvscope.plan.core.world import World
from kvscope_runtime.contract.bundle import Amount, Budget, Scope, TierBudget
from kvscope_runtime.contract.encoding import canonical


def derive(root_key: bytes, *context: object) -> str:
    return base64.urlsafe_b64encode(hmac.digest(root_key, canonical(context), "sha256")).decode().rstrip("=")


def mark(resource: Resource) -> list[str | None]:
    """Changes when the object is made anew or asked to rotate."""
    return [resource.uid, resource.annotation(names.ROTATE)]


def check_terms(policy: SharingPolicy) -> None:
    """Raises unless a bundle can hold them. They may have been stored under another release's rules."""
    if not is_portable(_budget(policy).model_dump()):
        raise ValueError("the budget is not finite")


def draw_scopes(
    cache: CacheNamespace, sharing: Sharing, world: World, *, previous: Mapping[str, Scope]
) -> dict[str, Scope]:
    """The scopes that all versions have in common, still without secrets."""
    budgets = {
        name: _budget(world.policies[name]) for name in {c.policy.name for c in sharing.circles.values()}
    }
    scopes = {}
    for name, circle in sharing.circles.items():
        every = circle.policy.spec.rotate_every
        period = seconds(every) if every else None
        # Keyed by the root key, so that a new one retires every epoch.
        basis = derive(world.root_key, "basis", mark(cache), _marks(circle), circle.kind, str(period))[:16]
        last = previous.get(name)
        scopes[name] = Scope(
            kind=circle.kind,
            policy=circle.policy.name,
            epoch=last.epoch if last and last.basis == basis else world.draw(),
            basis=basis,
            secret="",
            rotate_every=period,
            budget=budgets[circle.policy.name],
        )
    return scopes


def with_secret(
    scope: Scope, circle: Circle, *, cache: CacheNamespace, identity: str, root_key: bytes
) -> Scope:
    uids = [cache.uid, circle.policy.uid, *(member.uid for member in circle.members)]
    return scope.model_copy(update={"secret": derive(root_key, "scope", identity, uids, scope.epoch)})


def _marks(circle: Circle) -> list[list[str | None]]:
    return [mark(circle.policy), *(mark(member) for member in circle.members)]


def _budget(policy: SharingPolicy) -> Budget:
    budget, retention = policy.spec.budget or sharing_policy.Budget(), policy.spec.retention
    tiers = budget.offload
    return Budget(
        guaranteed=_amount(budget.guaranteed),
        limit=_amount(budget.limit),
        max_wait=seconds(budget.max_wait) if budget.max_wait else None,
        weight=budget.weight or 1,
        max_concurrent=budget.max_concurrent,
        max_queued=budget.max_queued,
        offload=tiers and TierBudget(guaranteed=_amount(tiers.guaranteed), limit=_amount(tiers.limit)),
        max_tier=retention.max_tier,
        max_idle=seconds(retention.max_idle) if retention.max_idle else None,
    )


def _amount(amount: int | str | None) -> Amount | None:
    if amount is None:
        return None
    if sharing_policy.is_share(amount):
        return Amount(share=sharing_policy.magnitude(amount) / 100)
    return Amount(tokens=int(amount))
