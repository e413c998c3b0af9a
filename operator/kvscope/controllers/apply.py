"""Carries out a plan's writes."""

import asyncio
import logging
import time
from collections.abc import Iterable

from kvscope.api import names
from kvscope.controllers import metrics
from kvscope.controllers.kube import ApiError, Kube
from kvscope.plan.verdicts import Blocked, Verdict, stalled, timestamp, waiting
from kvscope.plan.world import Manifest
from kvscope.plan.writes import Apply, Delete, Event, SetServing, Write

logger = logging.getLogger(__name__)


async def write_all(kube: Kube, writes: Iterable[Write]) -> Verdict | None:
    """Tries every one, and gives the first failure."""
    return next(filter(None, await asyncio.gather(*(_attempt(kube, write) for write in writes))), None)


def target_of(write: Write) -> Manifest:
    if isinstance(write, Apply):
        return write.manifest
    return (write.child if isinstance(write, Delete) else write.pod).manifest


async def emit(kube: Kube, event: Event) -> None:
    about = event.about
    logger.info("%s %s/%s: %s", about.kind, about.metadata.namespace, about.name, event.message)
    now = timestamp(time.time())
    try:
        await kube.create(
            {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {
                    "name": f"{about.name[:200].rstrip('.-')}.{time.time_ns():x}",
                    "namespace": about.metadata.namespace,
                },
                "involvedObject": {**about.reference(), "namespace": about.metadata.namespace},
                "type": "Warning" if event.warning else "Normal",
                "reason": event.reason,
                "message": event.message[:1024],
                "source": {"component": names.MANAGER},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )
    except ApiError as error:
        logger.warning("an Event was not recorded: %s", error)


async def _attempt(kube: Kube, write: Write) -> Verdict | None:
    target = target_of(write)
    what = f"{target['kind']} {target['metadata']['name']}"
    try:
        await _write(kube, write)
    except Blocked as blocked:
        return blocked.verdict
    except ApiError as error:
        metrics.ERRORS.labels("write").inc()
        logger.warning("%s in %s was not written: %s", what, target["metadata"]["namespace"], error)
        refused = error.status in (400, 403, 413, 422)
        return (stalled if refused else waiting)("WriteFailed", f"{what} was not written: {error}")
    return None


async def _write(kube: Kube, write: Write) -> None:
    match write:
        case Delete(child):
            await kube.delete(child.manifest)
            return
        case SetServing(pod, serving):
            patch = {"metadata": {"uid": pod.uid, "labels": {names.SERVING: str(serving).lower()}}}
            await kube.patch("Pod", pod.manifest["metadata"]["namespace"], pod.name, patch)
        case Apply(manifest, None):
            await _claim_name(kube, manifest)
            await kube.apply(manifest)
        case Apply(manifest, existing) if existing:
            await kube.apply({**manifest, "metadata": {**manifest["metadata"], "uid": existing.uid}})
    for event in write.events:
        await emit(kube, event)


async def _claim_name(kube: Kube, manifest: Manifest) -> None:
    kind, metadata = manifest["kind"], manifest["metadata"]
    found = await kube.get(kind, metadata["namespace"], metadata["name"])
    owners = {ref["uid"] for ref in found["metadata"].get("ownerReferences", ())} if found else None
    if owners is not None and metadata["ownerReferences"][0]["uid"] not in owners:
        message = f"{kind} {metadata['name']} belongs to something else; delete it, or use another name"
        raise Blocked(stalled("NameTaken", message))
