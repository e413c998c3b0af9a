"""Shares a full engine between scopes.

The order of the queue is not enough, since what is running can last for minutes. So a scope whose turn it is
can also take a seat, blocks or an adapter's slot from one that has far more, and can overtake a long prefill.
Nothing here runs while only one scope has requests.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, cast

from kvscope_runtime.cache import shares
from kvscope_runtime.cache.accounts import Account, Visit
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.contract.features import BUDGETS
from kvscope_runtime.vllm_bridge.compat.hooks import FAIR_TURNS
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.table import idle_in
from kvscope_runtime.vllm_bridge.engine_core.waiting import Waiting

PATIENCE = 1.0
"""For how many seconds a scope waits for room to come free, since a suspended request may lose its blocks."""
ADAPTER_PATIENCE = 5.0
"""Longer, since all of an adapter's requests are suspended together."""
LARGE_PART = 4
"""A scope that has nothing running does not wait for one that holds more than a part in so many."""


class Turns:
    def __init__(
        self,
        scheduler: Any,
        cache: ScopedCache,
        jobs: dict[str, Job],
        patches: Patches,
        *,
        busy: Collection[Account],
        clock: Callable[[], float],
    ) -> None:
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._cache = cache
        self._jobs = jobs
        self._busy = busy
        self._clock = clock
        self._queue = shares.FairQueue(self, step_tokens=scheduler.max_num_scheduled_tokens)
        self._waiting = Waiting(self._queue, jobs)
        self._blocked: tuple[Job, float] | None = None
        """The request whose turn it is, and since when there has been no room for it."""
        self._overtook: Job | None = None
        patches.put(FAIR_TURNS, scheduler, "waiting", self._waiting)()  # Its methods prove that it is used.
        for name in ("add_request", "peek_request", "pop_request"):
            patches.wrap(FAIR_TURNS, self._waiting, name)

    def before_step(self) -> None:
        if len(self._busy) < 2:
            return
        scheduler = self._scheduler
        head = self._head() if self._queue.length else None
        if head is not None and not self._make_room(head):
            head = None
        if scheduler._inflight_prefills and scheduler.running:
            self._share_prefill(head)
        if self._usable_blocks() < len(scheduler.running):
            self._line_up_victim()

    def after_step(self, plan: Any) -> None:
        jobs, computed, rivals = self._jobs, cast(Iterable[tuple[Account, int]], ()), set[Account]()
        if len(self._busy) > 1:
            computed = ((jobs[name].account, tokens) for name, tokens in plan.num_scheduled_tokens.items())
            if self._queue.length or len(self._scheduler._inflight_prefills) > 1:
                rivals = {jobs[request.request_id].account for request in self._scheduler._inflight_prefills}
        self._queue.settle(computed, rivals=rivals)

    def leave(self, job: Job) -> None:
        """vLLM may take a request that has ended out of its queue only later."""
        self._queue.discard(job)

    def cost(self, visit: Visit) -> int:
        job = cast(Job, visit)
        if job.hit is None:
            self._manager.get_computed_blocks(job.request)
        return int(job.request.num_tokens - job.hit_tokens)

    def hashes(self, visit: Visit) -> Sequence[Hashable]:
        return cast(Sequence[Hashable], cast(Job, visit).request.block_hashes)

    def _head(self) -> Job | None:
        """vLLM passes over a request that waits for its grammar, the disk or its adapter's slot."""
        users: dict[int, list[Any]] | None = None
        for job in cast(Iterable[Job], self._queue.ranked()):
            structured = job.request.structured_output_request
            if job.is_being_read or (structured is not None and structured.grammar is None):
                continue
            if job.request.lora_request is None or self._scheduler.lora_config is None:
                return job
            users = users or self._adapter_users()
            if self._gets_adapter_slot(job, users):
                return job
        return None

    def _make_room(self, job: Job) -> bool:
        """Returns whether there is room for it now, as far as can be told."""
        scheduler, account = self._scheduler, job.account
        lacks_seat = len(scheduler.running) >= scheduler.max_num_active_reqs
        lacks_blocks = self._waiting.offered is job and self._blocks_short(job) > 0
        if not (lacks_seat or lacks_blocks):
            return True
        if self._blocked is None or self._blocked[0] is not job:
            self._blocked = (job, self._clock())
        is_overdue = self._clock() - self._blocked[1] >= PATIENCE

        if lacks_seat:
            seats = self._seats()
            for _ in range(len(self._queue.lines[account]) if is_overdue else 1):
                if not self._suspend_for(account, 1, seats, is_overdue=is_overdue):
                    break
                seats[account] = seats.get(account, 0) + 1
                seats[shares.richest(seats)] -= 1
            return bool(len(scheduler.running) < scheduler.max_num_active_reqs)
        while (short := self._blocks_short(job)) > 0:
            held = {account: account.running - account.guaranteed} | self._unguaranteed_blocks()
            wanted = max(self._cache.layout.to_run(job.request.num_tokens), short)
            if not self._suspend_for(account, wanted, held, is_overdue=is_overdue):
                return False
        return True

    def _suspend_for(
        self, account: Account, wanted: int, held: dict[Account, int], *, is_overdue: bool
    ) -> bool:
        rich = shares.debtor(account, wanted, held)
        if rich is None:
            return False
        is_large = LARGE_PART * held[rich] > sum(max(amount, 0) for amount in held.values())
        if not (is_overdue or (held.get(account, 0) <= 0 and is_large)):
            return False
        self._suspend([self._newest_of(rich)])
        return True

    def _adapter_users(self) -> dict[int, list[Any]]:
        users: dict[int, list[Any]] = {}
        for request in self._scheduler.running:
            if request.lora_request is not None:
                users.setdefault(request.lora_request.lora_int_id, []).append(request)
        return users

    def _gets_adapter_slot(self, job: Job, users: dict[int, list[Any]]) -> bool:
        if (
            job.request.lora_request.lora_int_id in users
            or len(users) < self._scheduler.lora_config.max_loras
        ):
            return True
        if self._clock() - job.in_line_since < ADAPTER_PATIENCE:
            return False
        own = self._queue.standing(job.account)
        ahead = [
            requests
            for requests in users.values()
            if all(self._queue.standing(self._jobs[each.request_id].account) > own for each in requests)
        ]
        self._suspend(min(ahead, key=len, default=[]))
        return bool(ahead)

    def _share_prefill(self, head: Job | None) -> None:
        """vLLM gives a step's tokens to the oldest prefill. Here one that is short, or owed, goes first."""
        scheduler, queue = self._scheduler, self._queue
        running, unfinished = scheduler.running, scheduler._inflight_prefills
        if head is None and len(unfinished) == 1 and running[-1] in unfinished:
            return
        # Behind a prefill that it has overtaken, a request would get no tokens to answer with.
        running.sort(key=unfinished.__contains__)
        prefills = [self._jobs[request.request_id] for request in running[-len(unfinished) :]]
        left = {job: job.request.num_tokens - job.request.num_computed_tokens for job in prefills}
        # Not twice in a row, or one that vLLM cannot start would stop the others for good.
        if (
            head is not None
            and head is not self._overtook
            and any(j.account is not head.account for j in left)
        ):
            cost = self.cost(head)
            # A prefill that has lost its blocks once is overtaken only into blocks that it will not need.
            promised = sum(tokens for job, tokens in left.items() if job.request.num_preemptions)
            if not promised or self._blocks_short(head) + self._cache.layout.to_run(promised) <= 0:
                left[head] = cost
        self._overtook = None
        room = scheduler.max_num_scheduled_tokens - len(running) + len(prefills)
        if sum(left.values()) <= room:
            return
        first = prefills[0]
        for job, tokens in left.items():
            owed = (queue.standing(first.account) - queue.standing(job.account)) * job.account.weight
            if job.account is not first.account and owed >= (0 if tokens <= room else tokens):
                first = job
        paused = prefills if first is head else prefills[: prefills.index(first)]
        paused = [job for job in paused if job.account is not first.account]
        for job in paused:
            job.request.next_decode_eligible_step = max(
                job.request.next_decode_eligible_step, scheduler.current_step + 2
            )
        if paused:
            queue.rest({job.account for job in paused})
            self._overtook = first

    def _line_up_victim(self) -> None:
        """When blocks run out, vLLM suspends the last that is running, which may be a quiet scope's only."""
        running, held = self._scheduler.running, self._unguaranteed_blocks()
        if not running:
            return
        last, rich = self._jobs[running[-1].request_id].account, shares.richest(held)
        # Among near equals vLLM's choice stands: the newest request has the least to lose.
        if rich is not last and 2 * max(held[last], 0) / last.weight <= max(held[rich], 0) / rich.weight:
            victim = self._newest_of(rich)
            running.remove(victim)
            running.append(victim)

    def _seats(self) -> dict[Account, int]:
        return Counter(self._jobs[request.request_id].account for request in self._scheduler.running)

    def _unguaranteed_blocks(self) -> dict[Account, int]:
        """Of the scopes that have requests running."""
        if BUDGETS not in self._cache.disabled:
            return {account: account.running - account.guaranteed for account in self._seats()}
        # Without kvscope's own count: tokens, with those that several requests have hit counted once.
        tokens, seen = Counter[Account](), set()
        for request in self._scheduler.running:
            job = self._jobs[request.request_id]
            hit = (job.hit_tokens, request.block_hashes[0]) if job.hit_tokens else None
            tokens[job.account] += request.num_computed_tokens - job.hit_tokens * (hit in seen)
            seen.add(hit)
        return {account: count // self._cache.block_size for account, count in tokens.items()}

    def _newest_of(self, account: Account) -> Any:
        running = reversed(self._scheduler.running)
        return next(request for request in running if self._jobs[request.request_id].account is account)

    def _usable_blocks(self) -> int:
        return int(self._manager.block_pool.get_num_free_blocks() - self._cache.pool.protected)

    def _blocks_short(self, job: Job) -> int:
        """At most: a window or a state may need fewer blocks."""
        hit = job.hit.blocks if job.hit else ()
        idle = idle_in(hit)
        blocks = self._cache.layout.to_run(job.request.num_tokens, [len(table) for table in hit]) + idle
        reserved = self._cache.pool.reserved(job.account, blocks=blocks, hits=idle)
        return int(blocks + reserved - self._manager.block_pool.get_num_free_blocks())

    def _suspend(self, requests: list[Any]) -> None:
        for request in requests:
            self._jobs[request.request_id].in_line_since = self._clock()
            self._scheduler.running.remove(request)
            self._scheduler._preempt_request(request, time.monotonic())
