"""Learns how soon idle blocks are asked for again, by their kind and their age.

This is survival analysis. Time is counted in requests. Every remembered prefix is watched from the moment it
goes idle until it is asked for or forgotten, whether or not its blocks are still cached, so what is learnt
does not depend on what was evicted. A block's worth is its Gittins index: the best rate of hits per block and
unit of time that keeping it a while longer can earn. Each worth is given as a confidence interval, and
eviction leaves LRU order only where two intervals are apart. With no evidence, it is LRU.

The tables hold counts by kind and age, and nothing of any prompt.
"""

from array import array

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]

AGES = sorted({0} | {round(2 ** (step / 3)) for step in range(3 * 24)})
"""Where each age bucket starts: three to a doubling."""

CONFIDENCE = 1.0
"""The half-width of an interval, in standard errors."""
HALF_LIFE = 8192
"""Requests after which evidence counts half, or as many as there are prefixes watched, if that is more."""
REFIT_EVERY = 64
"""Requests, or a 32nd of the prefixes watched, which keeps the cost per request flat."""

_STARTS = np.array(AGES, dtype=np.float64)
_WIDTHS = np.diff(_STARTS, append=2 * _STARTS[-1])
_SPANS = np.array([1, 2, 3, 5, 8, 12, 18, len(AGES)])
"""How many buckets ahead the index looks."""
_SPAN_ENDS = np.minimum(_SPANS[:, None] + np.arange(len(AGES)), len(AGES))


class Forecast:
    def __init__(self, kinds: int) -> None:
        self.now = 0
        self.at_least: list[list[float]] = [[0.0] * len(AGES)] * kinds
        """By kind and age bucket, in hits per block and request."""
        self.at_most: list[list[float]] = [[np.inf] * len(AGES)] * kinds
        self._shape = (kinds, len(AGES))
        # One slot for each watched prefix, in flat arrays that a refit reads at C speed.
        self._kind, self._since, self._blocks = array("q"), array("q"), array("q")
        self._vacant: list[int] = []
        self._ended = array("q")
        """Kind, age, blocks and 1 for a hit, of each watch that has ended since the last refit."""
        self._hits = np.zeros(self._shape)
        self._exposure = np.zeros(self._shape)
        self._counted = np.zeros(self._shape)
        """The exposure of unfinished watches that is already in `_exposure`."""
        self._sizes = np.zeros((2, kinds))
        """The sum of the sizes of each kind's prefixes, and of their squares."""
        self._fitted_at = 0
        self._due = REFIT_EVERY

    def watch(self, kind: int, blocks: int) -> int:
        if not self._vacant:
            self._vacant.append(len(self._kind))
            for column in (self._kind, self._since, self._blocks):
                column.append(0)
        slot = self._vacant.pop()
        self._kind[slot], self._since[slot], self._blocks[slot] = kind, self.now, blocks
        return slot

    def end(self, slot: int, blocks: int, *, hit: bool) -> None:
        """Stops watching some or all of a slot's blocks."""
        self._ended.extend((self._kind[slot], self.now - self._since[slot], blocks, hit))
        self._blocks[slot] -= blocks
        if not self._blocks[slot]:
            self._vacant.append(slot)

    def tick(self) -> None:
        self.now += 1
        if self.now >= self._due:
            watched = len(self._kind) - len(self._vacant)
            self._gather(0.5 ** ((self.now - self._fitted_at) / max(HALF_LIFE, watched)))
            self._fit()
            self._fitted_at, self._due = self.now, self.now + max(REFIT_EVERY, watched // 32)

    def _gather(self, fade: float) -> None:
        kind, age, blocks, hit = np.array(self._ended).reshape(-1, 4).T
        del self._ended[:]
        open_kind, open_blocks = np.array(self._kind), np.array(self._blocks)
        unfinished = self._time_spent(open_kind, self.now - np.array(self._since), open_blocks)
        exposure = self._time_spent(kind, age, blocks) + unfinished - self._counted
        self._counted = unfinished
        self._exposure = self._exposure * fade + exposure
        self._hits = self._hits * fade + self._total(kind, _bucket(age), blocks * hit)
        for power in (1, 2):
            sizes = np.bincount(kind, (blocks * hit) ** power, self._shape[0])
            self._sizes[power - 1] = self._sizes[power - 1] * fade + sizes

    def _time_spent(
        self, kind: NDArray[np.int64], age: NDArray[np.int64], blocks: NDArray[np.int64]
    ) -> Table:
        """Block-time that prefixes of these ages have spent in each bucket."""
        bucket = _bucket(age)
        stopped = self._total(kind, bucket, blocks)
        passed = stopped.sum(axis=1, keepdims=True) - stopped.cumsum(axis=1)
        spent: Table = passed * _WIDTHS + self._total(kind, bucket, blocks * (age + 1 - _STARTS[bucket]))
        return spent

    def _total(self, kind: NDArray[np.int64], bucket: NDArray[np.intp], weight: NDArray[np.generic]) -> Table:
        kinds, ages = self._shape
        return np.bincount(kind * ages + bucket, weight, kinds * ages).reshape(self._shape)  # type: ignore

    def _fit(self) -> None:
        # Blocks are asked for a prefix at a time, so the evidence is in prefixes of typical size.
        overall = (self._sizes[1].sum() + 1) / (self._sizes[0].sum() + 1)
        size = ((self._sizes[1] + overall**2) / (self._sizes[0] + overall))[:, None]
        hits, exposure = _ahead(self._hits / size), _ahead(self._exposure / size) + 1e-9
        # The square root of a Poisson count has a standard error of one half.
        low = np.maximum(np.sqrt(hits) - CONFIDENCE / 2, 0) ** 2
        high = (np.sqrt(hits + 1) + CONFIDENCE / 2) ** 2
        self.at_least = (low / exposure).max(axis=1).tolist()
        self.at_most = (high / exposure).max(axis=1).tolist()


def _bucket(age: NDArray[np.int64]) -> NDArray[np.intp]:
    return np.searchsorted(_STARTS, age, side="right") - 1


def _ahead(table: Table) -> Table:
    """By kind, span and bucket: the table's sum over the span that starts at the bucket."""
    sums = np.zeros((table.shape[0], table.shape[1] + 1))
    np.cumsum(np.maximum(table, 0), axis=1, out=sums[:, 1:])
    return sums[:, _SPAN_ENDS] - sums[:, None, :-1]
