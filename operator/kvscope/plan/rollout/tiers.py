"""What `cache.offload` adds to the engine's pod: variables, a volume, and room for both tiers."""

import math
from collections.abc import Iterator
from fractions import Fraction

from kvscope.api.base import amount_of
from kvscope.api.cache_namespace import CacheNamespace, CacheNamespaceSpec
from kvscope.api.engine import EngineSpec
from kvscope.api.offload import CLAIM_FOLDER, Offload
from kvscope.api.pod_template import Resources
from kvscope.api.sharing_policy import SharingPolicySpec
from kvscope.plan.core.verdicts import Blocked, stalled
from kvscope.plan.core.world import Manifest
from kvscope_runtime.contract import features, pod

MOUNT_PATH = "/kvscope/tier"
_MI = 1 << 20


def check(spec: CacheNamespaceSpec, engine: EngineSpec) -> None:
    """`engine` is the one that will run, which under a pin is not the spec's."""
    offload = spec.cache.offload
    if offload.disk and not offload.claim_name and engine.nodes > 1:
        message = (
            f"spec.cache.offload.disk: set claimName to a ReadWriteMany claim: the {engine.nodes} pods "
            "of an engine must all see its files"
        )
        raise Blocked(stalled("InvalidSpec", message))


def idle_budget(policy: SharingPolicySpec, cache: CacheNamespaceSpec) -> str | None:
    """Why the policy's `budget.offload` does nothing, if it has one and that is so."""
    if not (policy.budget and policy.budget.offload):
        return None
    if not cache.cache.offload.memory_bytes:
        name = policy.cache_namespace_ref.name
        return f"has no effect, since CacheNamespace {name} has no tier; set its cache.offload"
    if policy.retention.max_tier == "Device":
        return "has no effect, since retention.maxTier is Device; remove one of them"
    return None


def shape(offload: Offload) -> list[str | None]:
    """What restarts pods when it changes. Empty without a tier."""
    sizes = [str(offload.memory_bytes), str(offload.disk_bytes), offload.claim_name]
    return sizes if offload.memory_bytes else []


def needed_to_start(offload: Offload) -> Iterator[str]:
    if offload.memory_bytes:
        yield features.TIERS


def variables(offload: Offload) -> dict[str, str]:
    memory = {pod.ENV_MEMORY_TIER: str(offload.memory_bytes)} if offload.memory_bytes else {}
    disk = {pod.ENV_DISK_TIER: str(offload.disk_bytes), pod.ENV_DISK_TIER_DIR: MOUNT_PATH}
    return memory | (disk if offload.disk else {})


def claim_folder(cache: CacheNamespace) -> str:
    """All of the claim that the engine sees, since the rest may be the store, or another's tier.

    Claims in two namespaces can lead to one file share.
    """
    return f"{CLAIM_FOLDER}/{cache.metadata.namespace}.{cache.name}"


def scratch(offload: Offload) -> Manifest:
    return {"sizeLimit": _quantity(_scratch_bytes(offload))}


def with_room(resources: Resources, offload: Offload) -> Resources:
    requests, limits = dict(resources.requests), dict(resources.limits)
    for name, extra in ("memory", offload.memory_bytes), ("ephemeral-storage", _scratch_bytes(offload)):
        # A limit alone is also the request, which one of the tier's size would lower.
        stated = [amounts for amounts in (requests, limits) if name in amounts]
        for amounts in (stated or [requests]) if extra else ():
            amounts[name] = _quantity(amount_of(amounts.get(name, 0)) + extra)
    grown = {kind: amounts for kind, amounts in (("requests", requests), ("limits", limits)) if amounts}
    return resources.model_copy(update=grown)


def _scratch_bytes(offload: Offload) -> int:
    """The kubelet evicts a pod that passes it, and also counts folders and files being written."""
    size = offload.disk_bytes
    return size + size // 10 + 64 * _MI if size and not offload.claim_name else 0


def _quantity(size: Fraction | int) -> str:
    return f"{math.ceil(size / _MI)}Mi"
