"""What each scope holds of the API server: how much it has open, and whose turn it is to be prepared."""

import asyncio
import threading
from collections import defaultdict, deque
from typing import Literal

from kvscope_runtime.gate.access.errors import Refusal

Kind = Literal["calls", "prompts and choices", "bytes", "prompt tokens", "pixels"]

OF_A_SCOPE: dict[Kind, int] = {
    "calls": 2048,
    "prompts and choices": 16_384,
    "bytes": 256 << 20,
    "prompt tokens": 64 << 20,
    "pixels": 512 << 20,
}
POD_BYTES = 1 << 30
SPARE_BYTES = 8 << 20
"""What a scope may still hold when all of them together hold `POD_BYTES`."""
PLACES = 16


class Places:
    """Lets work in by order of arrival, `PLACES` at a time. Heavier work takes more places, up to all."""

    __slots__ = ("_free", "_waiting")

    def __init__(self) -> None:
        self._free = PLACES
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, places: int) -> None:
        if places <= self._free and not self._waiting:
            self._free -= places
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((places, turn))
        try:
            await turn
        except asyncio.CancelledError:
            self.give(0 if turn.cancelled() else places)
            raise

    def give(self, places: int) -> None:
        self._free += places
        while self._waiting:
            wanted, turn = self._waiting[0]
            if not turn.cancelled():
                if wanted > self._free:
                    return
                self._free -= wanted
                turn.set_result(None)
            self._waiting.popleft()


class Share:
    __slots__ = ("held", "preparing", "submitting")

    def __init__(self) -> None:
        self.held = dict.fromkeys(OF_A_SCOPE, 0)
        self.preparing = Places()
        """From parsing a call until its first prompt is ready for the engine."""
        self.submitting = Places()
        """Handing the engine the prompts of calls that have many, or costly ones."""


class Shares:
    def __init__(self) -> None:
        self.by_scope: dict[str, Share] = {}
        """Only scopes with an open call."""
        self.bytes = 0
        self.lock = threading.Lock()
        """For pixels, which alone are counted off the event loop."""


class Holding:
    """One call's part of its scope's share."""

    __slots__ = ("_places", "_shares", "held", "is_heavy", "scope", "share", "tally")

    def __init__(self, shares: Shares, scope: str) -> None:
        self._shares = shares
        self._places = 0
        self.scope = scope
        self.share = shares.by_scope.get(scope) or shares.by_scope.setdefault(scope, Share())
        self.held: dict[Kind, int] = {}
        self.tally: defaultdict[str, int] = defaultdict(int)
        """The bridge's running totals, for the limits of one call."""
        self.is_heavy = False
        """Whether its work must stay off the event loop, and off the threads of short prompts."""
        self.take("calls", 1)

    def take(self, kind: Kind, amount: int) -> None:
        limit = OF_A_SCOPE[kind]
        if kind == "bytes" and self._shares.bytes + amount > POD_BYTES:
            limit = SPARE_BYTES
        if self.share.held[kind] + amount > limit:
            message = f"Your scope may have {limit:,} {kind} open on this pod. Send fewer requests at once."
            raise Refusal(429, "too_much_open", message)
        self.add(kind, amount)

    def add(self, kind: Kind, amount: int) -> None:
        """Counts what it is too late to refuse."""
        self.share.held[kind] += amount
        self.held[kind] = self.held.get(kind, 0) + amount
        if kind == "bytes":
            self._shares.bytes += amount

    def take_pixels(self, amount: int) -> int:
        """Returns the call's total. Decoded images count until the call is prepared."""
        with self._shares.lock:
            if not self.held:
                raise Refusal(499, "client_left", "The call ended before its images were read.")
            self.take("pixels", amount)
            return self.held["pixels"]

    async def begin(self, places: int) -> None:
        places = min(places, PLACES)
        await self.share.preparing.take(places)
        self._places, self.is_heavy = places, places > 1

    def prepared(self) -> None:
        if places := self._places:
            self._places = 0
            with self._shares.lock:
                self.share.held["pixels"] -= self.held.pop("pixels", 0)
            self.share.preparing.give(places)

    def close(self) -> None:
        self.prepared()
        with self._shares.lock:
            held, self.held = self.held, {}
            for kind, amount in held.items():
                self.share.held[kind] -= amount
        self._shares.bytes -= held.get("bytes", 0)
        if not self.share.held["calls"]:
            del self._shares.by_scope[self.scope]
