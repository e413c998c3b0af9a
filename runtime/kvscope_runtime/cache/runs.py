"""Idle blocks, in runs, and the choice of which run to evict from.

A run is the part of one prompt that went idle together and has one kind (see `history`). Ranking runs and not
blocks keeps the cost of eviction per request, whatever the block size.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import OrderedDict
from operator import attrgetter
from typing import TYPE_CHECKING

from kvscope_runtime.cache.forecast import AGES, Forecast

if TYPE_CHECKING:
    from kvscope_runtime.cache.accounts import Account, Owner
    from kvscope_runtime.cache.history import Trail

_SERIAL = attrgetter("serial")


class Run:
    __slots__ = ("account", "below", "blocks", "kind", "owner", "serial", "since", "trail")

    def __init__(
        self, blocks: list[int], *, account: Account, owner: Owner, trail: Trail, serial: int, since: int
    ) -> None:
        self.blocks = dict.fromkeys(blocks)
        """In the prompt's order, and evicted from the end: a block is useless without its parent."""
        self.account = account
        self.owner = owner
        self.trail = trail
        self.kind = trail.kind
        self.serial = serial
        self.since = since
        self.below: Run | None = None
        """The run that continues this one's prompt."""

    def last_part(self) -> Run:
        run = self
        while run.below is not None and run.below.blocks:
            run = run.below
        return run


class RunQueues:
    """Runs in order of age, in one queue for each kind."""

    __slots__ = ("_chosen", "_queues")

    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[Run, None]] = {}
        self._chosen: Run | None = None

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, run: Run) -> None:
        queue = self._queues.get(run.kind)
        if queue is None:
            queue = self._queues[run.kind] = OrderedDict()
        queue[run] = None

    def discard(self, run: Run) -> None:
        if run is self._chosen:
            self._chosen = None
        queue = self._queues.get(run.kind)
        if queue is not None:
            queue.pop(run, None)
            if not queue:
                del self._queues[run.kind]

    def all(self) -> list[Run]:
        return [run for queue in self._queues.values() for run in queue]

    def victim(self, forecast: Forecast | None) -> Run:
        """Stays the same until it is used up, since generation asks for one block at a time."""
        if self._chosen is None:
            self._chosen = self._choose(forecast)
        return self._chosen

    def _choose(self, forecast: Forecast | None) -> Run:
        """The oldest run, unless the forecast is sure that another is worth less.

        Worth rises and then falls with age, so a kind's least valuable run is its oldest or its newest.
        """
        heads = [next(iter(queue)) for queue in self._queues.values()]
        victim = min(heads, key=_SERIAL)
        if forecast is None:
            return victim
        now, at_most = forecast.now, forecast.at_most
        worth = forecast.at_least[victim.kind][bisect_right(AGES, now - victim.since) - 1]
        if worth:
            for run in heads + [next(reversed(queue)) for queue in self._queues.values()]:
                bound = at_most[run.kind][bisect_right(AGES, now - run.since) - 1]
                if bound < worth:
                    victim, worth = run, bound
        return victim
