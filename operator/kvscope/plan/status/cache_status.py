"""A CacheNamespace's status."""

from collections.abc import Iterator

from kvscope.api import names
from kvscope.api.cache_namespace_status import CacheNamespaceStatus, Capacity, Roll
from kvscope.plan.access.credentials import Directory
from kvscope.plan.access.roster import MAX_CREDENTIALS
from kvscope.plan.core.verdicts import Blocked, Caution, Verdict, listing, ready, summarise, waiting
from kvscope.plan.core.world import World
from kvscope.plan.rollout import enclosure, images, workload
from kvscope.plan.serving import Serving
from kvscope.plan.status import abilities, health, router_status
from kvscope.plan.status.erasure import Holders
from kvscope_runtime.contract.features import PACKED_LAYERS, needed_by


def cache_status(serving: Serving, world: World, directory: Directory) -> CacheNamespaceStatus | None:
    cache, fleet, version = serving.cache, serving.fleet, serving.version
    before = cache.status
    # After a restart, what was true stands until pods and registry have had their say.
    if before.observed_generation == cache.metadata.generation and (
        serving.unheard or serving.blocked is images.RESOLVING
    ):
        return None
    current = fleet.history.current
    serials = [bundles.bundle.serial for bundles in serving.issue.bundles.values()]
    holders = Holders([serving], world)
    grouped = fleet.workers or (current and current.engine.nodes > 1)
    return CacheNamespaceStatus(
        **summarise(
            cache, _verdict(serving, world), now=world.now, cautions=_cautions(serving, world, directory)
        ),
        last_handled_reconcile=cache.annotation(names.RECONCILE),
        last_handled_rotate=cache.annotation(names.ROTATE),
        last_handled_approve=cache.annotation(names.APPROVE),
        version=version.number if version else before.version,
        identity=version.digest if version else before.identity,
        model_revision=version.model.revision if version else None,
        draft_revision=version.draft.revision if version and version.draft else None,
        engine_image=current.engine_image if current else None,
        pending=serving.pending,
        last_roll=current
        and Roll(
            time=fleet.history.revisions[0].manifest["metadata"]["creationTimestamp"], cause=current.cause
        ),
        capacity=_capacity(serving),
        replicas=sum(not pod.child.terminating for pod in fleet.pods),
        ready_replicas=len(fleet.ready_pods),
        enforcing_replicas=sum(map(serving.has_confirmed, fleet.ready_pods)),
        pods=f"{len(fleet.ready_pods)}/{cache.spec.replicas}",
        selector=f"{names.CACHE_NAMESPACE}={cache.name}" + (f",!{names.WORKER}" if grouped else ""),
        credentials=serving.issue.roster.count,
        enforced_serial=max(serials, default=None) if serving.confirmed else before.enforced_serial,
        erased_serial=holders.erased_serial(before.erased_serial),
        erasure=holders.erasure(cache, before.erasure),
        endpoint=workload.endpoint(cache) if current else None,
        router=router_status.summary(serving),
    )


def _verdict(serving: Serving, world: World) -> Verdict:
    """The first finding that needs a person, or else the first of all."""
    findings = [
        finding
        for finding in (
            world.failures.get(serving.cache.uid),
            serving.blocked,
            _awaiting_approval(serving),
            health.store_not_filled(serving),
            health.pods_cannot_run(serving),
            health.pods_not_ready(serving),
            health.policy_not_confirmed(serving),
            _runtime_too_old(serving, world),
            router_status.router_not_ready(serving),
            waiting("Progressing", "applying the spec") if serving.writes else None,
        )
        if finding
    ]
    if findings:
        return next((finding for finding in findings if finding.state == "stalled"), findings[0])
    number = serving.version.number if serving.version else 0
    unit = "group(s) of pods" if serving.fleet.leaders() else "pod(s)"
    return ready("Serving", f"version {number} is served by {len(serving.fleet.ready_pods)} {unit}")


def _runtime_too_old(serving: Serving, world: World) -> Verdict | None:
    bundles = [each.bundle for each in serving.issue.bundles.values()]
    policy = (document for bundle in bundles for document in (bundle, *bundle.public_prefixes))
    rules = (rule for bundle in bundles for gateway in bundle.gateways for rule in gateway.tokens)
    needed = (feature for document in (*policy, *rules) for feature in needed_by(document))
    fleet, image = serving.fleet, world.defaults.runtime_image
    findings = [abilities.runtime_too_old(needed, fleet.ready_pods, image=image)]
    # Content concerns only the pods of its version, and may be what keeps them from being Ready.
    for identity, each in serving.issue.bundles.items():
        content = (each.bundle.version, *(download.artifact for download in each.fetch.downloads))
        pods = [pod for pod in fleet.pods if pod.identity == identity and not pod.child.terminating]
        for_content = [feature for document in content for feature in needed_by(document)]
        for_content += [PACKED_LAYERS for download in each.fetch.downloads if download.artifact.is_packed]
        findings.append(abilities.runtime_too_old(for_content, pods, image=image))
    return next(filter(None, findings), None)


def _awaiting_approval(serving: Serving) -> Verdict | None:
    if serving.pending is None:
        return None
    command = f"kubectl annotate --overwrite cachenamespace {serving.cache.name}"
    return waiting(
        "AwaitingApproval",
        f"{listing(serving.pending.changes)}; to approve: {command} {names.APPROVE}={serving.pending.digest}",
    )


def _capacity(serving: Serving) -> Capacity | None:
    reports = (pod.report for pod in serving.fleet.ready_pods if pod.report)
    sizes = [
        Capacity(
            blocks=r.blocks,
            block_size=r.block_size,
            tokens=r.blocks * r.block_size,
            most_tokens=r.most_tokens,
            memory_tokens=r.tier_blocks.get("memory", 0) * r.block_size or None,
            disk_tokens=r.tier_blocks.get("disk", 0) * r.block_size or None,
        )
        for r in reports
        if r.blocks and r.block_size
    ]
    return min(
        sizes, key=lambda size: (size.tokens, size.memory_tokens or 0, size.disk_tokens or 0), default=None
    )


def _cautions(serving: Serving, world: World, directory: Directory) -> Iterator[Caution]:
    cache = serving.cache
    yield from serving.cautions
    if refused := serving.issue.roster.refused:
        yield Caution("CredentialLimit", "TooManyCredentials", credential_limit(cache.name, listing(refused)))
    for index, gateway in enumerate(directory.gateways[cache.name]):
        for problem in gateway.problems:
            yield Caution("GatewayUnavailable", problem.reason, f"spec.gateways[{index}]: {problem.message}")
        yield from gateway.cautions
    yield from _stale_sources(serving, world)
    yield from enclosure.exposure(world, serving.fleet)
    yield from router_status.cautions(serving, world)
    yield from abilities.engine_cautions(serving.fleet.ready_pods)
    for report in (pod.report for pod in serving.fleet.ready_pods if pod.report):
        if report.guarantee_scale < 1:
            message = (
                f"guarantees add up to more than the pool, and are scaled to {report.guarantee_scale:.0%}; "
                "lower them, or raise cache.sizePerDevice"
            )
            yield Caution("Overcommitted", "GuaranteesScaledDown", message)
        for name, progress in report.public_prefixes.items():
            if progress.state == "failed":
                message = f"the public prefix {name} is not shared: {progress.message}"
                yield Caution("PublicPrefixUnavailable", "NotPinned", message)
            elif progress.state == "ready" and progress.message:
                message = f"the public prefix {name} is shared only in part: {progress.message}"
                yield Caution("PublicPrefixUnavailable", "PartlyPinned", message)


def _stale_sources(serving: Serving, world: World) -> Iterator[Caution]:
    if serving.blocked:
        return
    for model in filter(None, map(world.models.get, serving.cache.spec.model_names)):
        if (cause := model.status.condition("Ready")) and cause.status == "False":
            yield Caution("SourceStale", cause.reason, f"Model {model.name}: {cause.message}")
    try:
        failure = images.ask_declared(serving.cache, world).failure
    except Blocked as blocked:
        failure = blocked.verdict
    if failure:
        yield Caution("SourceStale", failure.reason, failure.message)


def credential_limit(cache: str, whose: str) -> str:
    return (
        f"{cache} has no room for the new credentials of {whose}: a CacheNamespace holds {MAX_CREDENTIALS}, "
        "or fewer where names are long; remove some, or use a gateway or OIDC"
    )
