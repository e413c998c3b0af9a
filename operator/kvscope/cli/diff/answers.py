"""Answers a plan's lookups: from the cluster's records if the files change nothing, else from the source.

Files under review are not trusted. A Secret of the cluster goes only to a host that it is already used for.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from kvscope.api.source import Pin
from kvscope.cli.diff.overlay import Worlds
from kvscope.cli.diff.report import NEW_CONTENT, Change, Unknown
from kvscope.controllers.kube import Kube
from kvscope.controllers.resolvers import Resolvers
from kvscope.controllers.settings import Settings
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.lookups import Answer, ContentLookup, ImageLookup, Lookup, artifact_of, source_digest
from kvscope.plan.core.stored import RollRecord
from kvscope.plan.core.verdicts import stalled, waiting
from kvscope.plan.core.world import Defaults, World
from kvscope.sources.checks import LEFT_OUT
from kvscope.sources.protocol import SourceError, SourceRequest
from kvscope.sources.resolve import needs_job
from kvscope_runtime.contract.artifacts import Artifact
from kvscope_runtime.contract.encoding import digest_of
from kvscope_runtime.contract.files import File

NOT_KNOWN = waiting("NotKnown", "its content could not be known here")
UNKNOWN_IMAGE = "unknown@sha256:" + "0" * 64

_ANY_KEYS = {"keys": [], "issuer": "cluster"}
_USUAL_FILES = {
    "model": ("config.json", "model.safetensors", "tokenizer.json"),
    "tokenizer": ("tokenizer.json",),
    "adapter": ("adapter_config.json", "adapter_model.safetensors"),
}


def records_of(world: World) -> Iterator[RollRecord]:
    """The newest first."""
    revisions = [child for cache in world.caches.values() for child in Fleet(cache, world).history.revisions]
    revisions.sort(key=lambda child: child.manifest["metadata"]["creationTimestamp"], reverse=True)
    return (child.record for child in revisions if child.record)


def defaults_in_use(world: World) -> Defaults:
    """The operator's settings are not the user's to read, but each roll records them."""
    records = list(records_of(world))
    return Defaults(
        engine_image=next((r.engine_image for r in records if r.engine.image is None), UNKNOWN_IMAGE),
        runtime_image=next((r.runtime_image for r in records if r.runtime_image_is_default), UNKNOWN_IMAGE),
    )


async def made_up(lookup: Lookup) -> Answer:
    """For a namespace that is only imagined: each source and tag stands for content of its own."""
    if isinstance(lookup, ImageLookup):
        return Answer(f"{lookup.reference}@{digest_of(lookup.reference)}")
    if not isinstance(lookup, ContentLookup):
        return Answer(_ANY_KEYS)
    source, sha256 = lookup.source, source_digest(lookup.source).removeprefix("sha256:")
    files = tuple(File(path=path, size=1, sha256=sha256) for path in _USUAL_FILES[lookup.role])
    where = {"uri": source.uri, "sub_path": source.sub_path, "endpoint": source.endpoint}
    return Answer(Artifact.model_validate({**where, "revision": source.uri, "files": files}))


class Answers:
    """Without `kube`, no source is contacted."""

    def __init__(self, kube: Kube | None, worlds: Worlds, *, timeout: float) -> None:
        self._worlds = worlds
        self._timeout = timeout
        self._resolvers = Resolvers(kube, Settings(runtime_image=UNKNOWN_IMAGE)) if kube else None
        self._images = {r.engine.image: r.engine_image for r in reversed(list(records_of(worlds.before)))}

    async def recall(self, lookup: Lookup) -> Answer:
        """For the live world, which is taken as the operator last saw it."""
        if isinstance(lookup, ContentLookup):
            return Answer(artifact_of(lookup.previous)) if lookup.previous else Answer(failure=NOT_KNOWN)
        if isinstance(lookup, ImageLookup):
            image = self._images.get(lookup.reference)
            return Answer(image) if image else Answer(failure=NOT_KNOWN)
        return Answer(_ANY_KEYS)

    async def find(self, lookup: Lookup) -> Answer:
        """For the world with the files applied."""
        recalled = await self.recall(lookup)
        # The same question of the live world: the operator has not answered it yet, files or no files.
        if (recalled.value or lookup.key in self._worlds.before.asked) and not self._resumes(lookup):
            return recalled
        try:
            return Answer(await self._resolve(lookup))
        except SourceError as error:
            # Unlike a failure to reach the source, the operator would meet this one too.
            if error.reason == LEFT_OUT:
                return Answer(failure=stalled(error.reason, error.message))
            if isinstance(lookup, ContentLookup):
                return self._without_content(lookup, error.message)
            assert isinstance(lookup, ImageLookup)
            message = f"the image {lookup.reference} was not resolved ({error.message}); it is taken as new"
            self._worlds.unknown.append(Unknown(message, NEW_CONTENT))
            return Answer(f"{lookup.reference}@{UNKNOWN_IMAGE.partition('@')[2]}")

    def _resumes(self, lookup: Lookup) -> bool:
        """A source may have moved while it was suspended."""
        if not isinstance(lookup, ContentLookup):
            return False
        live = self._worlds.before
        owner = (live.adapters if lookup.role == "adapter" else live.models).get(lookup.owner["name"])
        return owner is not None and owner.spec.suspend

    async def _resolve(self, lookup: Lookup) -> Any:
        if self._resolvers is None:
            raise SourceError(NOT_KNOWN.reason, "--offline was given")
        if obstacle := self._obstacle(lookup):
            raise SourceError(NOT_KNOWN.reason, obstacle)
        try:
            async with asyncio.timeout(self._timeout):
                return await self._resolvers.resolve(self._worlds.after.namespace, lookup, None)
        except TimeoutError:
            raise SourceError(NOT_KNOWN.reason, "it took longer than --timeout") from None

    def _obstacle(self, lookup: Lookup) -> str | None:
        if not isinstance(lookup, ContentLookup):
            return None
        source, live = lookup.source, self._worlds.before
        for ref in (source.secret_ref, source.cert_secret_ref):
            if ref and ref.name in self._worlds.hidden:
                return f"Secret {ref.name} cannot be read here"
        ref = source.secret_ref
        is_new = ref and Change("create", "Secret", ref.name) in self._worlds.changes
        if ref and not is_new and source.origin not in live.secret_origins.get(ref.name, ()):
            return f"Secret {ref.name} is not used for that endpoint yet, and a diff sends it nowhere new"
        if needs_job(SourceRequest(uri=source.uri, role=lookup.role, access=lookup.access)):
            return "only a Job in the cluster can read it"
        return None

    def _without_content(self, lookup: ContentLookup, cause: str) -> Answer:
        """Goes on with the content that is pinned now, so that the other effects still show."""
        kind, name, pin = lookup.owner["kind"], lookup.owner["name"], self._pinned(lookup)
        message = f"{kind} {name}: {lookup.source.uri} was not resolved ({cause})"
        caches = (cache for cache in self._worlds.after.caches.values() if cache.status.version)
        if kind == "Model" and (users := [c.name for c in caches if name in c.spec.model_names]):
            message += f"; if its content is new, {', '.join(users)} would roll and start cold"
        elif kind == "Adapter" and pin:
            message += "; if its content is new, its callers would start cold"
        self._worlds.unknown.append(Unknown(message, NEW_CONTENT if kind == "Model" else ("cold", "problem")))
        if pin is None:
            return Answer(failure=NOT_KNOWN)
        return Answer(artifact_of(pin).model_copy(update={"uri": lookup.source.uri}))

    def _pinned(self, lookup: ContentLookup) -> Pin | None:
        live, name = self._worlds.before, lookup.owner["name"]
        if lookup.role == "adapter":
            return live.adapters[name].status.resolved if name in live.adapters else None
        pin = live.models[name].status.resolved if name in live.models else None
        return pin.tokenizer if pin and lookup.role == "tokenizer" else pin
