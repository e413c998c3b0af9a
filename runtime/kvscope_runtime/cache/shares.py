"""Whose turn it is when the engine is full: the waiting scope that has been served least for its weight.

Service is counted in tokens computed, so a hit is cheap, and a scope that hits keeps its turn for longer,
which keeps its prefix in use. This is the virtual token counter of Sheng et al. (arXiv 2401.00588). Tokens
count only while somebody waits, and no scope stands below the *floor*, the least served of those that wait.
So an idle scope banks no credit, and use of an engine that nobody else wanted is no debt.
"""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain

from kvscope_runtime.cache.accounts import Account, Visit

_Rank = tuple[float, int, int, Account]


class FairQueue:
    """One line for each scope, in order of arrival."""

    def __init__(self) -> None:
        self.lines: dict[Account, OrderedDict[Visit, None]] = {}
        self.length = 0
        self._floor = 0.0
        self._ceiling = 0.0
        self._heap: list[_Rank] | None = None
        self._resting: Collection[Account] = ()
        self._advanced: dict[Account, float] = {}
        """What scopes had been served before this step's turns."""

    def __iter__(self) -> Iterator[Visit]:
        return chain.from_iterable(self.lines.values())

    def add(self, visit: Visit, *, first: bool = False) -> None:
        account = visit.account
        if (line := self.lines.get(account)) is None:
            line = self.lines[account] = OrderedDict()
            account.served, self._heap = self.standing(account), None
        line[visit] = None
        self.length += 1
        if first:
            line.move_to_end(visit, last=False)

    def discard(self, visit: Visit) -> None:
        line = self.lines.get(visit.account, ())
        if visit in line:
            self._remove(visit)
            self._heap = None

    def standing(self, account: Account) -> float:
        return max(account.served, self._floor)

    def rest(self, accounts: Collection[Account]) -> None:
        """These get no turn in this step."""
        self._resting, self._heap = accounts, None

    def ranked(self) -> Iterator[Visit]:
        """The first of each line, in the order of their turns."""
        return (next(iter(self.lines[rank[-1]])) for rank in sorted(self._ranks()))

    def has_turns(self) -> bool:
        return bool(self._ranks() if self._resting else self.lines)

    def peek(self) -> Visit:
        return next(iter(self.lines[self._ranks()[0][-1]]))

    def pop(self, tokens: int) -> None:
        """Ends the turn of what `peek` gave. Until `settle`, the scope counts as served these tokens."""
        heap = self._ranks()
        _, running, order, account = heap[0]
        self._advanced.setdefault(account, account.served)
        account.served += tokens / account.weight
        self._remove(next(iter(self.lines[account])))
        if account in self.lines:
            heapq.heapreplace(heap, (account.served, running + 1, order, account))
        else:
            heapq.heappop(heap)

    def settle(self, computed: Iterable[tuple[Account, int]], *, rivals: Collection[Account]) -> None:
        """Ends a step. `rivals` want more than it gave them, though they have nothing in line."""
        for account, served in self._advanced.items():
            account.served = served
        self._advanced.clear()
        self._heap, self._resting = None, ()
        if not (self.lines or rivals):
            self._floor = self._ceiling
            return
        totals: dict[Account, int] = {}
        for account, tokens in computed:
            totals[account] = totals.get(account, 0) + tokens
        for account, tokens in totals.items():
            account.served = self.standing(account) + tokens / account.weight
            self._ceiling = max(self._ceiling, account.served)
        self._floor = min(map(self.standing, chain(self.lines, rivals)))

    def _ranks(self) -> list[_Rank]:
        """Among equals, the scope that has fewer requests running goes first."""
        if self._heap is None:
            self._heap = [
                (account.served, len(account.active) - len(line), order, account)
                for order, (account, line) in enumerate(self.lines.items())
                if account not in self._resting
            ]
            heapq.heapify(self._heap)
        return self._heap

    def _remove(self, visit: Visit) -> None:
        line = self.lines[visit.account]
        del line[visit]
        self.length -= 1
        if not line:
            del self.lines[visit.account]


def richest(holdings: Mapping[Account, int]) -> Account:
    return max(holdings, key=lambda account: holdings[account] / account.weight)


def debtor(account: Account, wanted: int, holdings: Mapping[Account, int]) -> Account | None:
    """The scope that could give up so much to `account`, and would still hold as much for its weight."""
    rich = richest(holdings) if holdings else account
    if rich is account or holdings[rich] <= 0:
        return None
    after = holdings.get(account, 0) + wanted
    return rich if after <= 0 or after / account.weight <= (holdings[rich] - wanted) / rich.weight else None
