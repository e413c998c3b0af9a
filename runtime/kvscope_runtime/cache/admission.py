"""Keeps a scope's requests within its budget, by holding them back before vLLM's own queue.

A request is let in when its prompt fits the limit, not when its `max_tokens` would: most clients leave that
at the model's whole context. If the scope's requests then grow into the limit, the newest is suspended, as
vLLM does when the pool is full. One request always runs.

A call is refused whole or not at all, and only while none of its requests has run.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Protocol

from kvscope_runtime.cache.accounts import UNLIMITED, Account, Visit
from kvscope_runtime.contract.engine import QueueRefusal

_REFUSALS_KEPT = 4096


class Queues(Protocol):
    def growth(self, visit: Visit) -> int:
        """The most blocks that the request can add to its account in the next step."""

    def free_seats(self) -> int:
        """How many more requests the engine can run at once."""

    def start(self, visit: Visit) -> None: ...

    def suspend(self, visit: Visit) -> None:
        """Takes the request out of the engine's queues, and frees its blocks."""

    def refuse(self, visits: Sequence[Visit], why: QueueRefusal) -> None:
        """Ends them, and has each `leave`."""


class Admission:
    def __init__(
        self, engine: Queues, *, clock: Callable[[], float], steps_per_block: int, width: int = 1
    ) -> None:
        """A request that generates takes at most `width` blocks in `steps_per_block` steps."""
        self.watched: dict[Account, int] = {}
        """Accounts that could exceed their budget, with the step at which each is due for review."""
        self.crowded: set[Account] = set()
        """Accounts that will have too many requests waiting, unless the next step starts some."""
        self.busy: set[Account] = set()
        """Accounts with a request in the engine."""
        self.held_back = 0
        self._engine = engine
        self._clock = clock
        self._steps_per_block = steps_per_block
        self._width = width
        self._step = 0
        self._refused: OrderedDict[int, QueueRefusal] = OrderedDict()
        """By ticket, for the requests of a call that are still on their way here."""

    def arrive(self, visit: Visit) -> None:
        account = visit.account
        account.unstarted += 1
        if visit.width > 1 and self._is_too_wide(visit):
            self._refuse(account, [visit], "max-queued")
        if why := self._refused.get(visit.ticket):
            self._engine.refuse([visit], why)
            return
        if visit.width:
            account.refusable[visit.ticket] = visit
        if account.unstarted > account.max_queued:
            self.crowded.add(account)
        if not account.held_back and (not account.active or self._surely_fits(visit)):
            self._start(visit)
        else:
            account.held_back[visit] = None
            self.held_back += 1
            self.watch(account)

    def begin(self, visit: Visit) -> None:
        """It has its first step, or will never have one."""
        if not visit.started:
            visit.started = True
            visit.account.unstarted -= 1
            visit.account.refusable.pop(visit.ticket, None)

    def leave(self, visit: Visit) -> None:
        self.begin(visit)
        self._take_out(visit)

    def watch(self, account: Account) -> None:
        """Has the account reviewed before the next step."""
        if account.limit != UNLIMITED or account.held_back:
            self.watched[account] = 0

    def review(self) -> None:
        """Call before every step, while anything is `watched`."""
        self._step += 1
        for account, due in list(self.watched.items()):
            if due <= self._step:
                self._review(account)

    def thin_out(self) -> None:
        """Call after a step is planned, while anything is `crowded`. The newest calls go."""
        while self.crowded:
            account = self.crowded.pop()
            excess, calls = account.unstarted - account.max_queued, []
            for visit in reversed(account.refusable.values()):
                if excess <= 0:
                    break
                calls.append(visit)
                excess -= visit.width
            self._refuse(account, calls, "max-queued")

    def _is_too_wide(self, visit: Visit) -> bool:
        """Once a part of it has run, the rest of a batch could not be refused."""
        account = visit.account
        if account.max_queued == UNLIMITED:
            return False
        running = len(account.active) + len(account.held_back) - (account.unstarted - 1)
        seats = max(min(account.max_concurrent - running, self._engine.free_seats()), 0)
        return account.unstarted - 1 + visit.width > seats + account.max_queued

    def _surely_fits(self, visit: Visit) -> bool:
        account = visit.account
        has_seat = len(account.active) < account.max_concurrent
        return has_seat and account.worst_case + visit.worst_case <= account.limit

    def _review(self, account: Account) -> None:
        room = self._room(account)
        if room < 0 and len(account.active) > 1:
            while len(account.active) > 1 and self._room(account) < 0:
                self._suspend(next(reversed(account.active)))
        else:
            room = self._let_in(account, room)
        if account.held_back:
            self._note_waits(account)
        elif len(account.active) <= 1 or account.worst_case <= account.limit:
            del self.watched[account]
        else:
            rounds = room // (len(account.active) * self._width) - 1
            self.watched[account] = self._step + rounds * self._steps_per_block

    def _room(self, account: Account) -> int:
        if account.limit == UNLIMITED:
            return UNLIMITED
        return account.limit - account.running - sum(map(self._engine.growth, account.active))

    def _let_in(self, account: Account, room: int) -> int:
        while account.held_back and len(account.active) < account.max_concurrent:
            visit = next(iter(account.held_back))
            if account.limit != UNLIMITED:
                room -= self._engine.growth(visit)
            # A spare block for each request saves suspending one a few tokens later.
            if account.active and room < len(account.active) * self._width and not self._surely_fits(visit):
                break
            self._take_out(visit)
            self._start(visit)
        return room

    def _note_waits(self, account: Account) -> None:
        now, is_full = self._clock(), len(account.active) >= account.max_concurrent
        for visit in reversed(account.held_back):
            if visit.held_since is not None:
                break
            visit.held_since, visit.held_for = now, "max-concurrent" if is_full else "limit"
        if account.max_wait is None:
            return
        overdue = []
        for visit in account.refusable.values():
            if visit.held_since is not None:
                if now - visit.held_since < account.max_wait:
                    break
                overdue.append(visit)
        self._refuse(account, overdue, "max-wait")

    def _refuse(self, account: Account, calls: list[Visit], why: QueueRefusal) -> None:
        """`calls` are the first requests of each."""
        if not calls:
            return
        tickets = dict.fromkeys((visit.ticket for visit in calls), why)
        self._refused.update(tickets)
        while len(self._refused) > _REFUSALS_KEPT:
            self._refused.popitem(last=False)
        refused = [visit for visit in (*account.active, *account.held_back) if visit.ticket in tickets]
        for visit in refused:
            self._stop_the_clock(visit)
        self._engine.refuse(refused, why)

    def _start(self, visit: Visit) -> None:
        visit.account.active[visit] = None
        visit.account.worst_case += visit.worst_case
        self.busy.add(visit.account)
        self._stop_the_clock(visit)
        self._engine.start(visit)

    def _suspend(self, visit: Visit) -> None:
        account = visit.account
        self._take_out(visit)
        account.held_back[visit] = None
        account.held_back.move_to_end(visit, last=False)
        self.held_back += 1
        visit.held_since = self._clock()
        self._engine.suspend(visit)

    def _take_out(self, visit: Visit) -> None:
        account = visit.account
        if visit in account.active:
            del account.active[visit]
            account.worst_case -= visit.worst_case
            if not account.active:
                self.busy.discard(account)
        elif visit in account.held_back:
            del account.held_back[visit]
            self.held_back -= 1

    def _stop_the_clock(self, visit: Visit) -> None:
        if visit.held_since is not None:
            visit.waited += self._clock() - visit.held_since
            visit.held_since = None
