"""An Adapter's status: its resolution, and its progress in each CacheNamespace that serves it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from kvscope.api.adapter import Adapter, AdapterStatus
from kvscope.api.source import Pin
from kvscope.plan.content import adapters, pins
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
from kvscope.plan.core.world import World, selected
from kvscope.plan.serving import Serving
from kvscope.plan.status import health
from kvscope_runtime.contract.encoding import digest_of, short


def adapter_statuses(
    servings: Iterable[Serving], world: World
) -> Iterator[tuple[Adapter, Callable[[], AdapterStatus | None]]]:
    by_model: dict[str, list[Serving]] = defaultdict(list)
    for serving in servings:
        by_model[serving.version.model_name if serving.version else serving.cache.spec.model_ref.name].append(
            serving
        )
    for adapter in world.adapters.values():
        yield adapter, partial(_status, adapter, by_model[adapter.spec.model_ref.name], world)


def _status(adapter: Adapter, of_model: list[Serving], world: World) -> AdapterStatus | None:
    resolution = pins.resolve_adapter(adapter, world)
    model = adapter.spec.model_ref.name
    hosts = [s for s in of_model if s.cache.spec.engine.max_loras]
    undecided = resolution.unanswered or any(host.unheard for host in hosts)
    if undecided and pins.is_observed(adapter) and resolution.pin == adapter.status.resolved:
        return None

    pin, verdict, enforced = resolution.pin, resolution.verdict, None
    if pin:
        findings = [finding for host in hosts if (finding := _not_served(adapter, pin, host))]
        callers = selected(adapter.spec.tenant_selector, world)
        digest = short(digest_of([adapter.metadata.generation, pin.digest, callers]))
        unconfirmed = next(filter(None, map(health.policy_not_confirmed, hosts)), None)
        if not findings:
            enforced = enforcement(adapter.status.enforced, digest, confirmed=not unconfirmed, now=world.now)
            findings = [unconfirmed] if unconfirmed and not enforced else []
        if model not in world.models:
            findings.insert(
                0, waiting("ModelNotFound", f"Model {model} does not exist; create it, or fix spec.modelRef")
            )
        elif of_model and not hosts:
            message = f"no CacheNamespace of Model {model} serves adapters; set engine.maxLoras on one"
            findings.insert(0, stalled("AdaptersDisabled", message))
        if verdict.state == "ready" and findings:
            verdict = next((finding for finding in findings if finding.state == "stalled"), findings[0])
        elif verdict.state == "ready" and hosts and not adapter.spec.suspend:
            verdict = ready(
                "Serving", f"{pin.revision} is served by {listing([h.cache.name for h in hosts])}"
            )
    return AdapterStatus(
        **summarise(
            adapter, verdict, now=world.now, cautions=[*resolution.cautions(), *_overflows(adapter, hosts)]
        ),
        last_handled_reconcile=pins.handled_reconcile(adapter, resolution),
        resolved=pin,
        loaded_pods=sum(adapters.has_loaded(pod, pin.digest) for h in hosts for pod in h.fleet.ready_pods)
        if pin
        else 0,
        enforced=enforced,
    )


def _overflows(adapter: Adapter, hosts: list[Serving]) -> Iterator[Caution]:
    """A warning only, since any of its callers can bring it about."""
    for host in hosts:
        state = host.lineup.states.get(adapter.uid)
        if state and state.active:
            pin = state.active.pin
            pods = [p.child.name for p in host.fleet.pods if p.report and pin.digest in p.report.overflowed]
            if pods:
                message = (
                    f"{pin.revision} gave NaN or infinite numbers on pod {listing(sorted(pods))}, and those "
                    "requests failed; check its weights and lora_alpha, and upload a new revision"
                )
                yield Caution("Overflowed", "NotFinite", message)


def _not_served(adapter: Adapter, pin: Pin, host: Serving) -> Verdict | None:
    name, lineup = host.cache.name, host.lineup
    if refusal := lineup.refused.get(adapter.uid):
        return refusal
    if adapter.uid in lineup.held:
        return waiting("AwaitingApproval", f"{pin.revision} waits for approval on CacheNamespace {name}")
    state = lineup.states.get(adapter.uid)
    newest = (state.staged or state.active) if state else None
    if state is None or newest is None or host.version is None or newest.pin.digest != pin.digest:
        return waiting("Loading", f"waiting for {name} to take {pin.revision}")
    if misfit := adapters.misfit(newest, host.version):
        return misfit

    kept = f" ({state.active.pin.revision} serves on)" if state.staged and state.active else ""
    pods = [
        pod
        for pod in host.fleet.ready_pods
        if pod.identity in host.versions and not adapters.misfit(newest, host.versions[pod.identity])
    ]
    for pod in pods:
        progress = pod.report.adapters.get(pin.digest) if pod.report else None
        if progress and progress.state == "failed":
            return stalled(
                "LoadFailed", f"pod {pod.child.name} cannot load {pin.revision}: {progress.message}{kept}"
            )
    if host.cache.spec.replicas and (
        state.staged or not pods or not all(adapters.has_loaded(p, pin.digest) for p in pods)
    ):
        return waiting("Loading", f"waiting for the pods of {name} to load {pin.revision}{kept}")
    return None
