"""Moves an adapter's alias to a new revision: stage it, and switch once every Ready pod has loaded it."""

from dataclasses import dataclass, field

from kvscope.api.adapter import Adapter
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.plan.core.fleet import Fleet, ServingPod
from kvscope.plan.core.lookups import is_pin_of
from kvscope.plan.core.stored import AdapterPin, AdapterState, Version
from kvscope.plan.core.verdicts import Verdict, stalled
from kvscope.plan.core.world import World, selected
from kvscope_runtime.contract import bundle
from kvscope_runtime.contract.identity import MAX_LORA_RANK

MAX_ADAPTERS = 200


@dataclass
class Lineup:
    """The Adapters of one CacheNamespace."""

    adapters: list[Adapter] = field(default_factory=list)
    refused: dict[str, Verdict] = field(default_factory=dict)
    """By uid, as are the rest."""
    states: dict[str, AdapterState] = field(default_factory=dict)
    held: dict[str, str] = field(default_factory=dict)
    """What waits for approval."""
    asked: dict[str, AdapterPin] = field(default_factory=dict)

    @property
    def asked_digests(self) -> dict[str, str]:
        return {uid: pin.pin.digest for uid, pin in self.asked.items()}


def served_names(cache: CacheNamespace, version: Version) -> tuple[str, ...]:
    return cache.spec.served_names or (version.model_name,)


def line_up(cache: CacheNamespace, world: World, versions: dict[str, Version]) -> Lineup:
    """The older Adapter keeps a name, so that a new one cannot take over another's callers."""
    models = {version.model_name for version in versions.values() if MAX_LORA_RANK in version.identity}
    taken = {name: "the base model" for version in versions.values() for name in served_names(cache, version)}
    lineup = Lineup()
    candidates = (adapter for model in models for adapter in world.adapters_by_model.get(model, ()))
    for adapter in sorted(candidates, key=lambda a: (a.metadata.creation_timestamp, a.name)):
        if clash := next((name for name in adapter.served_names if name in taken), None):
            message = (
                f"{taken[clash]} is already served as {clash!r} in {cache.name}; change spec.servedNames"
            )
            lineup.refused[adapter.uid] = stalled("NameTaken", message)
        elif len(lineup.adapters) == MAX_ADAPTERS:
            message = f"{cache.name} already serves {MAX_ADAPTERS} Adapters, which is the limit; delete one"
            lineup.refused[adapter.uid] = stalled("TooManyAdapters", message)
        else:
            lineup.adapters.append(adapter)
            taken |= dict.fromkeys(adapter.served_names, f"Adapter {adapter.name}")
            with world.faults.contain(adapter, "its revision"):
                if asked := _asked(adapter):
                    lineup.asked[adapter.uid] = asked
    return lineup


def advance(lineup: Lineup, fleet: Fleet, versions: dict[str, Version], *, approved: bool) -> None:
    last = fleet.newest.ledger.adapters if fleet.newest else {}
    pods = [(pod, versions[pod.identity]) for pod in fleet.ready_pods if pod.identity in versions]
    for adapter in lineup.adapters:
        state = last.get(adapter.uid, AdapterState())
        active, staged, asked = state.active, state.staged, lineup.asked.get(adapter.uid)
        if asked and active and asked.pin.digest == active.pin.digest:
            active, staged = asked, None
        elif asked and (
            approved or not (active or staged) or (staged and staged.pin.digest == asked.pin.digest)
        ):
            staged = asked
        elif asked:
            lineup.held[adapter.uid] = f"Adapter {adapter.name} moves to {asked.pin.revision}"
        if staged and _may_switch(active, staged, pods, fleet):
            active, staged = staged, None
        if active or staged:
            lineup.states[adapter.uid] = AdapterState(active=active, staged=staged)


def misfit(pin: AdapterPin, version: Version) -> Verdict | None:
    """Why this version's pods cannot serve the revision."""
    if pin.model_name != version.model_name or MAX_LORA_RANK not in version.identity:
        return stalled("NotServed", f"version {version.number} serves no adapters of Model {pin.model_name}")
    if pin.base_digest not in (None, version.model.digest):
        return stalled(
            "BaseMismatch",
            f"out of service: Model {version.model_name} is at {version.model.digest}, not at "
            "spec.baseDigest; give an adapter trained on it and its digest, or return the Model",
        )
    if (claim := pin.pin.location.claim) and claim not in version.source_claims:
        message = f"pods do not mount the claim {claim}; add it to the CacheNamespace's storage.sourceClaims"
        return stalled("ClaimNotMounted", message)
    return None


def fitting(state: AdapterState, version: Version) -> list[AdapterPin]:
    """The revisions for this version's pods; the first is the one to serve."""
    return [pin for pin in (state.active, state.staged) if pin and not misfit(pin, version)]


def bundle_entry(adapter: Adapter, pins: list[AdapterPin], world: World) -> bundle.Adapter:
    return bundle.Adapter(
        name=adapter.name,
        uid=adapter.uid,
        served_names=adapter.served_names,
        tenants=selected(adapter.spec.tenant_selector, world),
        revisions=tuple(bundle.AdapterRevision(digest=p.pin.digest, revision=p.pin.revision) for p in pins),
        # With no older revision to serve, a pod serves a new one as soon as it has it.
        active=pins[0].pin.digest,
    )


def has_loaded(pod: ServingPod, digest: str) -> bool:
    progress = pod.report.adapters.get(digest) if pod.report else None
    return progress is not None and progress.state == "ready"


def _asked(adapter: Adapter) -> AdapterPin | None:
    pin = adapter.status.resolved
    if pin is None or not (adapter.spec.suspend or is_pin_of(pin, adapter.spec.source)):
        return None
    return AdapterPin(pin=pin, model_name=adapter.spec.model_ref.name, base_digest=adapter.spec.base_digest)


def _may_switch(
    active: AdapterPin | None, staged: AdapterPin, pods: list[tuple[ServingPod, Version]], fleet: Fleet
) -> bool:
    """A pod of an older base that can serve only `active` holds the switch until it is gone."""
    if active is None:
        return True
    involved = [(pod, v) for pod, v in pods if not (misfit(active, v) and misfit(staged, v))]
    return bool(involved) and all(
        # A report on an older bundle may name content that the pod has unloaded since.
        not misfit(staged, version) and has_loaded(pod, staged.pin.digest) and fleet.is_current(pod)
        for pod, version in involved
    )
