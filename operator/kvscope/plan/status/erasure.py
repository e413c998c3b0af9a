"""Says when the state that an object retired has been overwritten, on every pod that may have held it."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from kvscope.api import names
from kvscope.api.common import Erasure, Resource, Unerased
from kvscope.plan.access.scopes import mark
from kvscope.plan.core.fleet import ServingPod
from kvscope.plan.core.verdicts import timestamp
from kvscope.plan.core.world import Child, World
from kvscope.plan.serving import Serving
from kvscope_runtime.contract.encoding import digest_of, short
from kvscope_runtime.contract.features import ERASURE


class _Holder(NamedTuple):
    name: str
    wanted: int | None
    """The serial of the newest bundle for it, unless none can reach it."""
    done: int
    """The serial up to which it has erased, or if it is unable to, retired."""
    unable: str | None


class Holders:
    """The pods of some CacheNamespaces in which an engine runs, be they Ready or not."""

    def __init__(self, servings: Iterable[Serving], world: World, *, with_strays: bool = False) -> None:
        """Strays are pods that have outlived their CacheNamespace."""
        self._servings = list(servings)
        self._world = world
        self._with_strays = with_strays

    def erasure(
        self, resource: Resource, before: Erasure | None, *, suspended: bool = False
    ) -> Erasure | None:
        """Only for an object that asks to retire state. Once it has ended, no pod changes it."""
        if not (suspended or resource.annotation(names.ROTATE) is not None):
            return None
        digest = short(digest_of([mark(resource), resource.metadata.generation if suspended else 0]))
        if before and before.digest != digest:
            before = None
        if before and before.state != "Pending":
            return before
        # Both the bundles of this plan and all later ones retire it. Waiting for the newest might never end.
        later = (before and before.from_serial) or max(self._newest, int(self._world.now * 1000)) + 1
        if waiting := tuple(pod.name for pod in self._pods if not _is_done(pod, later)):
            return Erasure(digest=digest, state="Pending", from_serial=later, waiting_for=waiting)
        unable = tuple(Unerased(pod=pod.name, reason=pod.unable) for pod in self._pods if pod.unable)
        return Erasure(
            digest=digest,
            state="Incomplete" if unable else "Erased",
            at=timestamp(self._world.now),
            pods=tuple(pod.name for pod in self._pods if not pod.unable),
            not_erased=unable,
        )

    def erased_serial(self, before: int | None) -> int | None:
        if any(pod.unable for pod in self._pods):
            return None
        is_written = not any(serving.issue.unwritten for serving in self._servings)
        is_done = is_written and all(_is_done(pod, self._newest) for pod in self._pods)
        return self._newest if is_done and self._newest else before

    @cached_property
    def _newest(self) -> int:
        issued = (each for serving in self._servings for each in serving.issue.bundles.values())
        return max((each.bundle.serial for each in issued), default=0)

    @cached_property
    def _pods(self) -> list[_Holder]:
        return sorted(self._find(), key=lambda pod: pod.name)

    def _find(self) -> Iterator[_Holder]:
        for serving in self._servings:
            for pod in serving.fleet.pods:
                if pod.ready or _runs_an_engine(pod.child):
                    bundles = serving.issue.bundles.get(pod.identity)
                    report, unable = pod.report, _unable(pod)
                    done = (report.serial if unable else report.erased or 0) if report else 0
                    yield _Holder(pod.child.name, bundles.bundle.serial if bundles else None, done, unable)
        for name in self._world.children.keys() - self._world.caches.keys() if self._with_strays else ():
            for child in self._world.children[name]:
                if child.kind == "Pod" and _runs_an_engine(child):
                    yield _Holder(child.name, None, 0, None)


def _is_done(pod: _Holder, later: int) -> bool:
    return pod.wanted is not None and pod.done >= min(pod.wanted, later)


def _runs_an_engine(pod: Child) -> bool:
    containers = pod.status.get("containerStatuses", ())
    return any(each["name"] == "engine" and "running" in each.get("state", ()) for each in containers)


def _unable(pod: ServingPod) -> str | None:
    if pod.report is None:
        return None
    if ERASURE not in pod.report.features:
        return "its runtime is too old to erase; set spec.runtime.image of the CacheNamespace to a newer one"
    return pod.report.disabled.get(ERASURE)
