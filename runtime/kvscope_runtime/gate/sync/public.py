"""Turns the declared public prefixes into tokens, and warms them for the base model and each adapter.

A prefix's tokens are what two chats have in common that differ only in the user's first message: the declared
text, the tools and the template's own words. They are rendered regularly, since some templates print the
date. Until the new tokens are warmed, requests simply do not match the old ones.
"""

import time
from dataclasses import dataclass
from itertools import takewhile

from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.contract.encoding import digest_of
from kvscope_runtime.contract.engine import PublicTokens, Stamp
from kvscope_runtime.contract.features import PUBLIC_PREFIXES
from kvscope_runtime.contract.pod import Progress
from kvscope_runtime.gate.access.salts import random_salt
from kvscope_runtime.gate.prompts.openings import openings
from kvscope_runtime.gate.prompts.rewrites import Json, Rewrites
from kvscope_runtime.gate.state import WARMING, PodState
from kvscope_runtime.gate.sync.adapters import Adapters
from kvscope_runtime.gate.sync.cache_sync import CacheSync
from kvscope_runtime.gate.sync.engine import Engine, EngineError

RENDER_EVERY = 30.0
_FAILURES = {
    "too-short": "It is shorter than one block, so there is nothing to share.",
    "too-large": "It does not fit the pool's share for public prefixes, beside a request of the whole "
    "context. Shorten it, enlarge the cache, or lower engine.maxModelLen.",
}


@dataclass(frozen=True)
class _Copy:
    """A prefix or one of its variants, for the base model or for one adapter revision."""

    name: str
    variant: int
    """0 is the prefix as it is declared, and 1 its first variant."""
    adapter: str
    public: PublicTokens


class PrefixWarmer:
    def __init__(self, pod: PodState, engine: Engine, *, adapters: Adapters, sync: CacheSync) -> None:
        self._pod = pod
        self._engine = engine
        self._adapters = adapters
        self._sync = sync
        self._rendered_from: object = None
        self._render_due = 0.0
        self._copies: list[_Copy] = []
        self._failures: dict[tuple[str, int], str] = {}

    async def reconcile(self) -> None:
        declared = self._pod.enforced.bundle.public_prefixes
        revisions = {"": "", **{each.digest: uid for uid, each in self._adapters.serving.items()}}
        if (declared, revisions) != self._rendered_from or time.monotonic() >= self._render_due:
            await self._render(declared, revisions)
            self._sync.public = tuple({each.public.key: each.public for each in self._copies}.values())
            if self._copies:
                await self._sync.reconcile()
        self._publish(declared)
        for copy in self._copies:
            if self._state(copy) == "cold" and (copy.name, copy.variant) not in self._failures:
                await self._warm(copy)
                self._publish(declared)

    async def _render(self, declared: tuple[PublicPrefix, ...], revisions: dict[str, str]) -> None:
        rendered, self._failures = {}, {}
        rewrites = Rewrites(self._pod.enforced.bundle.version.identity)
        for prefix in declared:
            for number, opening in enumerate(openings(prefix, rewrites)):
                try:
                    rendered[prefix.name, number] = await self._tokens(opening)
                except EngineError as error:
                    self._failures[prefix.name, number] = str(error)
        digests = {name: digest_of(tokens) for name, tokens in rendered.items()}
        # The base model's come first, and variants last of those, since the first win the capped share.
        self._copies = [
            _Copy(*name, uid, PublicTokens(digest_of([digests[name], revision]), tokens, revision))
            for revision, uid in revisions.items()
            for name, tokens in sorted(rendered.items(), key=lambda item: item[0][1])
        ]
        self._rendered_from = (declared, revisions)
        self._render_due = time.monotonic() + RENDER_EVERY

    async def _tokens(self, opening: Json) -> tuple[int, ...]:
        if not (self._engine.generates and self._engine.caches_prefixes):
            raise EngineError("Public prefixes need a model that generates text, with prefix caching on.")
        if reason := self._pod.disabled().get(PUBLIC_PREFIXES):
            raise EngineError(reason)
        one, other = [await self._engine.render(opening, user=text) for text in ("a", "0")]
        common = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        return tuple(token for token, _ in common)

    async def _warm(self, copy: _Copy) -> None:
        public = copy.public
        stamp = Stamp(
            random_salt(),
            scope="",
            generation="",
            caller="",
            adapter=copy.adapter,
            adapter_revision=public.adapter_revision,
            warms=public.key,
        )
        try:
            with self._adapters.keeping(stamp):
                for rank in self._cold_ranks(copy):
                    await self._engine.compute([*public.tokens, public.tokens[-1]], stamp, rank=rank)
        except EngineError as error:
            self._failures[copy.name, copy.variant] = str(error)
        await self._sync.reconcile()

    def _state(self, copy: _Copy) -> str | None:
        return self._pod.cache.stats.public.get(copy.public.key) if self._pod.cache.stats else None

    def _cold_ranks(self, copy: _Copy) -> list[int]:
        stats = self._pod.cache.stats
        ranks = (stats.ranks or (stats,)) if stats else ()
        return [rank for rank, each in enumerate(ranks) if each.public.get(copy.public.key) == "cold"]

    def _publish(self, declared: tuple[PublicPrefix, ...]) -> None:
        self._pod.prefixes.progress = [(prefix, self._progress(prefix.name)) for prefix in declared]

    def _progress(self, name: str) -> Progress:
        copies = [(each, self._state(each)) for each in self._copies if each.name == name]
        failed = {number: why for (of, number), why in self._failures.items() if of == name}
        failed |= {c.variant: _FAILURES[state] for c, state in copies if state in _FAILURES and not c.adapter}
        if 0 in failed:
            return Progress(state="failed", message=failed[0])
        if any(state in ("cold", None) for each, state in copies if each.variant not in failed):
            return WARMING
        gaps = [f"variants[{number - 1}]: {why}" for number, why in sorted(failed.items())]
        if left_out := {c.adapter for c, state in copies if state == "too-large" and c.variant not in failed}:
            cause = "the pool's share for public prefixes is full"
            gaps.append(f"It stays private for {len(left_out)} adapters: {cause}.")
        return Progress(state="ready", message=" ".join(gaps))
