"""The user's cluster, read with the operator's own code."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from kubernetes.aio.client.api_client import ApiClient

from kvscope.api import names
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.common import Resource
from kvscope.api.kinds import KINDS
from kvscope.cli.cluster.kubeconfig import log_in
from kvscope.cli.cluster.target import Target
from kvscope.cli.errors import CliError, NoCluster
from kvscope.controllers import gather
from kvscope.controllers.kube import ApiError, Kube
from kvscope.plan.core.verdicts import listing
from kvscope.plan.core.world import Defaults, Manifest, Unreadable, World

T = TypeVar("T")
R = TypeVar("R", bound=Resource)

_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


@dataclass(frozen=True)
class Cluster:
    kube: Kube
    namespace: str
    server: str

    async def list(self, kind: str, *, selector: str = "") -> list[Manifest]:
        return [item async for item in self.kube.list(kind, self.namespace, selector=selector)]

    async def manifest(self, kind: str, name: str) -> Manifest:
        found = await self.kube.get(kind, self.namespace, checked_name(name, kind))
        if found is None:
            raise self.missing(kind, name, [item["metadata"]["name"] for item in await self.list(kind)])
        return found

    async def resource(self, kind: type[R], name: str) -> R:
        decoded = gather.decode_resource(await self.manifest(kind.__name__, name))
        if isinstance(decoded, Unreadable):
            raise CliError(
                f"cannot read {kind.__name__} {name} ({decoded.error}); use the operator's release"
            )
        assert isinstance(decoded, kind)
        return decoded

    async def world(self, *kinds: str, collections: Collection[gather.Collection] = ()) -> World:
        """The five kinds, the children of these kinds, and these collections.

        It has no bundles and a root key of its own, so nothing that is planned on it is a real secret.
        """
        wanted = {*map(gather.Collection, KINDS), *(c for c in gather.CHILDREN if c.kind in kinds)}
        snapshot = gather.Snapshot(_Partial(self.kube, wanted | set(collections)), self.namespace)
        await snapshot.refresh()
        world = World(
            namespace=self.namespace,
            now=time.time(),
            defaults=Defaults("", ""),
            root_key=secrets.token_bytes(32),
            draw=partial(secrets.token_hex, 8),
        )
        snapshot.fill(world)
        return world

    def caches(self, world: World, name: str | None) -> "Collection[CacheNamespace]":
        """The one that is named, or all."""
        if name is not None and name not in world.caches:
            raise self.missing("CacheNamespace", name, world.caches)
        if not world.caches:
            raise CliError(f"namespace {self.namespace} has no CacheNamespace; choose another with -n")
        return [cache for key, cache in sorted(world.caches.items()) if name in (None, key)]

    def missing(self, kind: str, name: str, known: Collection[str]) -> CliError:
        remedy = f"it has {listing(sorted(known))}" if known else "choose another with -n"
        return CliError(f"namespace {self.namespace} has no {kind} {name}; {remedy}")


class _Partial(Kube):
    """Lists some collections only, so that a command needs no permission that it has no use for."""

    def __init__(self, kube: Kube, collections: Collection[gather.Collection]) -> None:
        self._kube = kube
        self._collections = collections

    async def list(
        self, kind: str, namespace: str, *, selector: str = "", **options: Any
    ) -> AsyncIterator[Manifest]:
        if (kind, selector) in self._collections:
            async for manifest in self._kube.list(kind, namespace, selector=selector, **options):
                yield manifest


def run(target: Target, work: Callable[[Cluster], Awaitable[T]]) -> T:
    """Connects, does the work and disconnects. What the API server refuses becomes a `CliError`."""

    async def session() -> T:
        login = await log_in(target)
        namespace = checked_name(target.namespace or login.namespace or "default", "namespace")
        try:
            cluster = Cluster(Kube(ApiClient(login.configuration)), namespace, login.configuration.host)
        except OSError as error:
            raise CliError(f"the kubeconfig's certificates cannot be used: {error}") from None
        try:
            return await work(cluster)
        except ApiError as error:
            raise (CliError if error.status else NoCluster)(_explained(error, cluster.server)) from None
        finally:
            await cluster.kube.close()

    # A failed list leaves its siblings running, and asyncio would report each of them at the exit.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    return asyncio.run(session())


def checked_name(name: str, kind: str) -> str:
    """A name becomes part of a URL's path."""
    if not _NAME.fullmatch(name):
        raise CliError(f"{name!r} cannot be the name of a {kind}; names consist of a-z, 0-9, - and .")
    return name


def _explained(error: ApiError, server: str) -> str:
    if error.status == 0:
        cause = str(error.__cause__ or error) or "it timed out"
        return f"no answer from {server} ({cause}); check --context and your network"
    if error.status == 401:
        return f"{server} does not accept your credentials; log in again, or check --context"
    if error.status == 403:
        return f"{error}; ask for that permission, or check -n"
    if error.status == 404 and '"' not in str(error):  # A missing object is named, in quotes.
        return f"{server} does not serve {names.API_VERSION}; install kvscope there, or check --context"
    if error.status == 409:
        return f"{error}; run the command again"
    return f"the API server refused: {error}"
