"""From a Model's or Adapter's sources to the pinned content in its status.

Everything downstream reads the pin from the stored status and never from a lookup. An operator that
restarts while a source is down therefore cannot fall back to a revision older than one it has rolled to.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

from kvscope.api import names
from kvscope.api.adapter import Adapter
from kvscope.api.base import seconds
from kvscope.api.model import Model, ModelStatus, ResolvedModel
from kvscope.api.source import Location, Pin, PinnedFile, SourceSpec
from kvscope.plan.core.lookups import ContentLookup, files_of, is_pin_of, source_digest
from kvscope.plan.core.verdicts import Blocked, Caution, Verdict, ready, stalled, summarise, waiting
from kvscope.plan.core.world import World
from kvscope_runtime.contract.artifacts import Access, Artifact
from kvscope_runtime.contract.files import Role
from kvscope_runtime.contract.identity import content_inputs

MAX_TEMPLATE_BYTES = 64 * 1024
_MAX_ACCESS_BYTES = 256 * 1024
_RESOLVING = waiting("Resolving", "resolving the source")

P = TypeVar("P", bound=Pin)


@dataclass(frozen=True)
class Resolution(Generic[P]):
    pin: P | None
    """The last good one."""
    verdict: Verdict

    @property
    def unanswered(self) -> bool:
        return self.verdict is _RESOLVING

    def cautions(self) -> list[Caution]:
        pins = [self.pin, self.pin.tokenizer if isinstance(self.pin, ResolvedModel) else None]
        return [Caution("WeakPin", "NotVersioned", pin.warning) for pin in pins if pin and pin.warning]


def model_status(model: Model, world: World) -> ModelStatus | None:
    resolution = resolve_model(model, world)
    if resolution.unanswered and is_observed(model):
        return None
    return ModelStatus(
        **summarise(model, resolution.verdict, now=world.now, cautions=resolution.cautions()),
        last_handled_reconcile=handled_reconcile(model, resolution),
        resolved=resolution.pin,
    )


def resolve_model(model: Model, world: World) -> Resolution[ResolvedModel]:
    """Model, tokenizer and template move together or not at all, so that one edit is one roll."""
    last = model.status.resolved
    if model.spec.suspend:
        return _suspended(last)
    try:
        sources: dict[Role, tuple[SourceSpec, Pin | None]] = {"model": (model.spec.source, last)}
        if model.spec.tokenizer:
            sources["tokenizer"] = (model.spec.tokenizer, last.tokenizer if last else None)
        template = _chat_template(model, world)
        pins = _pins(model, sources, world)
    except Blocked as blocked:
        return _kept(last, blocked.verdict)
    tokenizer = pins.get("tokenizer")
    parts = content_inputs(
        model=files_of(pins["model"]),
        tokenizer=files_of(tokenizer) if tokenizer else None,
        chat_template=template,
    )
    return _resolved(
        ResolvedModel(**dict(pins["model"]), parts=parts, tokenizer=tokenizer, chat_template=template)
    )


def resolve_adapter(adapter: Adapter, world: World) -> Resolution[Pin]:
    last = adapter.status.resolved
    if adapter.spec.suspend:
        return _suspended(last)
    try:
        return _resolved(_pins(adapter, {"adapter": (adapter.spec.source, last)}, world)["adapter"])
    except Blocked as blocked:
        return _kept(last, blocked.verdict)


def is_observed(resource: Model | Adapter) -> bool:
    """While true, a status is left alone until the source answers, so that a restart writes nothing."""
    return resource.status.observed_generation == resource.metadata.generation


def handled_reconcile(resource: Model | Adapter, resolution: Resolution[P]) -> str | None:
    if resolution.unanswered:
        return resource.status.last_handled_reconcile
    return resource.annotation(names.RECONCILE)


def access_to(location: Location, world: World) -> Access:
    ref = location.secret_ref
    access = Access(
        secret={key: world.secret_text(ref, key).strip() for key in world.secret(ref)} if ref else {},
        ca=world.certificates(location.cert_secret_ref),
    )
    # They go into the bundle's Secret.
    if len(access.model_dump_json().encode()) > _MAX_ACCESS_BYTES:
        message = "the source's Secrets hold more than 256 KiB; keep only its credentials and CA in them"
        raise Blocked(stalled("SecretInvalid", message))
    return access


def _pins(
    owner: Model | Adapter, sources: dict[Role, tuple[SourceSpec, Pin | None]], world: World
) -> dict[Role, Pin]:
    answers = {
        role: world.ask(
            ContentLookup(
                interval=seconds(owner.spec.interval),
                nonce=owner.annotation(names.RECONCILE),
                owner=owner.reference(),
                role=role,
                source=source,
                access=access_to(source, world),
                needs_tokenizer=role == "tokenizer" or "tokenizer" not in sources,
                previous=last if is_pin_of(last, source) else None,
            )
        )
        for role, (source, last) in sources.items()
    }
    pins = {}
    for role, answer in answers.items():
        if answer is None:
            raise Blocked(_RESOLVING)
        if answer.failure:
            raise Blocked(answer.failure)
        pins[role] = pin_of(answer.value, sources[role][0])
    return pins


def pin_of(artifact: Artifact, source: SourceSpec) -> Pin:
    return Pin(
        revision=artifact.revision,
        digest=artifact.digest,
        location=Location(
            uri=artifact.uri,
            sub_path=artifact.sub_path,
            endpoint=artifact.endpoint,
            secret_ref=source.secret_ref,
            cert_secret_ref=source.cert_secret_ref,
            timeout=source.timeout,
        ),
        files=tuple(PinnedFile(path=f.path, size=f.size, sha256=f.sha256, ref=f.ref) for f in artifact.files),
        source_digest=source_digest(source),
        warning=artifact.warning,
    )


def _chat_template(model: Model, world: World) -> str | None:
    if model.spec.chat_template is None:
        return None
    ref = model.spec.chat_template.config_map_key_ref
    text = world.config_text(ref)
    if not text.strip() or len(text.encode()) > MAX_TEMPLATE_BYTES:
        message = f"the entry {ref.key!r} of ConfigMap {ref.name} must hold a template of at most 64 KiB"
        raise Blocked(stalled("ConfigMapInvalid", message))
    # Jinja drops one final newline, so a file renders the same with it and without.
    return text if text.endswith("\n") else text + "\n"


def _resolved(pin: P) -> Resolution[P]:
    return Resolution(pin, ready("Resolved", f"resolved to {pin.revision}"))


def _suspended(last: P | None) -> Resolution[P]:
    if last is None:
        return Resolution(None, stalled("Suspended", "nothing was resolved yet; set spec.suspend to false"))
    return Resolution(last, ready("Suspended", f"suspended at {last.revision}"))


def _kept(last: P | None, verdict: Verdict) -> Resolution[P]:
    if last is None or verdict is _RESOLVING:
        return Resolution(last, verdict)
    message = f"{verdict.message} (keeping the last good revision, {last.revision})"
    return Resolution(last, Verdict(verdict.state, verdict.reason, message))
