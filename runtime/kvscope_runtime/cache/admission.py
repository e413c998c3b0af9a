"""Keeps a scope's running requests within its limit, by holding them back before vLLM's own queue.

A request is let in when its prompt fits, not when its `max_tokens` would: most clients leave that at the
model's whole context. If the scope's requests then grow into the limit, the newest is suspended, as vLLM does
when the pool is full. One request always runs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvscope_runtime.cache.accounts import UNLIMITED, Account, Visit


class Queues(Protocol):
    def growth(self, visit: Visit) -> int:
        """The most blocks that the request can add to its account in the next step."""

    def start(self, visit: Visit) -> None: ...

    def suspend(self, visit: Visit) -> None:
        """Takes the request out of the engine's queues, and frees its blocks."""

    def refuse(self, visit: Visit) -> None: ...


@dataclass(slots=True)
class _Watch:
    """An account that could exceed its limit."""

    due: int = 0
    begun: set[int] = field(default_factory=set)
    """Tickets of which a request has been let in; the rest of those are never refused."""


class Admission:
    def __init__(self, engine: Queues, *, clock: Callable[[], float], steps_per_block: int) -> None:
        """A request that generates needs at least `steps_per_block` steps to fill a block."""
        self.watched: dict[Account, _Watch] = {}
        self.held_back = 0
        self._engine = engine
        self._clock = clock
        self._steps_per_block = steps_per_block
        self._step = 0

    def arrive(self, visit: Visit) -> None:
        account = visit.account
        if not account.held_back and (
            not account.active or account.worst_case + visit.worst_case <= account.limit
        ):
            self._start(visit)
        else:
            account.held_back[visit] = None
            self.held_back += 1
            self.watch(account)

    def leave(self, visit: Visit) -> None:
        account = visit.account
        if visit in account.active:
            del account.active[visit]
            account.worst_case -= visit.worst_case
        elif visit in account.held_back:
            del account.held_back[visit]
            self.held_back -= 1

    def watch(self, account: Account) -> None:
        """Has the account reviewed before the next step."""
        if account.limit == UNLIMITED and not account.held_back:
            return
        if (watch := self.watched.get(account)) is None:
            watch = self.watched[account] = _Watch(begun={visit.ticket for visit in account.active})
        watch.due = 0

    def review(self) -> None:
        """Call before every step, while anything is `watched`."""
        self._step += 1
        for account, watch in list(self.watched.items()):
            if watch.due <= self._step:
                self._review(account, watch)

    def _review(self, account: Account, watch: _Watch) -> None:
        room = self._room(account)
        if room < 0 and len(account.active) > 1:
            while len(account.active) > 1 and self._room(account) < 0:
                self._suspend(next(reversed(account.active)))
        else:
            room = self._let_in(account, watch, room)
        if account.held_back:
            self._note_waits(account, watch)
        elif len(account.active) <= 1 or account.worst_case <= account.limit:
            del self.watched[account]
        else:
            watch.due = self._step + (room // len(account.active) - 1) * self._steps_per_block
        if len(watch.begun) > 2 * (len(account.active) + len(account.held_back)):
            watch.begun &= {visit.ticket for visit in (*account.active, *account.held_back)}

    def _room(self, account: Account) -> int:
        return account.limit - account.running - sum(map(self._engine.growth, account.active))

    def _let_in(self, account: Account, watch: _Watch, room: int) -> int:
        while account.held_back:
            visit = next(iter(account.held_back))
            room -= self._engine.growth(visit)
            # A spare block for each request saves suspending one a few tokens later.
            fits = room >= len(account.active) or account.worst_case + visit.worst_case <= account.limit
            if account.active and not fits:
                break
            self.leave(visit)
            self._start(visit)
            watch.begun.add(visit.ticket)
        return room

    def _note_waits(self, account: Account, watch: _Watch) -> None:
        now = self._clock()
        for visit in reversed(account.held_back):
            if visit.held_since is not None:
                break
            visit.held_since = now
        if account.max_wait is None:
            return
        overdue = []
        for visit in account.held_back:
            if visit.ticket not in watch.begun:
                if visit.held_since is None or now - visit.held_since < account.max_wait:
                    break
                overdue.append(visit)
        for visit in overdue:
            self._stop_the_clock(visit)
            self.leave(visit)
            self._engine.refuse(visit)

    def _start(self, visit: Visit) -> None:
        visit.account.active[visit] = None
        visit.account.worst_case += visit.worst_case
        self._stop_the_clock(visit)
        self._engine.start(visit)

    def _suspend(self, visit: Visit) -> None:
        account = visit.account
        self.leave(visit)
        account.held_back[visit] = None
        account.held_back.move_to_end(visit, last=False)
        self.held_back += 1
        visit.held_since = self._clock()
        self.watched[account].begun.add(visit.ticket)
        self._engine.suspend(visit)

    def _stop_the_clock(self, visit: Visit) -> None:
        if visit.held_since is not None:
            visit.waited += self._clock() - visit.held_since
            visit.held_since = None
