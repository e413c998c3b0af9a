"""kopf's part: watches that wake a namespace, and a check that they are still alive.

Only event handlers are used. kopf's other handlers put annotations and finalizers on users' objects.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp
import kopf

from kvscope.api import names
from kvscope.controllers.gather import BUNDLES, COLLECTIONS, SECRETS, Collection
from kvscope.controllers.kube import PAGE, RESOURCES, load_configuration

_WATCH_SECONDS = 60

Notify = Callable[[Collection, Mapping[str, Any], str | None], None]
"""Told a collection, an object in it, and the event's type, which is None when a watch starts afresh."""
Watching = Callable[[str, str], None]
"""Told a kind and a namespace (empty for all) once its first watch will miss no change."""


class WatchHealth:
    """A watch is dead when a listing found a change that it never announced."""

    def __init__(self, *, patience: float = 3 * _WATCH_SECONDS) -> None:
        self._patience = patience
        self._heard: dict[Collection, float] = {}
        self._owed: dict[Collection, float] = {}

    def heard(self, collection: Collection) -> None:
        self._heard[collection] = time.monotonic()
        self._owed.pop(collection, None)

    def changed(self, collection: Collection, *, since: float) -> None:
        if self._heard.get(collection, 0.0) < since:
            self._owed.setdefault(collection, time.monotonic())

    def dead(self) -> list[str]:
        return sorted(c.kind for c, since in self._owed.items() if time.monotonic() - since > self._patience)


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf copies each event's object to find its changes, which event handlers are never told."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        pass


class _FirstListings:
    """Makes kopf's first listing of each kind an empty one, which only says where its watch begins.

    kopf would hand over thousands of objects one by one before it watched, and they are read anyway.
    """

    def __init__(self, watching: Watching) -> None:
        self._watching = watching
        self._kinds = {plural: kind for kind, (_, plural) in RESOURCES.items()}
        self._done: set[str] = set()

    async def __call__(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        url = request.url
        if "limit" not in url.query or url.name not in self._kinds or url.path in self._done:
            return await send(request)
        # No object can have this name. The server's cache may answer: a watch that begins early is safe.
        request.url = url.update_query(fieldSelector="metadata.name=-", resourceVersion="0")
        response = await send(request)
        if response.ok:
            await response.read()
            self._done.add(url.path)
            self._watching(self._kinds[url.name], url.parts[-2] if url.parts[-3] == "namespaces" else "")
        return response


def configure(notify: Notify, watching: Watching) -> tuple[kopf.OperatorRegistry, kopf.OperatorSettings]:
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    # Without this, kopf needs cluster-wide rights to watch namespaces and CRDs.
    settings.scanning.disabled = True
    # kopf removes its finalizer from every object that it sees, and other operators use the default name.
    settings.persistence.finalizer = f"{names.GROUP}/unused"
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.client_timeout = _WATCH_SECONDS + 10
    settings.watching.chunk_size = PAGE
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    # An idle worker holds on to its last event.
    settings.queueing.idle_timeout = 0.05
    skip_first_listing = _FirstListings(watching)

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.AiohttpSession:
        return await _login(skip_first_listing)

    for collection in COLLECTIONS:
        if collection == BUNDLES:
            continue
        version, plural = RESOURCES[collection.kind]
        # kopf keeps one watch for a kind, so users' Secrets and bundles share it.
        selector = f"{names.WATCH} in ({names.WATCH_USER},{names.WATCH_BUNDLE})"
        if collection.selector:
            settings.watching.label_selectors[version, plural] = (
                selector if collection == SECRETS else collection.selector
            )
        kopf.on.event(version, plural, id=plural, registry=registry)(_handler(collection, notify))
    return registry, settings


async def _login(middleware: _FirstListings) -> kopf.AiohttpSession:
    """kopf's own login prefers a pod's account to KUBECONFIG, and could watch another cluster than ours."""
    configuration = await load_configuration()
    bearer = (await configuration.auth_settings()).get("BearerToken")
    info = kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        token=bearer["value"].split()[-1] if bearer else None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
    )
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=info.as_ssl_context()),
        headers=info.as_http_headers(),
        middlewares=[middleware],
    )
    return kopf.AiohttpSession(server=info.server, aiohttp_session=session)


def _handler(collection: Collection, notify: Notify) -> Any:
    async def on_event(*, event: Any, **_: Any) -> None:
        manifest = {**event["object"], "kind": collection.kind}
        is_bundle = manifest["metadata"].get("labels", {}).get(names.WATCH) == names.WATCH_BUNDLE
        notify(
            BUNDLES if collection == SECRETS and is_bundle else collection,
            manifest,
            event["type"],
        )

    return on_event
