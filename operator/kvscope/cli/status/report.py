"""What is going on in a namespace: gathered into a report, which `text` draws and `-o json` prints."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from kvscope.api import names
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.common import Resource
from kvscope.api.kinds import KINDS
from kvscope.cli.cluster.connection import Cluster
from kvscope.cli.cluster.standing import Standing, State, revision_of, verdict_on
from kvscope.plan.access.sharing import Circle, decide_sharing
from kvscope.plan.core.fleet import Fleet, ServingPod
from kvscope.plan.core.world import World
from kvscope.plan.status import health
from kvscope_runtime.contract.encoding import short

_WORST_FIRST: tuple[State, ...] = ("stalled", "waiting", "warning")
_VERDICTS = ("Ready", "Reconciling", "Stalled")


@dataclass(frozen=True)
class SourceView:
    kind: str
    name: str
    state: State
    uri: str | None = None
    revision: str | None = None
    loaded_pods: int | None = None


@dataclass(frozen=True)
class PodView:
    name: str
    version: int | None
    state: State
    phase: str
    restarts: int
    created: str
    workers: list["PodView"] = field(default_factory=list)
    """The other pods of the group that it leads."""


@dataclass(frozen=True)
class RouterView:
    in_service: bool
    pods: list[PodView]


@dataclass(frozen=True)
class PolicyView:
    name: str
    state: State
    scope: str
    budget: dict[str, Any]
    retention: dict[str, Any]
    rotate_every: str | None
    scopes: list["ScopeView"]


@dataclass(frozen=True)
class ScopeView:
    name: str
    kind: str
    tenants: list[str]


@dataclass(frozen=True)
class TierView:
    name: str
    tokens: int | None
    """None until Ready pods report the tier."""
    claim_name: str | None = None


@dataclass(frozen=True)
class CacheView:
    namespace: str
    name: str
    state: State
    version: int | None
    pinned_version: int | None
    identity: str | None
    model_revision: str | None
    pending: dict[str, Any] | None
    replicas: int
    nodes: int
    """The pods of each replica."""
    ranks: int
    capacity_tokens: int | None
    """Of each rank."""
    tiers: list[TierView]
    endpoint: str | None
    model: SourceView
    draft: SourceView | None
    adapters: list[SourceView]
    policies: list[PolicyView]
    pods: list[PodView]
    router: RouterView | None


@dataclass
class Report:
    ready: bool = True
    problems: list[Standing] = field(default_factory=list)
    """The worst first, and causes before what follows from them."""
    cache_namespaces: list[CacheView] = field(default_factory=list)
    unused: list[Standing] = field(default_factory=list)
    """The objects that no CacheNamespace uses."""


async def gather(cluster: Cluster, name: str | None, *, everywhere: bool) -> Report:
    report = Report()
    for namespace in await _namespaces(cluster) if everywhere else [cluster.namespace]:
        world = await replace(cluster, namespace=namespace).world("Pod", "ControllerRevision")
        if name is not None and not everywhere:
            cluster.caches(world, name)
        _add(report, world, name)
    report.problems.sort(key=lambda finding: _WORST_FIRST.index(finding.state))
    report.ready = all(finding.state == "warning" for finding in report.problems)
    return report


async def _namespaces(cluster: Cluster) -> list[str]:
    pages = [await cluster.kube.json("GET", f"/apis/{names.API_VERSION}/{k.plural}") for k in KINDS.values()]
    return sorted({item["metadata"]["namespace"] for page in pages for item in page["items"]})


def _add(report: Report, world: World, name: str | None) -> None:
    caches = [cache for key, cache in sorted(world.caches.items()) if name in (None, key)]
    views = [_cache(cache, world) for cache in caches]
    used = {key for view in views for key in _members(view)}
    report.cache_namespaces += views
    for resource in world.resources():
        if (resource.kind, resource.name) in used or name is None:
            report.problems += _findings(resource)
        if (resource.kind, resource.name) not in used and name is None:
            report.unused.append(verdict_on(resource))


def _members(view: CacheView) -> Iterator[tuple[str, str]]:
    yield "CacheNamespace", view.name
    yield from ((source.kind, source.name) for source in (view.model, view.draft, *view.adapters) if source)
    for policy in view.policies:
        yield "SharingPolicy", policy.name
        yield from (("Tenant", tenant) for scope in policy.scopes for tenant in scope.tenants)


def _findings(resource: Resource) -> Iterator[Standing]:
    verdict = verdict_on(resource)
    if verdict.state != "ready":
        yield verdict
    for condition in resource.status.conditions:
        if condition.type not in _VERDICTS and condition.status == "True":
            yield replace(verdict, state="warning", reason=condition.type, message=condition.message)


def _cache(cache: CacheNamespace, world: World) -> CacheView:
    status, fleet, model = cache.status, Fleet(cache, world), cache.spec.model_ref.name
    engine = (fleet.history.current or cache.spec).engine
    return CacheView(
        namespace=world.namespace,
        name=cache.name,
        state=verdict_on(cache).state,
        version=status.version,
        pinned_version=cache.spec.rollout.pinned_version,
        identity=status.identity,
        model_revision=status.model_revision,
        pending=status.pending.dump() if status.pending else None,
        replicas=cache.spec.replicas,
        nodes=engine.nodes,
        ranks=engine.data_parallel_size,
        capacity_tokens=status.capacity.tokens if status.capacity else None,
        tiers=list(_tiers(cache)),
        endpoint=status.endpoint,
        model=_model(model, world),
        draft=_model(draft, world) if (draft := cache.spec.engine.draft_name) else None,
        adapters=[
            SourceView(
                "Adapter",
                name,
                verdict_on(adapter).state,
                adapter.spec.source.uri,
                revision_of(adapter),
                adapter.status.loaded_pods,
            )
            for name, adapter in sorted(world.adapters.items())
            if adapter.spec.model_ref.name == model and cache.spec.engine.max_loras
        ],
        policies=list(_policies(cache, world)),
        pods=[_pod(pod, fleet) for pod in fleet.pods],
        router=_router(cache, fleet),
    )


def _router(cache: CacheNamespace, fleet: Fleet) -> RouterView | None:
    if not (cache.spec.routing.is_on or fleet.router_pods):
        return None
    in_service = cache.status.router is not None and cache.status.router.in_service
    return RouterView(in_service, [_pod(ServingPod(pod, None), fleet) for pod in fleet.router_pods])


def _tiers(cache: CacheNamespace) -> Iterator[TierView]:
    offload, capacity = cache.spec.cache.offload, cache.status.capacity
    if offload.memory_bytes:
        yield TierView("memory", capacity.memory_tokens if capacity else None)
    if offload.disk:
        yield TierView("disk", capacity.disk_tokens if capacity else None, offload.claim_name)


def _model(name: str, world: World) -> SourceView:
    model = world.models.get(name)
    if model is None:
        return SourceView("Model", name, "stalled")
    return SourceView("Model", name, verdict_on(model).state, model.spec.source.uri, revision_of(model))


def _policies(cache: CacheNamespace, world: World) -> Iterable[PolicyView]:
    governed: dict[str, list[tuple[str, Circle]]] = {}
    for scope, circle in decide_sharing(cache, world).circles.items():
        governed.setdefault(circle.policy.name, []).append((scope, circle))
    return (
        PolicyView(
            name=name,
            state=verdict_on(policy).state,
            scope=policy.spec.scope,
            budget=policy.spec.budget.dump() if policy.spec.budget else {},
            retention=policy.spec.retention.declared(),
            rotate_every=policy.spec.rotate_every,
            scopes=[
                ScopeView(scope, circle.kind, [tenant.name for tenant in circle.members])
                for scope, circle in governed.get(name, ())
            ],
        )
        for name, policy in sorted(world.policies.items())
        if policy.spec.cache_namespace_ref.name == cache.name
    )


def _pod(pod: ServingPod, fleet: Fleet) -> PodView:
    child = pod.child
    is_engine = not (child.label(names.WORKER) or child.label(names.ROUTER))
    state: State = "waiting"
    if child.terminating:
        phase = "Draining"
    elif pod.ready:
        is_fenced = is_engine and child.label(names.SERVING) != "true"
        state, phase = ("stalled", "Fenced") if is_fenced else ("ready", "Ready")
    elif trouble := health.pod_trouble(child):
        state, phase = "stalled", trouble.reason
    else:
        phase = "Starting"
    versions = (r.version.number for r in fleet.history.records if short(r.version.digest) == pod.identity)
    return PodView(
        name=child.name,
        version=next(versions, None),
        state=state,
        phase=phase,
        restarts=sum(container["restartCount"] for container in child.status.get("containerStatuses", ())),
        created=child.manifest["metadata"]["creationTimestamp"],
        workers=[_pod(worker, fleet) for worker in fleet.workers_of(pod)] if is_engine else [],
    )
