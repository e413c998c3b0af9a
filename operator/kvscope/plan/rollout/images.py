"""From the engine image's tag to its digest."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvscope.api import names
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.plan.core.lookups import Answer, ImageLookup
from kvscope.plan.core.stored import RollRecord
from kvscope.plan.core.verdicts import Blocked, Verdict, waiting
from kvscope.plan.core.world import World

RESOLVING = waiting("ResolvingImage", "resolving the engine image's tag")
_INTERVAL = 300.0
_PULL_SECRET_KEY = ".dockerconfigjson"


@dataclass(frozen=True)
class Asked:
    reference: str | None
    answer: Answer | None
    hint: str = ""

    def settle(self, records: Iterable[RollRecord] = ()) -> str | None:
        """The image by digest. While the registry is down, that is what the tag last stood for."""
        if self.reference is None:
            return None
        if self.answer is None:
            raise Blocked(RESOLVING)
        recorded = (r.engine_image for r in records if r.engine.image == self.reference)
        image: str | None = self.answer.value or next(recorded, None)
        if image is None and (failure := self.failure):
            raise Blocked(failure)
        return image

    @property
    def failure(self) -> Verdict | None:
        failure = self.answer and self.answer.failure
        if not failure:
            return None
        message = f"the engine image {self.reference} did not resolve: {failure.message}{self.hint}"
        return Verdict(failure.state, failure.reason, message)


def ask_declared(cache: CacheNamespace, world: World) -> Asked:
    reference = cache.spec.engine.image
    return _ask(reference, cache, world) if reference else Asked(None, None)


def default(cache: CacheNamespace, world: World) -> str:
    return _ask(world.defaults.engine_image, cache, world).settle() or world.defaults.engine_image


def _ask(reference: str, cache: CacheNamespace, world: World) -> Asked:
    if "@" in reference:
        return Asked(reference, Answer(reference))
    refs = cache.spec.pod_template.spec.image_pull_secrets
    readable = [ref for ref in refs if _PULL_SECRET_KEY in world.secrets.get(ref.name, ())]
    lookup = ImageLookup(
        interval=_INTERVAL,
        nonce=cache.annotation(names.RECONCILE),
        reference=reference,
        pull_secrets=tuple(world.secret_text(ref, _PULL_SECRET_KEY) for ref in readable),
        ca=world.certificates(cache.spec.engine.cert_secret_ref),
    )
    hints = (
        f"; the pull secret {ref.name} is missing or lacks the label {names.WATCH}={names.WATCH_USER}"
        for ref in refs
        if ref not in readable
    )
    return Asked(reference, world.ask(lookup), "".join(hints))
