"""How a resource stands, by its status, and waiting for that to change."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kvscope.api.adapter import Adapter
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.common import Resource
from kvscope.api.model import Model
from kvscope.cli.cluster.connection import Cluster, R
from kvscope.cli.errors import NO, CliError
from kvscope.cli.output import abridged, say, span

State = Literal["stalled", "waiting", "warning", "ready"]


@dataclass(frozen=True)
class Standing:
    state: State
    namespace: str
    kind: str
    name: str
    reason: str
    message: str


def verdict_on(resource: Resource) -> Standing:
    """A status that describes an older generation says nothing of this one."""
    status, about = resource.status, (resource.metadata.namespace, resource.kind, resource.name)
    ready = status.condition("Ready")
    if ready is None or status.observed_generation != resource.metadata.generation:
        message = "the operator has not acted on its spec yet; if this lasts, check that the operator runs"
        return Standing("waiting", *about, "NotObserved", message)
    state: State = (
        "ready" if ready.status == "True" else "stalled" if status.condition("Stalled") else "waiting"
    )
    if (
        isinstance(resource, CacheNamespace)
        and resource.status.pending
        and ready.reason == "AwaitingApproval"
    ):
        command = f"kvscope approve {resource.name} -n {resource.metadata.namespace}"
        return Standing(
            state, *about, ready.reason, f"{'; '.join(resource.status.pending.changes)}. Run: {command}"
        )
    return Standing(state, *about, ready.reason, ready.message)


def revision_of(resource: Resource) -> str | None:
    pin = resource.status.resolved if isinstance(resource, Model | Adapter) else None
    return pin.revision if pin else None


async def wait_for(
    cluster: Cluster,
    resource: R,
    is_done: Callable[[R], bool],
    *,
    timeout: float,
    awaiting: Callable[[R], str | None] = lambda _: None,
) -> R:
    """Polls, and after a moment says on stderr what is being waited for: `awaiting`, or else the verdict."""
    started, told = time.monotonic(), None
    while True:
        current = await cluster.resource(type(resource), resource.name)
        verdict, waited = verdict_on(current), time.monotonic() - started
        if verdict.reason != "NotObserved" and is_done(current):
            return current
        awaited = verdict.message
        if verdict.state == "ready" or current.status == resource.status:
            awaited = "the operator has not acted on it yet; if this lasts, check that the operator runs"
        awaited = awaiting(current) or awaited
        if waited > timeout:
            about = f"{resource.kind} {resource.name}"
            raise CliError(
                f"{about} was not done within {span(timeout)}; the request stands: {awaited}", code=NO
            )
        if waited > 3 and awaited != told:
            say(("… ", "cyan"), abridged(told := awaited))
        await asyncio.sleep(min(0.1 + waited / 10, 2))
