"""The root key, from which every scope's secret is derived. Pods never see it."""

import asyncio
import logging
import secrets
from collections.abc import Callable

from kvscope.controllers.gather import decode_entries
from kvscope.controllers.kube import ApiError, Kube

logger = logging.getLogger(__name__)

NAME, ENTRY = "kvscope-root-key", "key"
_SHORTEST = 32
_POLL_SECONDS = 2.0


class InvalidRootKey(Exception):
    pass


class RootKey:
    """A key that is replaced, or lost and so made anew, costs every scope its cache and nothing else."""

    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self.value = b""

    async def load(self) -> None:
        secret = await self._kube.get("Secret", self._namespace, NAME)
        if secret is None:
            logger.info("creating the root key %s/%s", self._namespace, NAME)
            secret = await self._kube.create(
                {
                    "apiVersion": "v1",
                    "kind": "Secret",
                    "metadata": {"name": NAME, "namespace": self._namespace},
                    "stringData": {ENTRY: secrets.token_urlsafe(32)},
                }
            )
        value = decode_entries(secret).get(ENTRY, b"").removeprefix(b"\xef\xbb\xbf").strip()
        if len(value) < _SHORTEST:
            raise InvalidRootKey(
                f"Secret {self._namespace}/{NAME} needs an entry {ENTRY!r} of {_SHORTEST} random bytes or "
                "more; fix it, or delete the Secret to have one made"
            )
        self.value = value

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Polled, since the operator's own namespace need not be one that it watches."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            before = self.value
            try:
                await self.load()
            except (ApiError, InvalidRootKey) as error:
                logger.warning("keeping the root key in use: %s", error)
            if self.value != before:
                logger.info("the root key has changed; rotating every scope")
                on_change()
