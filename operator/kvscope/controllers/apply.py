"""Carries out a plan's writes."""

import asyncio
import logging
from collections.abc import Iterable

from kvscope.api import names
from kvscope.controllers import metrics
from kvscope.controllers.events import emit
from kvscope.controllers.kube import ApiError, Kube
from kvscope.controllers.traces import trace_of
from kvscope.plan.core.verdicts import Blocked, Verdict, stalled, waiting
from kvscope.plan.core.world import Child, Manifest
from kvscope.plan.core.writes import (
    Adopt,
    Annotate,
    Apply,
    Delete,
    SetGroup,
    SetServing,
    Write,
    covers,
    owner_references,
)

logger = logging.getLogger(__name__)

_WORKLOADS = ("Deployment", "StatefulSet")


def target_of(write: Write) -> Manifest:
    return write.manifest if isinstance(write, Apply) else write.child.manifest


class Applier:
    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self._editions: dict[tuple[str, str], str] = {}

    @property
    def applied(self) -> set[str]:
        return set(self._editions.values())

    async def write_all(self, writes: Iterable[Write]) -> Verdict | None:
        """Tries every one, and gives the first failure."""
        return next(filter(None, await asyncio.gather(*map(self._attempt, writes))), None)

    async def _attempt(self, write: Write) -> Verdict | None:
        target = target_of(write)
        what = f"{target['kind']} {target['metadata']['name']}"
        try:
            await self._write(write)
        except Blocked as blocked:
            return blocked.verdict
        except ApiError as error:
            metrics.ERRORS.labels("write").inc()
            logger.warning("%s in %s was not written: %s", what, self._namespace, error)
            refused = error.status in (400, 403, 413, 422)
            return (stalled if refused else waiting)("WriteFailed", f"{what} was not written: {error}")
        except Exception as error:
            metrics.ERRORS.labels("write").inc()
            logger.error("%s in %s was not written\n%s", what, self._namespace, trace_of(error))
            return stalled("InternalError", f"{what} was not written; report the operator's log as a bug")
        return None

    async def _write(self, write: Write) -> None:
        match write:
            case Delete(child):
                await self._kube.delete(child.manifest)
                return
            case Adopt(child, owner):
                metadata = {"uid": child.uid, "ownerReferences": owner_references(owner)}
                await self._kube.patch(child.kind, self._namespace, child.name, {"metadata": metadata})
                return
            case SetGroup(pod, group):
                patch = {"metadata": {"uid": pod.uid, "labels": {names.POD_GROUP: group}}}
                await self._kube.patch("Pod", self._namespace, pod.name, patch)
                return
            case Annotate(pod, key, value):
                patch = {"metadata": {"uid": pod.uid, "annotations": {key: value}}}
                await self._kube.patch("Pod", self._namespace, pod.name, patch)
                return
            case SetServing(pod, serving):
                patch = {"metadata": {"uid": pod.uid, "labels": {names.SERVING: str(serving).lower()}}}
                await self._kube.patch("Pod", self._namespace, pod.name, patch)
            case Apply(manifest, existing):
                await self._apply(manifest, existing)
        for event in write.events:
            await emit(self._kube, event)

    async def _apply(self, manifest: Manifest, existing: Child | None) -> None:
        kind, metadata = manifest["kind"], manifest["metadata"]
        if existing:
            manifest = {**manifest, "metadata": {**metadata, "uid": existing.uid}}
        else:
            await self._claim_name(kind, metadata)
        stored = await self._kube.apply(manifest)
        if kind in _WORKLOADS and not covers(stored["spec"]["template"], manifest["spec"]["template"]):
            # Apply keeps what others added to a list, such as a variable that the identity does not cover.
            patch = {
                "metadata": {"uid": stored["metadata"]["uid"]},
                "spec": {"template": manifest["spec"]["template"]},
            }
            stored = await self._kube.patch(kind, self._namespace, metadata["name"], patch)
        if names.APPLIED in metadata["annotations"]:
            self._editions[kind, metadata["name"]] = Child(stored).edition

    async def _claim_name(self, kind: str, metadata: Manifest) -> None:
        found = await self._kube.get(kind, self._namespace, metadata["name"])
        if found and metadata["ownerReferences"][0]["uid"] not in Child(found).owners:
            message = f"{kind} {metadata['name']} belongs to something else; delete it, or use another name"
            raise Blocked(stalled("NameTaken", message))
