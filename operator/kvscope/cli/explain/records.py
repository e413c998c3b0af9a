"""Finds a request's record: the line of JSON that the gate leaves in the engine's log."""

import asyncio
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from kvscope.api import names
from kvscope.cli.cluster.connection import Cluster, checked_name
from kvscope.cli.errors import CliError
from kvscope.controllers.kube import ApiError, path_of
from kvscope.plan.core.world import Manifest

EVENT = "kvscope.request"
_ENGINE = "engine"
_LOGS_AT_ONCE = 8


class RequestRecord(BaseModel):
    """The fields that an explanation uses; the others are kept for `-o json`."""

    model_config = ConfigDict(extra="allow")

    request_id: str
    engine_request_id: str | None = None
    time: str
    route: str = "other"
    status: int | None = None
    refusal: str | None = None
    pod: str = ""
    routed: str | None = None
    rank: int | None = None
    spilled: bool = False
    pod_age_seconds: float | None = None
    namespace: str = ""
    cache_namespace: str = ""
    version: int | None = None
    model: str | None = None
    model_revision: str = ""
    adapter: str | None = None
    adapter_revision: str | None = None
    evidence_revisions: Any = None
    tenant: str | None = None
    principal: str | None = None
    gateway: str | None = None
    scope: str | None = None
    scope_kind: str | None = None
    policy: str | None = None
    reason: str | None = None
    prompt_tokens: int = 0
    matched_tokens: int = 0
    public_tokens: int = 0
    memory_tokens: int = 0
    disk_tokens: int = 0
    diverged_at_block: int | None = None
    changed: str | None = None
    change: str | None = None
    also_changed: list[str] = []
    compared_with: str | None = None
    compared_with_prefix: str | None = None
    eviction_cause: str | None = None
    evicted_tokens: int = 0
    prefill_seconds: float = 0.0
    budget_wait_seconds: float = 0.0
    queued_seconds: float = 0.0
    queued_for: str | None = None
    block_size: int | None = None


@dataclass
class Search:
    records: list[RequestRecord] = field(default_factory=list)
    pods: list[Manifest] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """The logs that could not be read, each with the cause."""

    def replicas(self, cache: str) -> int:
        return sum(pod["metadata"]["labels"][names.CACHE_NAMESPACE] == cache for pod in self.pods)


def records_in(lines: Iterable[str], request_id: str, *, prefixed: bool = False) -> Iterator[RequestRecord]:
    """`prefixed` allows a time or a pod's name before a record. In a pod's log, such a line is vLLM's."""
    # The `id` in a response's body is the request's with a prefix.
    ids = {request_id, re.sub(r"^(cmpl-|chatcmpl-|embd-|resp_)", "", request_id)}
    needle = min(ids, key=len)
    for line in lines:
        if needle not in line:
            continue
        try:
            fields = json.loads(line[max(line.find("{"), 0) :] if prefixed else line)
            record = RequestRecord.model_validate(fields)
        except (ValueError, ValidationError, RecursionError):
            continue
        if fields.get("event") == EVENT and ids & {record.request_id, record.engine_request_id}:
            yield record


async def search(cluster: Cluster, request_id: str, *, cache: str | None) -> Search:
    wanted = (
        f"{names.CACHE_NAMESPACE}={checked_name(cache, 'CacheNamespace')}" if cache else names.CACHE_NAMESPACE
    )
    # A group's worker pods have no cache of their own, and write no records.
    result = Search(pods=await cluster.list("Pod", selector=f"{wanted},{names.IDENTITY},!{names.WORKER}"))
    if not result.pods:
        whose = f"of {cache} " if cache else ""
        raise CliError(
            f"namespace {cluster.namespace} has no kvscope pod {whose}to ask; check -n, or give -f LOG"
        )
    slots = asyncio.Semaphore(_LOGS_AT_ONCE)

    async def read(pod: str, previous: bool) -> None:
        query = {"container": _ENGINE, "previous": str(previous).lower()}
        try:
            async with slots:
                log = await cluster.kube.call(
                    "GET", path_of("Pod", cluster.namespace, f"{pod}/log"), query=query
                )
        except ApiError as error:
            if error.status in (401, 403):
                raise
            result.unread.append(f"{pod}: {error}")
        else:
            result.records += records_in(log.decode(errors="replace").split("\n"), request_id)

    await asyncio.gather(*(read(*log) for pod in result.pods for log in _logs(pod)))
    return result


def _logs(pod: Manifest) -> Iterator[tuple[str, bool]]:
    """The kubelet also keeps the log from before the last restart."""
    for container in pod["status"].get("containerStatuses", ()):
        if container["name"] == _ENGINE:
            if "waiting" not in container.get("state", {}):
                yield pod["metadata"]["name"], False
            if container.get("lastState"):
                yield pod["metadata"]["name"], True
