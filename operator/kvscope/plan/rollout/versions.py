"""Decides what a CacheNamespace's pods should be, and whether that is a new version, a restart or neither."""

from collections.abc import Collection
from dataclasses import dataclass

from kvscope.api import names
from kvscope.api.base import amount_of, seconds
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.engine import EngineSpec
from kvscope.api.model import ResolvedModel
from kvscope.api.source import Pin
from kvscope.plan.core.fleet import RollHistory
from kvscope.plan.core.lookups import is_pin_of
from kvscope.plan.core.stored import RollRecord, Version
from kvscope.plan.core.verdicts import Blocked, listing, stalled, waiting
from kvscope.plan.core.world import World
from kvscope.plan.rollout import engine as engines
from kvscope.plan.rollout import images, ranks, tiers
from kvscope.plan.rollout.flags import extra_flags
from kvscope.plan.rollout.pods import serving_template, variables
from kvscope_runtime.contract.encoding import digest_of, short
from kvscope_runtime.contract.identity import DRAFT, changed_inputs


@dataclass(frozen=True)
class _Content:
    """What a pin to a recorded version holds still."""

    model_name: str
    model: ResolvedModel
    draft: Pin | None
    engine: EngineSpec
    image: str | None
    """None leaves it to the default."""


def wanted_record(
    cache: CacheNamespace, world: World, history: RollHistory, running: Collection[str]
) -> RollRecord:
    """The record that the spec asks for; `history.current` itself when that restarts nothing.

    `running` holds the short identities that have pods.
    """
    if history.revisions and history.current is None:
        name = history.revisions[0].name
        message = f"ControllerRevision {name} cannot be read; run the release that wrote it, or delete it"
        raise Blocked(stalled("HistoryUnreadable", message))
    _check_pod(cache, world)
    pinned = _pinned(cache, history)
    content = pinned or _declared(cache, world, history)
    tiers.check(cache.spec, content.engine)

    # Defaults stay as they were for as long as nothing else asks for new pods.
    for past in history.records:
        if past is history.current or short(past.version.digest) in running:
            same = _draft(cache, content, world, past=past)
            if same.digest == past.digest:
                return past if past is history.current else _numbered(cache, same, world, history, like=past)
    return _numbered(cache, _draft(cache, content, world, past=None), world, history, like=None)


def _pinned(cache: CacheNamespace, history: RollHistory) -> _Content | None:
    number = cache.spec.rollout.pinned_version
    if number is None:
        return None
    for record in history.records:
        if record.version.number == number:
            version = record.version
            return _Content(
                version.model_name, version.model, version.draft, record.engine, record.engine_image
            )
    known = listing([str(n) for n in sorted({r.version.number for r in history.records})], most=20)
    message = (
        f"spec.rollout.pinnedVersion: version {number} is not on record; choose one of: {known or 'none'}"
    )
    raise Blocked(stalled("VersionNotFound", message))


def _declared(cache: CacheNamespace, world: World, history: RollHistory) -> _Content:
    name, engine = cache.spec.model_ref.name, cache.spec.engine
    engines.check(engine)
    ranks.check(cache.spec)
    # Asked first, so that it resolves while the Model does.
    image = images.ask_declared(cache, world)
    model, draft = _usable_model(name, world, field="spec.modelRef"), None
    if engine.draft_name:
        draft = draft_pin(_usable_model(engine.draft_name, world, field="spec.engine.speculative.modelRef"))
    engines.check_against(engine, model)
    return _Content(name, model, draft, engine, image.settle(history.records))


def draft_pin(model: Pin) -> Pin:
    """A draft sees the target's tokens, so its Model's own tokenizer and template play no part."""
    return Pin(**{name: getattr(model, name) for name in Pin.model_fields})


def _usable_model(name: str, world: World, *, field: str) -> ResolvedModel:
    """A stale pin of the same source will do. A pin of the source before an edit would mix two edits."""
    model = world.models.get(name)
    if model is None:
        raise Blocked(waiting("ModelNotFound", f"Model {name} does not exist; create it, or fix {field}"))
    pin, spec = model.status.resolved, model.spec
    if pin and (
        spec.suspend
        or (
            is_pin_of(pin, spec.source)
            and is_pin_of(pin.tokenizer, spec.tokenizer)
            and (pin.chat_template is None) == (spec.chat_template is None)
        )
    ):
        return pin
    cause = model.status.condition("Ready")
    detail = cause.message if cause and cause.status == "False" else "resolving the source"
    raise Blocked(waiting("ModelNotReady", f"Model {name} is not resolved: {detail}"))


def _check_pod(cache: CacheNamespace, world: World) -> None:
    if tls := cache.spec.service.tls:
        for key in ("tls.crt", "tls.key"):
            world.secret_text(tls.secret_ref, key)
    for volume in cache.spec.pod_template.spec.declared().get("volumes", ()):
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        if claim and claim in (cache.spec.storage.claim_name, cache.spec.cache.offload.claim_name):
            message = f"spec.podTemplate: the volume {volume['name']} holds the engine's files; remove it"
            raise Blocked(stalled("InvalidSpec", message))


def source_claims(model: ResolvedModel, draft: Pin | None = None) -> set[str]:
    return {pin.location.claim for pin in (model, model.tokenizer, draft) if pin and pin.location.claim}


def _draft(cache: CacheNamespace, content: _Content, world: World, *, past: RollRecord | None) -> RollRecord:
    spec, engine = cache.spec, content.engine
    image = content.image or (
        past.engine_image if past and past.engine.image is None else images.default(cache, world)
    )
    runtime_image = spec.runtime.image or (
        past.runtime_image if past and past.runtime_image_is_default else world.defaults.runtime_image
    )
    claims = sorted(source_claims(content.model, content.draft) | set(spec.storage.source_claims))
    size = spec.cache.size_per_device
    shape = {
        "engine.image": image,
        "engine.maxLoras": engine.max_loras,
        "engine.maxCpuLoras": engine.max_cpu_loras,
        "engine.args": extra_flags(engine),
        "engine.env": {variable.name: variable.declared() for variable in engine.env},
        "runtime.image": runtime_image,
        "runtime.resources": spec.runtime.resources and spec.runtime.resources.declared(),
        "runtime.env": variables(spec.runtime.env),
        "cache.sizePerDevice": size and str(amount_of(size)),
        "cache.offload": tiers.shape(spec.cache.offload),
        "resources": spec.resources.declared(),
        "podTemplate": spec.pod_template.declared(),
        "storage.claimName": spec.storage.claim_name,
        "storage.sourceClaims": claims,
        "service.tls": spec.service.tls and spec.service.tls.declared(),
        "rollout.drainTimeout": str(seconds(spec.rollout.drain_timeout)),
    }
    parts = content.model.parts | ({DRAFT: content.draft.digest} if content.draft else {})
    return RollRecord(
        version=Version(
            number=0,
            identity=parts | engines.identity_inputs(engine, image=image),
            model_name=content.model_name,
            model=content.model,
            draft=content.draft,
            source_claims=tuple(claims),
        ),
        engine=engine,
        engine_image=image,
        runtime_image=runtime_image,
        runtime_image_is_default=spec.runtime.image is None,
        store_claim=spec.storage.claim_name,
        shape={name: short(digest_of(value)) for name, value in shape.items() if value},
    )


def _numbered(
    cache: CacheNamespace, draft: RollRecord, world: World, history: RollHistory, *, like: RollRecord | None
) -> RollRecord:
    current, pinned = history.current, cache.spec.rollout.pinned_version
    # The status remembers the number when the ControllerRevisions are gone.
    last, last_identity = (
        (current.version.number, current.version.digest)
        if current
        else (cache.status.version or 0, cache.status.identity)
    )
    highest = max([last, *(record.version.number for record in history.records)])
    number = pinned or (last if draft.version.digest == last_identity else highest + 1)
    record = draft.model_copy(update={"version": draft.version.model_copy(update={"number": number})})
    cause = _cause(current, record)
    assigned = world.defaults.assigned_users
    return record.model_copy(
        update={
            "template": like.template if like else serving_template(cache, record, assigned_users=assigned),
            "cause": f"pinned to version {pinned}: {cause}" if pinned else cause,
        }
    )


def _cause(old: RollRecord | None, new: RollRecord) -> str:
    revision = new.version.model.revision
    if old is None:
        return f"first version, at {revision}"
    changed = changed_inputs(old.version.identity, new.version.identity)
    changed += [
        name for name in changed_inputs(old.shape, new.shape) if not any(c.startswith(name) for c in changed)
    ]
    cause = f"{listing(changed, most=12)} changed"
    moves = [
        f"{label}{was.revision} to {now.revision}"
        for label, was, now in (
            ("", old.version.model, new.version.model),
            ("draft ", old.version.draft, new.version.draft),
        )
        if was and now and was.digest != now.digest
    ]
    return f"{cause} ({'; '.join(moves)})" if moves else cause


def approval_digest(record: RollRecord, adapters: dict[str, str]) -> str:
    """Names the whole state that is asked for, so that it holds while that state is applied in steps."""
    return digest_of([record.digest, adapters])


def is_approved(cache: CacheNamespace, digest: str) -> bool:
    given = (cache.annotation(names.APPROVE) or "").strip()
    return cache.spec.rollout.approval == "Automatic" or given == digest
