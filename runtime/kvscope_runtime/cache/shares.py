"""Whose turn it is when the engine is full: the waiting scope that has been served least for its weight.

Service is counted in tokens computed, so a hit is cheap. This is the virtual token counter of Sheng et al.
(arXiv 2401.00588). Tokens count only while somebody waits, and no scope stands below the *floor*, the least
served of those that wait. So an idle scope banks no credit, and use of an engine that nobody else wanted is
no debt.

Strict turns would undo the cache: a scope that has just paid for a long document would go last, and find it
evicted when its other questions about it come up. So it keeps the turn for those, on a bounded `_Streak`.
"""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

from kvscope_runtime.cache.accounts import Account, Visit

_Rank = tuple[float, int, int, Account]


STREAK = 3
"""A streak ends once its scope has been served so many times the prompt that began it."""
CHEAP = 4
"""A request that costs less than a part in so many of that prompt does not wait for the streak."""


class Prompts(Protocol):
    def cost(self, visit: Visit) -> int:
        """The tokens of its prompt that are not cached."""

    def hashes(self, visit: Visit) -> Sequence[Hashable]: ...


class _Streak(NamedTuple):
    account: Account
    tokens: int
    until: float
    middle: int
    """The position of a block halfway through the prompt, which a request must share."""
    block_hash: Hashable


class FairQueue:
    """One line for each scope, in order of arrival."""

    def __init__(self, prompts: Prompts, *, step_tokens: int) -> None:
        self.lines: dict[Account, OrderedDict[Visit, None]] = {}
        self.length = 0
        self._prompts = prompts
        self._step_tokens = step_tokens
        self._streak: _Streak | None = None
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
        yield (first := self.peek())
        yield from (self._first(each) for *_, each in sorted(self._ranks()) if each is not first.account)

    def has_turns(self) -> bool:
        return bool(self._ranks() if self._resting else self.lines)

    def peek(self) -> Visit:
        least, streak = self._first(self._ranks()[0][-1]), self._streak
        if streak and streak.account is not least.account and self._goes_on(streak):
            return least if CHEAP * self._prompts.cost(least) < streak.tokens else self._first(streak.account)
        return least

    def pop(self, visit: Visit, *, cost: int) -> None:
        """Takes what `peek` gave. Until `settle`, its scope counts as served what it can get in one step."""
        heap, account = self._ranks(), visit.account
        before = account.served
        self._advanced.setdefault(account, before)
        account.served += min(cost, self._step_tokens) / account.weight
        self._remove(visit)
        if heap[0][-1] is not account:
            self._heap = None
        elif account in self.lines:
            heapq.heapreplace(heap, (account.served, heap[0][1] + 1, heap[0][2], account))
        else:
            heapq.heappop(heap)
        if (
            account in self.lines
            and 2 * cost > visit.prompt_tokens
            and (hashes := self._prompts.hashes(visit))
        ):
            middle = len(hashes) // 2
            streak = _Streak(account, cost, before + STREAK * cost / account.weight, middle, hashes[middle])
            if self._goes_on(streak):
                self._streak = streak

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

    def _first(self, account: Account) -> Visit:
        return next(iter(self.lines[account]))

    def _goes_on(self, streak: _Streak) -> bool:
        account = streak.account
        if account not in self.lines or account in self._resting or account.served >= streak.until:
            return False
        hashes = self._prompts.hashes(self._first(account))
        return len(hashes) > streak.middle and hashes[streak.middle] == streak.block_hash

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
