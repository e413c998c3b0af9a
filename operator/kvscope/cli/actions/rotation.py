"""Retires state, waits until the pods have overwritten it, and gives a receipt."""

import time
from dataclasses import dataclass, field
from typing import Any

from kvscope.api import names
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.common import Erasure, Resource
from kvscope.api.sharing_policy import SharingPolicy
from kvscope.api.tenant import Tenant
from kvscope.cli.actions.requests import Done, annotate
from kvscope.cli.cluster.connection import Cluster
from kvscope.cli.cluster.standing import verdict_on, wait_for
from kvscope.cli.output import count
from kvscope.plan.access.sharing import decide_sharing
from kvscope.plan.core.verdicts import listing, timestamp


@dataclass(frozen=True)
class Retired:
    tenants: list[str]
    scopes: dict[str, list[str]]
    """By CacheNamespace. A suspended Tenant has none left."""


@dataclass(frozen=True)
class Receipt(Done):
    namespace: str
    uid: str
    retired: Retired
    requested_at: str
    erased: bool = False
    erased_at: str | None = None
    erased_on: tuple[str, ...] = ()
    not_erased_on: dict[str, str] = field(default_factory=dict)
    """Pods, each with the reason."""


async def rotate(cluster: Cluster, resource: Resource, *, timeout: float | None) -> Receipt:
    retired, requested_at = await _retired_by_rotating(cluster, resource), timestamp(time.time())
    request = await annotate(cluster, resource, names.ROTATE)
    cold = retired.tenants
    whose = f"the cache of {listing(cold, most=10)}" if cold else "no cache, since it governs none"

    def receipt(message: str, **erasure: Any) -> Receipt:
        done = (resource.kind, resource.name, request, timeout is not None, message)
        return Receipt(*done, cluster.namespace, resource.uid, retired, requested_at, **erasure)

    if timeout is None:
        return receipt(f"rotation asked for, which retires {whose}")
    after: Any = await wait_for(cluster, resource, _has_ended, timeout=timeout, awaiting=_awaited)
    erasure: Erasure | None = after.status.erasure
    message = f"every Ready pod has retired {whose}"
    if erasure is None:
        return receipt(f"rotated but NOT erased, since the operator is too old to erase; {message}")
    erased, unable = erasure.state == "Erased", {each.pod: each.reason for each in erasure.not_erased}
    if erased:
        outcome = f"rotated and erased on {count(len(erasure.pods), 'pod')}"
    else:
        reasons = "; ".join(sorted(set(unable.values())))
        outcome = f"rotated but NOT erased on {listing(sorted(unable))} ({reasons})"
    return receipt(
        f"{outcome}; {message}",
        erased=erased,
        erased_at=erasure.at if erased else None,
        erased_on=erasure.pods,
        not_erased_on=unable,
    )


def _has_ended(now: Any) -> bool:
    return _is_enforced(now) and not _awaited(now)


def _is_enforced(now: Any) -> bool:
    status = now.status
    # Someone else's later request retires the same state.
    if status.last_handled_rotate is None or status.last_handled_rotate != now.annotation(names.ROTATE):
        return False
    if isinstance(now, CacheNamespace):
        return bool(status.enforcing_replicas == status.ready_replicas)
    return status.enforced is not None or verdict_on(now).reason.startswith("CacheNamespaceNot")


def _awaited(now: Any) -> str | None:
    erasure = now.status.erasure
    if not (_is_enforced(now) and erasure and erasure.state == "Pending"):
        return None
    return (
        f"the state is retired, but not yet erased on {listing(erasure.waiting_for)}; "
        "a pod erases once the requests from before have ended; delete one that does not answer"
    )


async def _retired_by_rotating(cluster: Cluster, resource: Resource) -> Retired:
    """A Tenant takes its whole group with it."""
    world, scopes = await cluster.world(), dict[str, list[str]]()
    tenants = {resource.name} if isinstance(resource, Tenant) else set()
    for cache in world.caches.values():
        for scope, circle in sorted(decide_sharing(cache, world).circles.items()):
            involved: list[CacheNamespace | SharingPolicy | Tenant] = [cache, circle.policy, *circle.members]
            if any(each.uid == resource.uid for each in involved):
                tenants |= {member.name for member in circle.members}
                scopes.setdefault(cache.name, []).append(scope)
    return Retired(sorted(tenants), scopes)
