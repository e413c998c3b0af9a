"""How well a time tells two kinds of request apart: the area under the ROC curve, with its interval."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist


@dataclass(frozen=True)
class Auc:
    value: float
    """The chance that a request of the first kind is the faster: 0.5 tells nothing, 1 tells all."""
    low: float
    high: float


def auc(first: Sequence[float], second: Sequence[float], *, confidence: float) -> Auc:
    ordered = sorted(first)
    wins = sum(bisect_left(ordered, time) + bisect_right(ordered, time) for time in second) / 2
    value = wins / (len(first) * len(second))
    z = NormalDist().inv_cdf((1 + confidence) / 2)

    def bound(inside: float, outside: float) -> float:
        for _ in range(40):
            middle = (inside + outside) / 2
            if (value - middle) ** 2 <= z**2 * _variance(middle, len(first), len(second)):
                inside = middle
            else:
                outside = middle
        return inside

    return Auc(value, bound(value, 0.0), bound(value, 1.0))


def _variance(area: float, m: int, n: int) -> float:
    """Hanley and McNeil's variance in Newcombe's symmetric form, taken at the bound and not at the estimate.

    So the interval does not shrink to a point at an AUC of 1, and at 0.5 it is the Mann-Whitney test.
    """
    spread = (1 - area) / (2 - area) + area / (1 + area)
    return area * (1 - area) * (1 + ((m + n) / 2 - 1) * spread) / (m * n)
