"""Sets aside the objects that cannot be planned as they are, in the way that grants least."""

from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from kvscope.api.cache_namespace import CacheNamespace, CacheNamespaceSpec
from kvscope.api.cache_namespace_status import CacheNamespaceStatus
from kvscope.api.common import Reference
from kvscope.plan.access.scopes import check_terms
from kvscope.plan.core.faults import Fault, Faults
from kvscope.plan.core.verdicts import stalled
from kvscope.plan.core.world import Unreadable, World


def vetted(given: World) -> World:
    world = replace(given, caches=dict(given.caches), policies={}, unreadable=[], faults=Faults())
    for broken in given.unreadable:
        resource = broken.resource
        if isinstance(resource, CacheNamespace):
            resource = world.caches[resource.name] = _for_access_alone(broken)
        else:
            world.unreadable.append(broken)
        message = (
            f"this release cannot read {broken.error}; fix the field, or install the CRDs of this release"
        )
        world.faults[resource.uid] = Fault(resource, stalled("InvalidSpec", message))
    for name, policy in given.policies.items():
        with world.faults.contain(policy, "its terms"):
            check_terms(policy)
            world.policies[name] = policy
        if fault := world.faults.get(policy.uid):
            target = {"cacheNamespaceRef": policy.spec.cache_namespace_ref.dump()}
            world.unreadable.append(Unreadable(policy, target, fault.verdict.message))
    return world


def _for_access_alone(broken: Unreadable) -> CacheNamespace:
    """Its pods run on, and must still hear of revocations. Its fault keeps the rest of this spec from use."""
    spec = CacheNamespaceSpec(model_ref=Reference(name="unknown"))
    with suppress(ValidationError):
        spec = CacheNamespaceSpec.model_validate(spec.dump() | {"gateways": broken.spec.get("gateways", ())})
    status = CacheNamespaceStatus(**dict(broken.resource.status))
    return CacheNamespace(metadata=broken.resource.metadata, spec=spec, status=status)
