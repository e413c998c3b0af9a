"""Leader election on a Lease, with a deadline that holds however the API server or this process hangs."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from datetime import UTC, datetime

from kvscope.controllers.kube import ApiError, Kube
from kvscope.plan.core.world import Manifest

logger = logging.getLogger(__name__)

NAME = "kvscope-operator"


class LeadershipLost(Exception):
    pass


class Election:
    def __init__(self, kube: Kube, namespace: str, *, duration: int) -> None:
        self._kube = kube
        self._namespace = namespace
        self._duration = duration
        self._period = duration / 8
        self._identity = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._deadline = 0.0
        self._seen: tuple[str, float] = ("", 0.0)

    def is_leading(self) -> bool:
        return time.monotonic() < self._deadline

    async def acquire(self) -> None:
        while not await self._try():
            await asyncio.sleep(self._period / 4)
        logger.info("leading as %s", self._identity)

    async def hold(self) -> None:
        while True:
            await asyncio.sleep(min(self._period, self._deadline - time.monotonic()))
            if not self.is_leading():
                raise LeadershipLost(f"the Lease {self._namespace}/{NAME} was not renewed in time")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._try(), min(2 * self._period, self._deadline - time.monotonic()))

    async def release(self) -> None:
        """Lets a standby take over at once."""
        self._deadline = 0.0
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                lease = await self._kube.get("Lease", self._namespace, NAME)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._update(lease, {"holderIdentity": None})

    async def _try(self) -> bool:
        started = time.monotonic()
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._duration,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        try:
            lease = await self._kube.get("Lease", self._namespace, NAME)
            if lease is None:
                metadata = {"name": NAME, "namespace": self._namespace}
                await self._kube.create(
                    {
                        "apiVersion": "coordination.k8s.io/v1",
                        "kind": "Lease",
                        "metadata": metadata,
                        "spec": spec,
                    }
                )
            elif self._is_free(lease):
                await self._update(lease, spec)
            else:
                self._deadline = 0.0
                return False
        except ApiError as error:
            if error.status != 409:
                logger.warning("the Lease was not written: %s", error)
            return False
        # A leader stops well before another may take the Lease.
        self._deadline = started + self._duration * 2 / 3
        return True

    def _is_free(self, lease: Manifest) -> bool:
        """Expiry is timed by this process's own clock, from when it last saw the Lease change."""
        version, spec = lease["metadata"]["resourceVersion"], lease.get("spec", {})
        if version != self._seen[0]:
            self._seen = (version, time.monotonic())
        expired: bool = time.monotonic() - self._seen[1] > spec.get("leaseDurationSeconds", self._duration)
        return expired or spec.get("holderIdentity") in (None, "", self._identity)

    async def _update(self, lease: Manifest, spec: Manifest) -> None:
        patch = {"metadata": {"resourceVersion": lease["metadata"]["resourceVersion"]}, "spec": spec}
        await self._kube.patch("Lease", self._namespace, NAME, patch)
