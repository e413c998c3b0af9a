"""Calls each pod to learn which bundle it enforces, and hurries a new one along."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import httpx2

from kvscope.api import names
from kvscope.controllers import metrics
from kvscope.controllers.kube import ApiError, Kube
from kvscope.controllers.pod_client import get, pod_client, pod_url
from kvscope.plan.core.world import Contact
from kvscope.plan.core.writes import Expectation
from kvscope_runtime.contract.pod import ADMIN_PORT, STATUS_PATH, PodReport

_AT_REST, _WHILE_BUSY = 5.0, 0.5
_FIRST_NUDGE, _LAST_NUDGE = 0.3, 30.0


@dataclass
class _Watch:
    expected: Expectation
    task: asyncio.Task[None] | None = None
    behind_since: float | None = None
    key_misses: dict[str, float] = field(default_factory=dict)


class Confirmer:
    def __init__(
        self, kube: Kube, namespace: str, *, wake: Callable[[], None], refetch: Callable[[str], None]
    ) -> None:
        self._kube = kube
        self._namespace = namespace
        self._wake = wake
        self._refetch = refetch
        self._watches: dict[str, _Watch] = {}
        self.contacts: dict[str, Contact] = {}

    def expect(self, expectations: Mapping[str, Expectation]) -> None:
        for uid, watch in list(self._watches.items()):
            if expectations.get(uid) != watch.expected and watch.task:
                watch.task.cancel()
                watch.task = None
            if uid not in expectations:
                del self._watches[uid]
                self.contacts.pop(uid, None)
        for uid, expected in expectations.items():
            watch = self._watches.setdefault(uid, _Watch(expected))
            if watch.task is None:
                watch.expected = expected
                watch.task = asyncio.create_task(self._follow(uid, watch))

    async def _follow(self, uid: str, watch: _Watch) -> None:
        async with pod_client() as client:
            await self._poll(client, uid, watch)

    async def _poll(self, client: httpx2.AsyncClient, uid: str, watch: _Watch) -> None:
        expected = watch.expected
        pause, next_nudge = _FIRST_NUDGE, 0.0
        while True:
            started, before = time.monotonic(), self.contacts.get(uid)
            report = before.report if before else None
            # A pod that has not started has nothing to refresh, and one that was never called may be current.
            behind = report.serial != expected.serial if report else bool(before and expected.ready)
            if behind:
                watch.behind_since = watch.behind_since or started
                if started >= next_nudge:
                    await self._nudge(uid, expected)
                    next_nudge, pause = time.monotonic() + pause, min(pause * 2, _LAST_NUDGE)
            wait = min(max(next_nudge - time.monotonic(), 0.0), 1.0) if behind else 0.0
            contact = self._judge(
                watch, await self._call(client, expected, wait=wait, last=report), last=report
            )
            contact = self._take_key_misses(watch, contact)
            if contact != before:
                self.contacts[uid] = contact
                self._wake()
            await asyncio.sleep(_period(expected, contact) - (time.monotonic() - started))

    def _take_key_misses(self, watch: _Watch, contact: Contact) -> Contact:
        """They are kept from the plan, or callers without credentials could have it run at will."""
        if not (contact.report and (misses := contact.report.key_misses)):
            return contact
        for name, _ in misses.items() - watch.key_misses.items():
            self._refetch(name)
        watch.key_misses = misses
        return replace(contact, report=contact.report.model_copy(update={"key_misses": {}}))

    def _judge(self, watch: _Watch, contact: Contact, *, last: PodReport | None) -> Contact:
        now, report = time.monotonic(), contact.report
        if watch.behind_since and report and report.serial == watch.expected.serial:
            metrics.CONFIRM_SECONDS.observe(now - watch.behind_since)
            watch.behind_since = None
        elif watch.behind_since and report and last and report.serial > last.serial:
            # It keeps up, but the policy changes faster still.
            watch.behind_since = now
        return replace(contact, overdue=now - (watch.behind_since or now) > watch.expected.timeout)

    async def _call(
        self, client: httpx2.AsyncClient, expected: Expectation, *, wait: float, last: PodReport | None
    ) -> Contact:
        url = pod_url(expected.ip, ADMIN_PORT, f"{STATUS_PATH}?serial={expected.serial}&wait={wait:.2f}")
        headers = {"Authorization": f"Bearer {expected.token}"}
        try:
            response = await get(client, url, headers=headers, timeout=wait + 5)
            if response.status_code != 200:
                return Contact(last, f"its admin port answered {response.status_code}")
            return Contact(PodReport.model_validate_json(response.content))
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError):
            return Contact(last, f"the operator gets no report from port {ADMIN_PORT}; check NetworkPolicies")

    async def _nudge(self, uid: str, expected: Expectation) -> None:
        """The kubelet refreshes a Secret volume about once a minute, but at once when the pod changes.

        It may see the pod's change before the Secret's, so this is repeated, each time with a new value.
        """
        metadata = {"uid": uid, "annotations": {names.BUNDLE_SERIAL: f"{expected.serial}@{time.time():.3f}"}}
        with contextlib.suppress(ApiError):
            await self._kube.patch("Pod", self._namespace, expected.name, {"metadata": metadata})


def _period(expected: Expectation, contact: Contact) -> float:
    report = contact.report
    if report is None:
        return _WHILE_BUSY * 2
    if report.serial != expected.serial:
        return _WHILE_BUSY if contact.overdue else 0.1
    if report.erased is not None and report.erased < report.serial:
        return _WHILE_BUSY
    work = (*report.adapters.values(), *report.public_prefixes.values())
    return _WHILE_BUSY if any(progress.state == "pending" for progress in work) else _AT_REST
