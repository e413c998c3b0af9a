"""Each live version's bundle but for its access: what pods serve and fetch, with nobody admitted yet."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from kvscope.api.base import seconds
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.sharing_policy import magnitude
from kvscope.api.source import Location, Pin
from kvscope.plan.content import adapters
from kvscope.plan.content.pins import access_to
from kvscope.plan.content.prefixes import read_prefixes
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.lookups import artifact_of, files_of
from kvscope.plan.core.stored import BundleSet, Ledger, Version, size_of
from kvscope.plan.core.verdicts import Blocked, Caution, stalled
from kvscope.plan.core.world import World, selected
from kvscope_runtime.contract import bundle
from kvscope_runtime.contract.artifacts import Access, Download, FetchPlan
from kvscope_runtime.contract.files import Role

MAX_BYTES = 600_000
"""Of a bundle's Secret. The rest is kept for credentials."""
_KEEP_DROPPED = 900.0
_NOBODY = {
    "serial": 0,
    "issued_at": 0.0,
    "control_token": "",
    "key_salt": "",
    "scopes": {},
    "tenants": {},
    "gateways": (),
    "key_sets": {},
}


@dataclass
class Drafts:
    bundles: dict[str, BundleSet]
    """By short identity. Each can be written and read back, and has room for access."""
    lineup: adapters.Lineup = field(default_factory=adapters.Lineup)
    cautions: list[Caution] = field(default_factory=list)


def draft_bundles(
    cache: CacheNamespace, world: World, fleet: Fleet, versions: dict[str, Version], lineup: adapters.Lineup
) -> Drafts:
    prefixes, cautions = read_prefixes(cache, world)
    drafts = Drafts({}, lineup, cautions)
    while missing := versions.keys() - drafts.bundles.keys():
        identity = min(missing)
        draft, stored = _draft(cache, world, versions[identity], lineup, prefixes), fleet.stored(identity)
        if stored and _is_same(last := _without_access(stored), draft):
            drafts.bundles[identity] = last
        elif (size := size_of(entries := draft.pack())) > MAX_BYTES and lineup.states:
            _refuse_heaviest(lineup, draft, share=1 - MAX_BYTES / size)
            drafts.bundles.clear()
        # One that reads back otherwise would be written on every pass, or be refused by pods.
        elif size > MAX_BYTES or not _is_same(BundleSet.unpack(entries), draft):
            raise ValueError("the bundle cannot be stored")
        else:
            drafts.bundles[identity] = draft
    return drafts


def held_drafts(fleet: Fleet, world: World) -> Drafts:
    """What is stored, for when nothing else can be planned, less all that may have been taken back since."""
    drafts = Drafts({})
    for identity in fleet.secrets:
        if stored := fleet.stored(identity):
            kept = {"public_prefixes": (), "adapters": tuple(_still_callable(stored.bundle, world))}
            draft = _without_access(stored)
            drafts.bundles[identity] = replace(draft, bundle=draft.bundle.model_copy(update=kept))
    return drafts


def _still_callable(stored: bundle.Bundle, world: World) -> Iterator[bundle.Adapter]:
    for entry in stored.adapters:
        adapter = world.adapters.get(entry.name)
        if adapter is None or adapter.uid != entry.uid:
            continue
        callers = selected(adapter.spec.tenant_selector, world)
        if callers is None:
            yield entry
        elif entry.tenants is not None:
            yield entry.model_copy(update={"tenants": tuple(sorted({*entry.tenants} & {*callers}))})


def _draft(
    cache: CacheNamespace,
    world: World,
    version: Version,
    lineup: adapters.Lineup,
    prefixes: list[bundle.PublicPrefix],
) -> BundleSet:
    model, max_age = version.model, cache.spec.runtime.max_policy_age
    downloads = [_download("model", model, world)]
    downloads += [_download("tokenizer", model.tokenizer, world)] if model.tokenizer else []
    downloads += [_download("model", version.draft, world)] if version.draft else []
    entries = []
    for adapter in lineup.adapters:
        with world.faults.contain(adapter, "serving it"):
            if (state := lineup.states.get(adapter.uid)) and (pins := adapters.fitting(state, version)):
                downloads += [_download("adapter", each.pin, world) for each in pins]
                entries.append(adapters.bundle_entry(adapter, pins, world))
    policy = bundle.Bundle(
        **_NOBODY,
        namespace=world.namespace,
        name=cache.name,
        version=bundle.Version(
            number=version.number,
            identity=version.identity,
            model_revision=model.revision,
            model=files_of(model),
            tokenizer=files_of(model.tokenizer) if model.tokenizer else None,
            chat_template=model.chat_template,
            draft=files_of(version.draft) if version.draft else None,
        ),
        served_names=adapters.served_names(cache, version),
        max_policy_age=seconds(max_age) if max_age else None,
        eviction=cache.spec.cache.eviction,
        public_share=magnitude(cache.spec.cache.public_share) / 100,
        fingerprint_tokens=cache.spec.cache.fingerprint_tokens,
        adapters=tuple(entries),
        public_prefixes=tuple(prefixes),
    )
    keep_dropped = max(_KEEP_DROPPED, seconds(cache.spec.rollout.drain_timeout))
    fetch = FetchPlan(serial=0, downloads=tuple(downloads), keep_dropped=keep_dropped)
    return BundleSet(policy, fetch, Ledger(version=version, adapters=lineup.states))


def _without_access(stored: BundleSet) -> BundleSet:
    return BundleSet(
        stored.bundle.model_copy(update=_NOBODY), stored.fetch.model_copy(update={"serial": 0}), stored.ledger
    )


def _is_same(stored: BundleSet, wanted: BundleSet) -> bool:
    return (
        wanted.bundle == stored.bundle
        # Templates print a tool's keys in their order, which equality ignores.
        and [p.model_dump_json() for p in wanted.bundle.public_prefixes]
        == [p.model_dump_json() for p in stored.bundle.public_prefixes]
        and wanted.fetch == stored.fetch
        and wanted.ledger.model_dump() == stored.ledger.model_dump()
    )


def _refuse_heaviest(lineup: adapters.Lineup, draft: BundleSet, *, share: float) -> None:
    """Takes out Adapters until that share of their weight is gone."""
    weights = {uid: len(state.model_dump_json()) for uid, state in lineup.states.items()}
    downloads = (download for download in draft.fetch.downloads if download.role == "adapter")
    for entry in draft.bundle.adapters:
        parts = (entry, *(next(downloads) for _ in entry.revisions))
        weights[entry.uid] += sum(len(part.model_dump_json()) for part in parts)
    excess = share * sum(weights.values())
    message = (
        f"{draft.bundle.name} has no room for it; keep only credentials in the Secrets that its source "
        "names, or select fewer Tenants"
    )
    # Of equals, the youngest goes first.
    for uid in sorted(weights, key=weights.__getitem__)[::-1]:
        if excess > 0:
            lineup.refused[uid] = stalled("TooLarge", message)
            del lineup.states[uid]
            excess -= weights[uid]


def _download(role: Role, pin: Pin, world: World) -> Download:
    location = pin.location
    return Download(
        role=role,
        artifact=artifact_of(pin),
        access=_access(location, world),
        timeout=seconds(location.timeout),
    )


def _access(location: Location, world: World) -> Access:
    """An old revision gets no Secret that has since been given over to another endpoint."""
    if location.secret_ref:
        origins = world.secret_origins.get(location.secret_ref.name)
        if origins and location.origin not in origins:
            location = location.model_copy(update={"secret_ref": None})
    try:
        return access_to(location, world)
    except Blocked:
        # The Model's or Adapter's own status names the missing Secret, and pods may have the files already.
        return Access()
