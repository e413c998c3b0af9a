"""Asks the operator for an action by annotation, and waits until the status says that it was done."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from kvscope.api import names
from kvscope.api.adapter import Adapter
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.cache_namespace_status import Pending
from kvscope.api.common import Resource
from kvscope.api.kinds import KINDS
from kvscope.cli.cluster.connection import Cluster, checked_name
from kvscope.cli.cluster.standing import revision_of, verdict_on, wait_for
from kvscope.cli.errors import NO, CliError
from kvscope.cli.output import abridged, count, line, show, show_json
from kvscope.plan.core.verdicts import listing, timestamp

R = TypeVar("R", bound=Resource)

# The reasons that pass with time. Under any other, a source or a person is being waited for.
_UNDER_WAY = (
    *("NotObserved", "Resolving", "ResolvingImage", "FetchingKeys"),
    *("FillingStore", "Progressing", "Loading", "Enforcing"),
)


@dataclass(frozen=True)
class Done:
    kind: str
    name: str
    request: str
    """The annotation's value."""
    confirmed: bool
    """False with `--no-wait`."""
    message: str

    def print(self, *, as_json: bool) -> None:
        if as_json:
            show_json(self)
        else:
            show(
                [line(("✓ ", "green") if self.confirmed else "", f"{self.kind} {self.name}: {self.message}")]
            )


async def find(cluster: Cluster, words: Sequence[str], kinds: Sequence[str]) -> Resource:
    """From `kind/name`, `kind name`, or a name that only one object of these kinds has."""
    *spelled, name = "/".join(words).split("/", 1)
    if spelled:
        return await cluster.resource(_kind(spelled[0], kinds), name)
    checked_name(name, "resource")
    having = [kind for kind in kinds if await cluster.kube.get(kind, cluster.namespace, name)]
    if not having:
        raise CliError(f"namespace {cluster.namespace} has no {' or '.join(kinds)} {name}; check -n")
    if len(having) > 1:
        raise CliError(f"say which is meant: {' or '.join(f'{kind.lower()}/{name}' for kind in having)}")
    return await cluster.resource(KINDS[having[0]], name)


def _kind(word: str, kinds: Sequence[str]) -> type[Resource]:
    for name in kinds:
        kind = KINDS[name]
        if word.lower().removesuffix(f".{names.GROUP}") in (name.lower(), kind.plural, kind.short_name):
            return kind
    raise CliError(f"the kind must be one of {', '.join(kinds).lower()}, not {word}")


async def annotate(cluster: Cluster, resource: Resource, key: str, value: str | None = None) -> str:
    value = value or f"{timestamp(time.time())}-{secrets.token_hex(4)}"
    # With the uid, an object that was made anew since it was read is left alone.
    patch = {"metadata": {"uid": resource.uid, "annotations": {key: value}}}
    await cluster.kube.patch(resource.kind, cluster.namespace, resource.name, patch)
    return value


async def reconcile(cluster: Cluster, resource: Resource, *, timeout: float | None) -> Done:
    request = await annotate(cluster, resource, names.RECONCILE)
    done = partial(Done, resource.kind, resource.name, request)
    if timeout is None:
        return done(False, "reconcile asked for")

    def has_settled(now: Resource) -> bool:
        handled = now.status.last_handled_reconcile
        return bool(handled) and handled == now.annotation(names.RECONCILE) and not is_under_way(now)

    after = await wait_for(cluster, resource, has_settled, timeout=timeout)
    verdict = verdict_on(after)
    if verdict.state != "ready" and verdict.reason != "AwaitingApproval":
        raise CliError(
            f"{after.kind} {after.name} is not Ready ({verdict.reason}): {verdict.message}", code=NO
        )
    old, new = revision_of(resource), revision_of(after)
    note = "" if old is None else " (unchanged)" if old == new else f" (was {old})"
    return done(True, abridged(verdict.message + note))


def is_under_way(resource: Resource) -> bool:
    return verdict_on(resource).reason in _UNDER_WAY


async def pending_in(cluster: Cluster, name: str | None) -> tuple[CacheNamespace, Pending]:
    """Without a name, the one CacheNamespace that waits."""
    caches = cluster.caches(await cluster.world(), name)
    waiting = [(cache, cache.status.pending) for cache in caches if cache.status.pending]
    if not waiting:
        raise CliError(f"nothing waits for approval in {listing([cache.name for cache in caches])}", code=NO)
    if len(waiting) > 1:
        raise CliError(f"name the one to approve: {listing([cache.name for cache, _ in waiting], most=10)}")
    return waiting[0]


async def approve(cluster: Cluster, cache: CacheNamespace, digest: str, *, timeout: float | None) -> Done:
    """The operator acts only while `digest` names what is asked for, so no later change is approved."""
    held = [a for a in (await cluster.world()).adapters.values() if _is_held(a, cache)]
    await annotate(cluster, cache, names.APPROVE, digest)
    done = partial(Done, cache.kind, cache.name, digest)
    if timeout is None:
        return done(False, "approved")
    deadline = time.monotonic() + timeout
    # The change may be the very cure for what is stalled now.
    before = verdict_on(cache)
    old_trouble = before.reason if before.state == "stalled" else None

    def has_settled(now: CacheNamespace) -> bool:
        if now.status.pending and now.status.pending.digest != digest:
            message = f"{cache.name} has changed again, and that is not approved; run kvscope approve again"
            raise CliError(message, code=NO)
        handled = now.status.last_handled_approve == digest and not now.status.pending
        return handled and not is_under_way(now) and verdict_on(now).reason != old_trouble

    cache = await wait_for(cluster, cache, has_settled, timeout=timeout)
    results: list[Resource] = [cache]
    for adapter in held:
        left = max(deadline - time.monotonic(), 1)
        results.append(
            await wait_for(
                cluster, adapter, lambda a: not (_is_held(a, cache) or is_under_way(a)), timeout=left
            )
        )
    for verdict in map(verdict_on, results):
        if verdict.state != "ready" and verdict.reason != "AwaitingApproval":
            raise CliError(
                f"approved, but {verdict.kind} {verdict.name} is not Ready: {verdict.message}", code=NO
            )
    pods = count(cache.status.ready_replicas, "pod")
    return done(True, f"approved, and in force on {pods} of version {cache.status.version}")


def _is_held(adapter: Adapter, cache: CacheNamespace) -> bool:
    verdict = verdict_on(adapter)
    return verdict.reason == "AwaitingApproval" and verdict.message.endswith(f" {cache.name}")
