"""Puts the router into the callers' path and takes it out, in steps that drop no request.

The Service leads to the router only while one of its pods is Ready, which it is once it has reached a serving
pod. Routing is for reuse alone, so at any other time the Service leads straight to the serving pods.
"""

from kvscope.api import names
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.world import Child, Manifest, World
from kvscope.plan.core.writes import Annotate, Delete, Write, apply_if_changed, was_planned_as
from kvscope.plan.rollout.router import objects

MOST_PODS = 200
"""Of the 256 places in its configuration, the rest are for a roll."""


def front(cache: CacheNamespace, fleet: Fleet) -> dict[str, str] | None:
    """The labels of the router's pods, if the Service should lead to them."""
    fit = cache.spec.routing.is_on and cache.spec.replicas <= MOST_PODS
    running = fleet.get("Deployment", objects.name_of(cache)) and any(p.ready for p in fleet.router_pods)
    return objects.selector(cache) if fit and running else None


def is_in_service(cache: CacheNamespace, fleet: Fleet) -> bool:
    service = fleet.get("Service", cache.name)
    return service is not None and service.manifest["spec"].get("selector") == objects.selector(cache)


def router_writes(cache: CacheNamespace, world: World, fleet: Fleet) -> list[Write]:
    existing = fleet.get("Deployment", objects.name_of(cache))
    if not cache.spec.routing.is_on:
        if existing:
            return [] if existing.terminating or is_in_service(cache, fleet) else [Delete(existing)]
        left = (fleet.get(each["kind"], each["metadata"]["name"]) for each in objects.companions(cache))
        return [] if fleet.router_pods else [Delete(child) for child in left if child]
    if fleet.deployment is None:
        return []
    manifest = objects.deployment(cache, world.defaults, rollout=fleet.rollout)
    kept = existing is not None and _only_the_operator_changed(existing, manifest)
    writes = [] if kept else apply_if_changed(manifest, existing, applied=world.applied)
    for each in objects.companions(cache):
        child = fleet.get(each["kind"], each["metadata"]["name"])
        writes += apply_if_changed(each, child, applied=world.applied)
    return writes


def _only_the_operator_changed(existing: Child, manifest: Manifest) -> bool:
    """Upgrading it restarts no pod, so its own changes wait for the next roll."""
    same_spec = existing.annotation(names.ROLLOUT) == manifest["metadata"]["annotations"][names.ROLLOUT]
    return same_spec and not was_planned_as(existing, manifest)


def barring_writes(fleet: Fleet) -> list[Write]:
    """The router finds pods by DNS, which may name one for half a minute after it left the Service."""
    left = (p.child for p in fleet.pods if p.child.terminating or p.child.label(names.SERVING) != "true")
    addresses = " ".join(sorted(filter(None, (child.status.get("podIP") for child in left))))
    return [
        Annotate(pod, names.BARRED, addresses)
        for pod in fleet.router_pods
        if (pod.annotation(names.BARRED) or "") != addresses
    ]
