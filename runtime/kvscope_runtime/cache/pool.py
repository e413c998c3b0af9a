"""The blocks that no request is using, and which of them an allocation gets.

A scope at its limit takes its own idle blocks. Otherwise the order is: empty blocks, which include those of
retired scopes, since a purge empties them at once; blocks above a guarantee; guaranteed blocks.

Guarantees cost nothing per scope. All runs compete in one set of queues, and a victim whose account has no
surplus is moved aside, as *spared*. An account that has a spared run and a surplus is the first to pay.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from kvscope_runtime.cache.accounts import UNLIMITED, Account, Owner, Run, Visit
from kvscope_runtime.cache.forecast import TICKS_PER_SECOND, Forecast
from kvscope_runtime.cache.history import Trail
from kvscope_runtime.cache.ranking import NEEDLESS, PARKED, RunQueues
from kvscope_runtime.contract.engine import EvictionCause


class Pool:
    def __init__(
        self, blocks: Iterable[int], *, forecast: Forecast, forget: Callable[[list[int]], None]
    ) -> None:
        """`forget` is told of idle blocks that become empty. Blocks that `take` returns are the caller's to
        clear.
        """
        self.empty = list(blocks)[::-1]
        self._forecast = forecast
        self._advice: Forecast | None = None
        self._forget = forget
        self._run_of: list[Run | None] = [None] * (max(self.empty, default=0) + 1)
        self._exposed: RunQueues[Run] = RunQueues()
        self._spared: OrderedDict[Run, None] = OrderedDict()
        self._owing: dict[Account, None] = {}
        self._serial = 0
        self.protected = 0
        """Idle blocks that guarantees cover. The engine admits no request that would need one of them."""

    def take(self, account: Account, count: int) -> list[int]:
        account.running += count
        if account.spared and account.surplus > 0:
            self._owing[account] = None
        taken = self._evict_excess(account, count) if account.excess > 0 else []
        while (wanted := count - len(taken)) > 0:
            if self.empty:
                taken += self.empty[: -wanted - 1 : -1]
                del self.empty[-wanted:]
            else:
                taken += self._evict_for(account, wanted)
        self._protect(account)
        return taken

    def claim(self, blocks: Iterable[int]) -> None:
        """Idle blocks were hit."""
        run_of, account = self._run_of, None
        for block in blocks:
            run = run_of[block]
            assert run is not None
            del run.blocks[block]
            account = run.account
            account.idle -= 1
            account.running += 1
            if not run.blocks:
                self._close(run)
        if account is not None:  # A hit's private blocks have one owner.
            self._protect(account)

    def give_back(self, account: Account, blocks: list[int]) -> None:
        """Running blocks that hold nothing worth keeping."""
        account.running -= len(blocks)
        self.empty += blocks
        self._protect(account)

    def keep(self, visit: Visit, blocks: list[int], *, start: int, trails: list[Trail]) -> None:
        """Running blocks go idle. They are in the prompt's order from position `start`, along `trails`."""
        below, end = None, len(blocks)
        for trail in reversed(trails):
            begin = max(trail.start - start, 0)
            if begin < end:
                below = self.open_run(visit, blocks[begin:end], trail=trail, kind=trail.kind, below=below)
                end = begin
        self.settle(visit.account)

    def open_run(
        self,
        visit: Visit,
        blocks: list[int],
        *,
        trail: Trail | Visit | None,
        kind: int,
        whole: bool = False,
        below: Run | None = None,
    ) -> Run:
        """Running blocks go idle as one run. Call `settle` after the last."""
        self._serial += 1
        run = Run(blocks, visit, trail=trail, kind=kind, serial=self._serial, since=self._forecast.now)
        run.whole, run.below = whole, below
        self._add_to(run, blocks)
        self._list(run)
        return run

    def settle(self, account: Account) -> None:
        self._protect(account)
        if account.excess > 0:
            self._empty_out(self._evict_excess(account, account.idle))

    def park(self, visit: Visit, blocks: list[int]) -> None:
        """They go idle, so that they never hold up a request, but every other idle block goes first."""
        if visit.parked is not None and visit.parked.blocks:
            visit.parked.blocks.update(dict.fromkeys(blocks))
            self._add_to(visit.parked, blocks)
        else:
            visit.parked = self.open_run(visit, blocks, trail=visit, kind=PARKED)
        self.settle(visit.account)

    def unpark(self, visit: Visit) -> list[int]:
        """Those that are left count as running again."""
        blocks, visit.parked = list(visit.parked.blocks) if visit.parked else [], None
        self.claim(blocks)
        return blocks

    def discard(self, account: Account, blocks: list[int]) -> None:
        """Running blocks that are cached, and of no use."""
        if blocks:
            self._forget(blocks)
            self.give_back(account, blocks)

    def evict(self, account: Account, blocks: list[int]) -> None:
        """Empties those of the account's blocks that are idle."""
        idle = [block for block in blocks if (run := self._run_of[block]) and block in run.blocks]
        self.claim(idle)
        self.discard(account, idle)

    def demote(self, run: Run) -> None:
        if run.blocks:
            self._close(run)
            if run.kind == PARKED:
                run.since = self._forecast.now
            run.kind = NEEDLESS
            self._list(run)

    def purge(self, retired: Callable[[Owner], bool]) -> None:
        for run in self.runs():
            while run.blocks and retired(run.owner):
                self._empty_out(self._evict(run, len(run.blocks), "pressure"))

    def expire(self, account: Account) -> None:
        """Empties the runs that have been idle for the account's `max_idle`."""
        if account.max_idle is None or (now := self._forecast.now) < account.expires:
            return
        span, oldest = int(account.max_idle * TICKS_PER_SECOND), now
        for run in account.runs.all() if account.runs else ():
            if run.kind == PARKED:  # Its request is still open.
                continue
            if now - run.since >= span:
                self.evict(account, list(run.blocks))
            else:
                oldest = min(oldest, run.since)
        account.expires = oldest + span

    def apply(self, accounts: Iterable[Account], *, adaptive: bool) -> None:
        """Follows a change of budgets or of eviction: every run is judged afresh."""
        self._advice = self._forecast if adaptive else None
        runs = sorted(self.runs(), key=lambda run: run.serial)
        self._exposed, self._spared, self._owing = RunQueues(), OrderedDict(), {}
        for account in accounts:
            is_bound = account.guaranteed or account.limit != UNLIMITED or account.max_idle is not None
            account.runs, account.expires = RunQueues() if is_bound else None, 0
            account.spared.clear()
            self._protect(account)
        for run in runs:
            self._list(run)
        for run in runs:
            if run.account.excess > 0:
                self._empty_out(self._evict_excess(run.account, run.account.idle))

    def runs(self) -> list[Run]:
        return [*self._exposed.all(), *self._spared]

    def reserved(self, taker: Account, *, blocks: int, hits: int) -> int:
        """How many idle blocks must stay if `taker` gets so many, of which `hits` are its own idle ones."""
        own = max(min(taker.idle - hits, taker.guaranteed - taker.running - blocks), 0)
        return self.protected - taker.protected + own

    def _add_to(self, run: Run, blocks: list[int]) -> None:
        run.account.running -= len(blocks)
        run.account.idle += len(blocks)
        run_of = self._run_of
        for block in blocks:
            run_of[block] = run

    def _list(self, run: Run) -> None:
        self._exposed.add(run)
        if run.account.runs is not None:
            run.account.runs.add(run)

    def _protect(self, account: Account) -> None:
        if account.guaranteed or account.protected:
            protected = max(min(account.idle, account.guaranteed - account.running), 0)
            self.protected += protected - account.protected
            account.protected = protected

    def _evict_excess(self, account: Account, most: int) -> list[int]:
        taken: list[int] = []
        while account.runs and (wanted := min(account.excess, most - len(taken))) > 0:
            taken += self._evict(account.runs.victim(self._advice), wanted, "limit")
        return taken

    def _evict_for(self, taker: Account, wanted: int) -> list[int]:
        while self._owing:
            account = next(iter(self._owing))
            if account.spared and account.runs and account.surplus > 0:
                return self._evict(
                    account.runs.victim(self._advice), min(wanted, account.surplus), "pressure"
                )
            del self._owing[account]
        while self._exposed:
            run = self._exposed.victim(self._advice)
            if (surplus := run.account.surplus) > 0:
                return self._evict(run, min(wanted, surplus), "pressure")
            self._spare(run)
        # Only guaranteed blocks are left, and one request must always run. The taker pays before others do.
        run = taker.runs.victim(self._advice) if taker.runs else next(iter(self._spared))
        idle = run.account.idle
        taken = self._evict(run, wanted, "breach")
        run.account.breached += idle - run.account.idle
        return taken

    def _spare(self, run: Run) -> None:
        self._exposed.discard(run)
        self._spared[run] = None
        run.account.spared.add(run)

    def _evict(self, run: Run, most: int, cause: EvictionCause) -> list[int]:
        """Takes up to `most` blocks from the end of the run's prompt."""
        run = run.last_part()
        blocks = run.blocks
        if most >= len(blocks) or run.whole:
            taken = list(reversed(blocks))
            blocks.clear()
            self._close(run)
        else:
            taken = [blocks.popitem()[0] for _ in range(most)]
        run.account.idle -= len(taken)
        self._protect(run.account)
        if run.trail is not None:
            run.trail.cause = cause
        if len(taken) > most:
            self._empty_out(taken[most:])
        return taken[:most]

    def _close(self, run: Run) -> None:
        self._exposed.discard(run)
        run.below = None
        if run.account.runs is not None:
            run.account.runs.discard(run)
            run.account.spared.discard(run)
            self._spared.pop(run, None)

    def _empty_out(self, blocks: list[int]) -> None:
        self._forget(blocks)
        self.empty += blocks
