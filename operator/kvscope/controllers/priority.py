"""Lets a possible revocation have the CPU: the operator has one thread's worth, whatever the node has."""

import asyncio
from collections.abc import Hashable

_LONGEST = 5.0


class RightOfWay:
    """Routine work waits while there is a claim. Claims without end leave it half of the time."""

    def __init__(self, *, longest: float = _LONGEST) -> None:
        self._longest = longest
        self._claims: set[Hashable] = set()
        self._clear = asyncio.Event()
        self._clear.set()
        self._timer: asyncio.TimerHandle | None = None

    def claim(self, claimant: Hashable) -> None:
        self._claims.add(claimant)
        if self._timer is None:
            self._clear.clear()
            self._timer = asyncio.get_running_loop().call_later(self._longest, self._overrule)

    def release(self, claimant: Hashable) -> None:
        self._claims.discard(claimant)
        if not self._claims and self._timer:
            self._timer.cancel()
            self._timer = None
            self._clear.set()

    async def give_way(self) -> None:
        await self._clear.wait()

    def _overrule(self) -> None:
        self._clear.set()
        self._timer = asyncio.get_running_loop().call_later(self._longest, self._rearm)

    def _rearm(self) -> None:
        self._timer = None
