"""Learns how soon idle blocks are asked for again, by their kind and their age.

This is survival analysis, by the clock: a tool or a person takes as long whatever else the pod serves. Every
remembered prefix is watched from the moment it goes idle until it is asked for or forgotten, whether or not
its blocks are still cached, so what is learnt does not depend on what was evicted. A block's worth is its
Gittins index: the best rate of hits, per block and second, that keeping it a while longer can earn.

Three things keep a wrong lesson cheap. Worth is a confidence interval, and eviction leaves LRU order only
where two intervals are apart; with no evidence it is LRU. They must be apart by a margin, since a small gain
is not worth the risk. And when recent traffic contradicts the past, the past is dropped.

The tables hold counts by kind and age, and nothing of any prompt.
"""

from array import array
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]
Column = NDArray[np.int64]

TICKS_PER_SECOND = 100
"""Times and ages are in ticks."""
BUCKETS_PER_DOUBLING = 2
AGES = sorted({0} | {round(2 ** (step / BUCKETS_PER_DOUBLING)) for step in range(24 * BUCKETS_PER_DOUBLING)})
"""Where each age bucket starts."""

CONFIDENCE = 1.5
"""The half-width of an interval, in standard errors."""
MARGIN = 1.25
"""How many times more the oldest run must be worth than the one that is evicted in its place."""
CONTRADICTION = 5.0
"""In standard errors. Each refit tests hundreds of cells, and hits come in bursts, so less cries wolf."""
HALF_LIFE = 8192
"""Requests after which evidence counts half, or as many as there are prefixes watched, if that is more."""
REFIT_EVERY = 64
"""Requests, or a 32nd of the prefixes watched, which keeps the cost per request flat."""

_STARTS = np.array(AGES, dtype=np.float64)
_WIDTHS = np.diff(_STARTS, append=2 * _STARTS[-1])
_DOUBLINGS = np.arange(0, len(AGES), BUCKETS_PER_DOUBLING)
_TINY = 1e-9


class Forecast:
    def __init__(self, kinds: int, clock: Callable[[], float]) -> None:
        """`clock` gives seconds, and never goes back."""
        self.requests = 0
        self.at_least: list[list[float]] = [[0.0] * len(AGES)] * kinds
        """By kind and age bucket, the lower end of its worth, over the margin."""
        self.at_most: list[list[float]] = [[np.inf] * len(AGES)] * kinds
        self._clock = clock
        self._shape = (kinds, len(AGES))
        # One slot for each watched prefix, in flat arrays that a refit reads at C speed.
        self._kind, self._since, self._blocks = array("q"), array("q"), array("q")
        self._vacant: list[int] = []
        self._ended = array("q")
        """Kind, age, blocks and 1 for a hit, of each watch that has ended since the last refit."""
        self._evidence = np.zeros((2, *self._shape))
        """Blocks hit, and exposure: the sum over blocks of the time spent waiting."""
        self._recent = np.zeros_like(self._evidence)
        """The part of the evidence that is from the last few refits."""
        self._counted = np.zeros(self._shape)
        """The exposure of unfinished watches that is already in the evidence."""
        self._sizes = np.zeros((2, kinds))
        """The sum of the sizes of each kind's hits, and of their squares."""
        self._fitted_at = 0
        self._due = REFIT_EVERY

    @property
    def now(self) -> int:
        return int(self._clock() * TICKS_PER_SECOND)

    def watch(self, kind: int, blocks: int) -> int:
        if not self._vacant:
            self._vacant.append(len(self._kind))
            for column in (self._kind, self._since, self._blocks):
                column.append(0)
        slot = self._vacant.pop()
        self._kind[slot], self._since[slot], self._blocks[slot] = kind, self.now, blocks
        return slot

    def end(self, slot: int, blocks: int, *, hit: bool) -> int:
        """Stops watching some or all of a slot's blocks, and returns their age."""
        age = self.now - self._since[slot]
        self._ended.extend((self._kind[slot], age, blocks, hit))
        self._blocks[slot] -= blocks
        if not self._blocks[slot]:
            self._vacant.append(slot)
        return age

    def tick(self) -> None:
        """A request starts."""
        self.requests += 1
        if self.requests < self._due:
            return
        watched = len(self._kind) - len(self._vacant)
        self._gather(0.5 ** ((self.requests - self._fitted_at) / max(HALF_LIFE, watched)))
        # Blocks are asked for a prefix at a time, so the evidence counts in prefixes of typical size.
        overall = (self._sizes[1].sum() + 1) / (self._sizes[0].sum() + 1)
        size = ((self._sizes[1] + overall**2) / (self._sizes[0] + overall))[:, None]
        if _contradicts(self._recent / size, (self._evidence - self._recent) / size):
            self._evidence = self._recent.copy()
        self._fit(self._evidence / size)
        self._fitted_at, self._due = self.requests, self.requests + max(REFIT_EVERY, watched // 32)

    def _gather(self, fade: float) -> None:
        kind, age, blocks, hit = np.array(self._ended).reshape(-1, 4).T
        del self._ended[:]
        unfinished = self._exposure(
            np.array(self._kind), self.now - np.array(self._since), np.array(self._blocks)
        )
        exposure = np.maximum(self._exposure(kind, age, blocks) + unfinished - self._counted, 0)
        self._counted = unfinished
        new = np.stack([self._total(kind, _bucket(age), blocks * hit), exposure])
        self._evidence = self._evidence * fade + new
        self._recent = self._recent / 2 + new
        sizes = [np.bincount(kind, (blocks * hit) ** power, self._shape[0]) for power in (1, 2)]
        self._sizes = self._sizes * fade + sizes

    def _exposure(self, kind: Column, age: Column, blocks: Column) -> Table:
        """The time that blocks of these ages have spent in each bucket."""
        bucket = _bucket(age)
        stopped = self._total(kind, bucket, blocks)
        passed = stopped.sum(axis=1, keepdims=True) - stopped.cumsum(axis=1)
        spent: Table = passed * _WIDTHS + self._total(kind, bucket, blocks * (age + 1 - _STARTS[bucket]))
        return spent

    def _total(self, kind: Column, bucket: Column, weight: Column | Table) -> Table:
        kinds, ages = self._shape
        return np.bincount(kind * ages + bucket, weight, kinds * ages).reshape(self._shape).astype(np.float64)

    def _fit(self, evidence: Table) -> None:
        # Buckets past the oldest exposure, and kinds with none, are most of the table and need no work.
        kinds = np.flatnonzero(evidence[1].any(axis=1))
        ages = int(np.flatnonzero(evidence[1].any(axis=0)).max(initial=0)) + 1
        sums = np.zeros((2, len(kinds), ages + 1))
        np.cumsum(evidence[:, kinds, :ages], axis=2, out=sums[:, :, 1:])
        # A span runs from a bucket to any later doubling of age. The longest is first, and stands in for
        # those that would end before they start.
        ends = np.arange(ages, 0, -BUCKETS_PER_DOUBLING)
        ends = np.where(ends > np.arange(ages)[:, None], ends, ages)
        hits, exposure = sums[:, :, ends] - sums[:, :, :-1, None]
        exposure += _TINY
        # The square root of a Poisson count has a standard error of one half.
        low = np.maximum(np.sqrt(hits) - CONFIDENCE / 2, 0) ** 2 / exposure
        # The span with the best proven rate stands for the bucket; with no proof, the longest does.
        best = (np.arange(len(kinds))[:, None], np.arange(ages), low.argmax(axis=2))
        at_least, at_most = np.zeros(self._shape), np.full(self._shape, np.inf)
        at_least[kinds, :ages] = low[best] / MARGIN
        high = (np.sqrt(hits[best] + 1) + CONFIDENCE / 2) ** 2 / exposure[best]
        # A run is not given up while any span looks better, proven or not.
        at_most[kinds, :ages] = np.maximum(high, (hits / exposure).max(axis=2))
        self.at_least, self.at_most = at_least.tolist(), at_most.tolist()


def _bucket(age: Column) -> Column:
    return np.searchsorted(_STARTS, age, side="right") - 1


def _contradicts(recent: Table, earlier: Table) -> bool:
    """Whether, for any kind and doubling of age, the two rates of hits differ by more than chance allows."""
    hits, exposure = np.add.reduceat(np.maximum(np.stack([recent, earlier], axis=1), 0), _DOUBLINGS, axis=3)
    exposure += _TINY
    roots = np.sqrt(hits / exposure)
    error = np.sqrt((1 / exposure).sum(axis=0)) / 2
    return bool((abs(roots[0] - roots[1]) > CONTRADICTION * error).any())
