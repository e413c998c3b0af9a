"""Answers each kind of lookup."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from kvscope.api.base import seconds
from kvscope.controllers.kube import ApiError, Kube
from kvscope.controllers.priority import RightOfWay
from kvscope.controllers.settings import Settings
from kvscope.controllers.source_jobs import resolve_in_job
from kvscope.plan.core.lookups import ContentLookup, ImageLookup, KeysLookup, Lookup, artifact_of
from kvscope.sources.image import resolve_image
from kvscope.sources.keys import fetch_key_set
from kvscope.sources.protocol import SourceError, SourceRequest
from kvscope.sources.resolve import needs_job, resolve

_TIMEOUT = 30.0
_CALLS_PER_HOST = 16


class Resolvers:
    def __init__(self, kube: Kube, settings: Settings, right_of_way: RightOfWay | None = None) -> None:
        self._right_of_way = right_of_way or RightOfWay()
        self._kube = kube
        self._settings = settings
        self._slots: dict[object, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_CALLS_PER_HOST))

    async def resolve(self, namespace: str, lookup: Lookup, last: Any) -> Any:
        try:
            if isinstance(lookup, ContentLookup):
                return await self._content(namespace, lookup, last)
            if isinstance(lookup, ImageLookup):
                return await self._image(lookup)
            assert isinstance(lookup, KeysLookup)
            return await self._keys(lookup)
        except ApiError as error:
            raise SourceError("ApiError", f"the API server refused: {error}") from error

    async def _content(self, namespace: str, lookup: ContentLookup, last: Any) -> Any:
        source = lookup.source
        previous = last or (artifact_of(lookup.previous) if lookup.previous else None)
        request = SourceRequest(
            uri=source.uri,
            role=lookup.role,
            endpoint=source.endpoint,
            digest=source.digest,
            sub_path=source.sub_path,
            include=source.include,
            exclude=source.exclude,
            ready_marker=source.ready_marker,
            needs_tokenizer=lookup.needs_tokenizer,
            recheck=last is None and lookup.role != "adapter",
            timeout=seconds(source.timeout),
            access=lookup.access,
            allowed_endpoints=self._settings.allowed_endpoints,
        )
        if needs_job(request):
            return await resolve_in_job(
                self._kube, namespace, lookup, request, previous=previous, defaults=self._settings.defaults
            )
        return await self._in_thread(source.origin, partial(resolve, request, previous=previous))

    async def _image(self, lookup: ImageLookup) -> Any:
        call = partial(
            resolve_image,
            lookup.reference,
            pull_secrets=lookup.pull_secrets,
            ca=lookup.ca,
            allowed_endpoints=self._settings.allowed_endpoints,
            plain_http=self._settings.plain_http_registries,
            timeout=_TIMEOUT,
        )
        return await self._in_thread(lookup.reference.partition("/")[0], call)

    async def _keys(self, lookup: KeysLookup) -> Any:
        if lookup.issuer is None:
            discovery = await self._kube.json("GET", "/.well-known/openid-configuration")
            return await self._kube.json("GET", "/openid/v1/jwks") | {"issuer": discovery["issuer"]}
        call = partial(
            fetch_key_set,
            lookup.issuer,
            jwks_uri=lookup.jwks_uri,
            ca=lookup.ca,
            allowed_endpoints=self._settings.allowed_endpoints,
            timeout=_TIMEOUT,
        )
        return await self._in_thread(lookup.issuer, call)

    async def _in_thread(self, host: object, call: Callable[[], Any]) -> Any:
        """A daemon thread each: a pool would let one host use up its threads, and would delay the exit."""
        future: Future[Any] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)

        async with self._slots[host]:
            await self._right_of_way.give_way()
            threading.Thread(target=run, daemon=True).start()
            return await asyncio.wrap_future(future)
