"""Epochs and secrets.

An epoch is kept only from one bundle to the next, and only while everything that it was drawn for is
unchanged. Nothing else remembers it, so a retired salt cannot return. Which policy governs is no part of
that, since it decides nothing of who shares: a Group's scope bears its policy's name.
"""

import base64
import hmac
from collections.abc import Mapping
from typing import NamedTuple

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


class _Basis(NamedTuple):
    """`Scope.basis`. The last two parts repeat among scopes, and so take little of a gzipped bundle."""

    own: str
    """A digest of the CacheNamespace's and the members' marks, the kind and the period."""
    policy: str = ""
    """A digest of the governing policy's mark."""
    drawn_under: str = ""
    """The uid of the policy that governed when the epoch was drawn. It is part of the secret."""

    @classmethod
    def of(cls, scope: Scope) -> "_Basis":
        return cls(*scope.basis.split(".", 2))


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
    involved = budgets.keys() | {scope.policy for scope in previous.values()}
    marks = {
        name: derive(world.root_key, "policy", mark(world.policies[name]))[:12]
        for name in involved & world.policies.keys()
    }
    in_force = {_Basis.of(scope).policy for scope in previous.values()}
    scopes = {}
    for name, circle in sharing.circles.items():
        policy, every = circle.policy, circle.policy.spec.rotate_every
        period = seconds(every) if every else None
        members = [mark(member) for member in circle.members]
        basis = _Basis(_own(world, cache, circle, period, members), marks[policy.name], policy.uid)
        epoch = None
        if last := previous.get(name):
            was = _Basis.of(last)
            if not was.policy:  # From a release that noted one digest of it all.
                stays = was.own == _own(world, cache, circle, period, [mark(policy), *members])
            else:
                # A move retires nothing, unless the policy on either side of it has asked for that.
                left_quietly = marks.get(last.policy, was.policy) == was.policy
                joins_quietly = basis.policy in in_force or policy.annotation(names.ROTATE) is None
                stays = was.own == basis.own and left_quietly and joins_quietly
            if stays:
                epoch, basis = last.epoch, basis._replace(drawn_under=was.drawn_under or policy.uid)
        scopes[name] = Scope(
            kind=circle.kind,
            policy=policy.name,
            epoch=epoch or world.draw(),
            basis=".".join(basis),
            secret="",
            rotate_every=period,
            budget=budgets[policy.name],
        )
    return scopes


def with_secret(
    scope: Scope, circle: Circle, *, cache: CacheNamespace, identity: str, root_key: bytes
) -> Scope:
    uids = [cache.uid, _Basis.of(scope).drawn_under, *(member.uid for member in circle.members)]
    return scope.model_copy(update={"secret": derive(root_key, "scope", identity, uids, scope.epoch)})


def _own(world: World, cache: CacheNamespace, circle: Circle, period: float | None, marks: object) -> str:
    # Keyed by the root key, so that a new one retires every epoch.
    return derive(world.root_key, "basis", mark(cache), marks, circle.kind, str(period))[:16]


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
