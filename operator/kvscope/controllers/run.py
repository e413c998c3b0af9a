"""Starts the operator: wait to lead, then keep one reconciler for each namespace that needs one."""

import asyncio
import contextlib
import logging
import signal
import sys
from collections.abc import Coroutine
from typing import Any, cast

import kopf
from prometheus_client import REGISTRY

from kvscope.api import names
from kvscope.api.kinds import KINDS
from kvscope.controllers import memory, metrics, server, watches
from kvscope.controllers.kube import ApiError, Kube
from kvscope.controllers.leader import Election
from kvscope.controllers.namespaces import Namespaces
from kvscope.controllers.priority import RightOfWay
from kvscope.controllers.reconcile import Context
from kvscope.controllers.resolvers import Resolvers
from kvscope.controllers.root_key import RootKey
from kvscope.controllers.settings import Settings


class CrdsMissing(Exception):
    pass


async def run(settings: Settings) -> None:
    _configure_logging(settings)
    memory.tune_allocators()
    # The API server stores JSON up to 10,000 deep. One such object must not make its whole list unreadable.
    sys.setrecursionlimit(12_000)
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    health = watches.WatchHealth()
    async with contextlib.AsyncExitStack() as stack:
        kube = await Kube.connect()
        stack.push_async_callback(kube.close)
        await _require_crds(kube)
        if settings.assigned_users is None:
            settings = settings.model_copy(update={"assigned_users": await _is_openshift(kube)})
        await stack.enter_async_context(server.serving(settings.http_address, health))
        duties = []
        if settings.leader_election:
            election = Election(kube, settings.operator_namespace, duration=settings.lease_seconds)
            stack.push_async_callback(election.release)
            await _first_of(election.acquire(), stop.wait())
            if stop.is_set():
                return
            kube.may_write = election.is_leading
            duties.append(election.hold)
        metrics.LEADER.set(1)

        root_key = RootKey(kube, settings.operator_namespace)
        await root_key.load()
        right_of_way = RightOfWay()
        resolvers = Resolvers(kube, settings, right_of_way)
        namespaces = Namespaces(Context(kube, settings, root_key, resolvers, health, right_of_way))
        REGISTRY.register(metrics.ResourceCollector(namespaces.resources))
        stack.push_async_callback(namespaces.close)
        await _first_of(
            *(duty() for duty in duties),
            root_key.follow(namespaces.refresh_all),
            _watch(namespaces, settings, stop),
        )


async def _watch(namespaces: Namespaces, settings: Settings, stop: asyncio.Event) -> None:
    registry, kopf_settings = watches.configure(namespaces.notify, namespaces.watching)

    @kopf.on.cleanup(registry=registry)
    async def close(**_: Any) -> None:
        """kopf has taken over the signals, and would wait five seconds for whatever still runs."""
        stop.set()
        await namespaces.close()

    await kopf.operator(
        registry=registry,
        settings=kopf_settings,
        standalone=True,
        # Left to itself kopf asks for the user's name, and a container's uid may have none.
        identity=cast(Any, names.MANAGER),
        clusterwide=not settings.watch_namespaces,
        namespaces=settings.watch_namespaces,
        stop_flag=stop,
    )


async def _require_crds(kube: Kube) -> None:
    """kopf looks for them only once, so starting without them would watch nothing for good."""
    for _ in range(30):
        try:
            served = {r["kind"] for r in (await kube.json("GET", f"/apis/{names.API_VERSION}"))["resources"]}
        except ApiError as error:
            if error.status != 404:
                raise
            served = set()
        if served >= KINDS.keys():
            return
        await asyncio.sleep(1)
    raise CrdsMissing("the kvscope CRDs are not installed; run: kubectl apply --server-side -f crds/")


async def _is_openshift(kube: Kube) -> bool:
    groups = (await kube.json("GET", "/apis"))["groups"]
    return any(group["name"] == "security.openshift.io" for group in groups)


async def _first_of(*work: Coroutine[Any, Any, Any]) -> None:
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()


def _configure_logging(settings: Settings) -> None:
    kopf.configure(log_format=kopf.LogFormat.JSON if settings.log_format == "json" else kopf.LogFormat.FULL)
    # Libraries log request URLs and object bodies at lower levels, and those can hold credentials.
    logging.getLogger().setLevel(logging.WARNING)
    logging.getLogger("kvscope").setLevel(settings.log_level.upper())
