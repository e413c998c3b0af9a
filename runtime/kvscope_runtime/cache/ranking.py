"""The choice of which run of idle blocks to evict from.

Ranking runs and not blocks keeps the cost of eviction per request, whatever the block size.
"""

from bisect import bisect_right
from collections import OrderedDict
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from kvscope_runtime.cache.forecast import AGES, Forecast

NEEDLESS, PARKED = -1, -2
"""The kinds that are not ranked. The first goes before any other, and the second after all."""

_SERIAL = attrgetter("serial")


class Ranked(Protocol):
    kind: int
    serial: int
    since: int


R = TypeVar("R", bound=Ranked)


class RunQueues(Generic[R]):
    """Runs in order of age, in one queue for each kind."""

    __slots__ = ("_chosen", "_chosen_in", "_queues")

    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[R, None]] = {}
        self._chosen: R | None = None
        self._chosen_in = 0

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, run: R) -> None:
        queue = self._queues.get(run.kind)
        if queue is None:
            queue = self._queues[run.kind] = OrderedDict()
        queue[run] = None
        if self._chosen is not None and (run.kind == NEEDLESS or self._chosen.kind == PARKED):
            self._chosen = None

    def discard(self, run: R) -> None:
        if run is self._chosen:
            self._chosen = None
        queue = self._queues.get(run.kind)
        if queue is not None:
            queue.pop(run, None)
            if not queue:
                del self._queues[run.kind]

    def all(self) -> list[R]:
        return [run for queue in self._queues.values() for run in queue]

    def victim(self, forecast: Forecast | None) -> R:
        """Stays the same until the next request starts, since generation asks for one block at a time."""
        requests = forecast.requests if forecast else 0
        if self._chosen is None or self._chosen_in != requests:
            self._chosen, self._chosen_in = self._choose(forecast), requests
        return self._chosen

    def _choose(self, forecast: Forecast | None) -> R:
        """The oldest run, unless the forecast is sure that another is worth less.

        Worth rises and then falls with age, so a kind's least valuable run is its oldest or its newest.
        """
        ranked = [queue for kind, queue in self._queues.items() if kind >= 0]
        if NEEDLESS in self._queues or not ranked:
            return next(iter(self._queues.get(NEEDLESS) or self._queues[PARKED]))
        heads = [next(iter(queue)) for queue in ranked]
        victim = min(heads, key=_SERIAL)
        if forecast is None:
            return victim
        now, at_most = forecast.now, forecast.at_most
        worth = forecast.at_least[victim.kind][bisect_right(AGES, now - victim.since) - 1]
        if worth:
            for run in heads + [next(reversed(queue)) for queue in ranked]:
                bound = at_most[run.kind][bisect_right(AGES, now - run.since) - 1]
                if bound < worth:
                    victim, worth = run, bound
        return victim
