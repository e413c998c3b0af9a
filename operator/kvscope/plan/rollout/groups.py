"""The worker pods of an engine that spans several.

Leaders are the Deployment's pods, so Kubernetes rolls and scales groups as it does single pods. Each leader
owns a StatefulSet of worker pods, made from the record that the leader was made from, and a NetworkPolicy.
Both go when the leader has gone, which is after it has drained.
"""

import copy
from collections.abc import Iterator

from kvscope.api import names
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.plan.core.fleet import Fleet, ServingPod
from kvscope.plan.core.stored import RollRecord
from kvscope.plan.core.world import Child, Manifest, World
from kvscope.plan.core.writes import Delete, SetGroup, Write, apply_if_changed, child_manifest
from kvscope.plan.rollout import enclosure, workload
from kvscope_runtime.contract import pod

_KINDS = ("StatefulSet", "NetworkPolicy")


def name_of(cache: CacheNamespace, leader: ServingPod) -> str:
    """It ends as the leader's name does. A StatefulSet's may have 52 characters."""
    return f"{cache.name[:46]}-{leader.child.name[-5:]}"


def group_writes(cache: CacheNamespace, world: World, fleet: Fleet) -> list[Write]:
    # A leader that has failed stays for inspection, and its workers would keep their GPUs.
    leaders = {leader.child.uid for leader in fleet.pods}
    writes: list[Write] = [
        Delete(child)
        for child in world.children.get(cache.name, ())
        if child.kind in _KINDS and child.label(names.POD_GROUP) and not child.owners & leaders
    ]
    for leader, record in fleet.leaders():
        if not leader.child.terminating:
            writes += _writes_for(cache, world, leader, record)
    return writes


def _writes_for(
    cache: CacheNamespace, world: World, leader: ServingPod, record: RollRecord
) -> Iterator[Write]:
    """Worker pods come last, and vLLM opens no port before they have joined."""
    name, address = name_of(cache, leader), leader.child.status.get("podIP")
    own = {c.kind: c for c in world.children[cache.name] if c.kind in _KINDS and leader.child.uid in c.owners}
    workers = worker_template(record, leader.child, group=name)
    policy = enclosure.policy_spec(world, leader.child, workers, group=name)
    manifest = _owned(cache, leader.child, "networking.k8s.io/v1", "NetworkPolicy", name, spec=policy)
    yield from apply_if_changed(manifest, own.get("NetworkPolicy"), applied=world.applied)
    if leader.child.label(names.POD_GROUP) != name:
        yield SetGroup(leader.child, name)
    elif "NetworkPolicy" in own and address:
        existing = own.get("StatefulSet")
        if existing and existing.annotation(names.LEADER_ADDRESS) != address:
            yield Delete(existing)  # Its node has restarted.
            return
        spec = {
            "replicas": record.engine.nodes - 1,
            "ordinals": {"start": 1},
            "serviceName": workload.headless_name(cache),
            "podManagementPolicy": "Parallel",
            # So that an operator that renders them otherwise restarts none.
            "updateStrategy": {"type": "OnDelete"},
            "selector": {"matchLabels": {names.POD_GROUP: name, names.WORKER: "true"}},
            "template": workers,
        }
        manifest = _owned(cache, leader.child, "apps/v1", "StatefulSet", name, spec=spec)
        manifest["metadata"]["annotations"][names.LEADER_ADDRESS] = address
        yield from apply_if_changed(manifest, existing, applied=world.applied)


def worker_template(record: RollRecord, leader: Child, *, group: str) -> Manifest:
    """The leader's own, so that image, flags, files, memory and devices are all the same."""
    template = copy.deepcopy(record.template)
    labels, spec = template["metadata"]["labels"], template["spec"]
    del labels[names.SERVING]
    labels |= {names.POD_GROUP: group, names.WORKER: "true"}
    (engine,) = (container for container in spec["containers"] if container["name"] == "engine")
    engine["env"] += [
        {"name": pod.ENV_LEADER, "value": leader.name},
        {"name": pod.ENV_LEADER_ADDRESS, "value": leader.status.get("podIP", "")},
    ]
    engine["ports"] = [port for port in engine["ports"] if port["containerPort"] != pod.SERVING_PORT]
    # It is in no Service. Told to stop, it has its leader leave the Service and drain.
    del engine["lifecycle"]
    spec["terminationGracePeriodSeconds"] += pod.WITHDRAW_SECONDS
    return template


def _owned(
    cache: CacheNamespace, leader: Child, api_version: str, kind: str, name: str, *, spec: Manifest
) -> Manifest:
    manifest = child_manifest(cache, api_version, kind, name, labels={names.POD_GROUP: name}, spec=spec)
    owner = {"apiVersion": "v1", "kind": "Pod", "name": leader.name, "uid": leader.uid, "controller": True}
    manifest["metadata"]["ownerReferences"] = [owner]
    return manifest
