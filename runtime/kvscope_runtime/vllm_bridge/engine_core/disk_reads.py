"""Finds a prompt on disk as its request arrives, and has it read into memory when the request's turn comes.

vLLM passes over a request that waits for either, so the others go on. Every wait has an end, after which the
request computes what it lacks.
"""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial

from kvscope_runtime.cache.accounts import Visit
from kvscope_runtime.cache.prompt import Key, PromptBlocks
from kvscope_runtime.cache.tier import Tier
from kvscope_runtime.offload import names
from kvscope_runtime.offload.backlog import Backlog
from kvscope_runtime.offload.orders import Deliveries, Parcel, ReadResult, Shipment
from kvscope_runtime.offload.porter import LONGEST_READ
from kvscope_runtime.vllm_bridge.engine_core.disk_files import DiskFiles, seal_of
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.restores import Restores

GLANCE = 0.002
"""For how many seconds a step waits for searches, which on a local disk saves their requests a step."""
SEARCH_PATIENCE = 1.0
REST = 10.0
"""For how long a scope does without the disk, once that has been too slow for it."""
READS_AT_ONCE = 4
"""For each scope."""
_NO_ANSWER = 8 * LONGEST_READ
"""The workers end a read themselves. This is for one that they have lost."""


@dataclass(slots=True, eq=False)
class _Errand:
    search: futures.Future[int]
    """Gives the reach."""
    since: float
    has_had_turn: bool = False
    visit: Visit | None = None
    """In the memory tier, once its read has begun."""
    is_over: bool = False


@dataclass(slots=True)
class _Read:
    job: Job
    errand: _Errand
    visit: Visit
    folder: str
    keys: list[Key]
    parcels: list[Parcel]
    since: float
    deliveries: list[ReadResult] = field(default_factory=list)


class DiskReads:
    def __init__(
        self,
        files: DiskFiles,
        tier: Tier,
        restores: Restores,
        *,
        workers: int,
        searchers: Backlog,
        clock: Callable[[], float],
    ) -> None:
        self.reads: dict[int, _Read] = {}
        self._files = files
        self._tier = tier
        self._restores = restores
        self._workers = workers
        self._searchers = searchers
        self._clock = clock
        self._errands: dict[Job, _Errand] = {}
        self._unsent: list[Shipment] = []
        self._coming: set[Key] = set()
        self._reading: Counter[str] = Counter()
        self._resting: dict[str, float] = {}
        self._tickets = itertools.count(1)
        self._has_glanced = False

    def arrive(self, job: Job, prompt: PromptBlocks, limit: int) -> None:
        if limit > prompt.public and not self._rests(job) and (sealer := self._files.sealer(job.owner)):
            work = partial(self._search, sealer, prompt, limit, job.account.max_idle)
            if search := self._searchers.submit(job.stamp.scope, work):
                self._errands[job] = _Errand(search, self._clock())

    def leave(self, job: Job) -> None:
        """A read that has begun runs to its end."""
        if (errand := self._errands.pop(job, None)) and errand.visit:
            self._tier.leave(errand.visit)

    def must_wait(self, job: Job, prompt: PromptBlocks, near: int) -> bool:
        """`near` is the reach without the disk."""
        if (errand := self._errands.get(job)) is None or errand.is_over:
            return False
        if job.is_being_read:
            return True
        waits = not self._rests(job) and self._go_on(job, errand, prompt, near)
        errand.is_over = not waits
        return waits

    def take_reads(self) -> list[Shipment]:
        """Call once in each step."""
        self._has_glanced = False
        for ticket in [t for t, read in self.reads.items() if self._clock() - read.since > _NO_ANSWER]:
            self._end(ReadResult(ticket, 0, "slow"))
        unsent, self._unsent = self._unsent, []
        return unsent

    def receive(self, deliveries: Deliveries) -> None:
        self._files.failures["unwritable"] += deliveries.unwritable
        for delivery in deliveries.reads:
            if read := self.reads.get(delivery.ticket):
                read.deliveries.append(delivery)
                if len(read.deliveries) == self._workers:
                    self._end(min(read.deliveries))

    def _go_on(self, job: Job, errand: _Errand, prompt: PromptBlocks, near: int) -> bool:
        if not (errand.search.done() or self._has_glanced):
            self._has_glanced = True
            futures.wait([errand.search], GLANCE)
        now = self._clock()
        if not errand.search.done():
            if now - errand.since < SEARCH_PATIENCE:
                return True
            self._fail(job, "slow")
            return False
        if errand.search.exception() or (reach := errand.search.result()) <= near:
            return False
        if not errand.has_had_turn:
            errand.has_had_turn, errand.since = True, now
        visit, sealer = self._tier.visit(job), self._files.sealer(job.owner)
        if visit is None or sealer is None:
            return False
        pieces = self._tier.fit(prompt, [reach], self._tier.room(visit.account), lambda _: True)
        keys = [key for _, _, key in pieces if not self._restores.is_near(job, key)]
        if self._reading[job.stamp.scope] >= READS_AT_ONCE or not self._coming.isdisjoint(keys):
            return now - errand.since < LONGEST_READ
        if not keys:
            return False
        found = (self._tier.find(job.owner, key) for _, _, key in pieces)
        slots = self._tier.reserve(visit, len(keys), beside=[slot for slot in found if slot is not None])
        parcels = [Parcel(slot, seal_of(sealer, key)) for slot, key in zip(slots, keys, strict=True)]
        ticket, errand.visit, job.is_being_read = next(self._tickets), visit, True
        self.reads[ticket] = _Read(job, errand, visit, sealer.folder, keys, parcels, now)
        self._unsent.append(
            Shipment(job.stamp.scope, str(self._files.shelves.folder / sealer.folder), parcels, ticket)
        )
        self._coming.update(keys)
        self._reading[job.stamp.scope] += 1
        job.memory_hit = max(near - prompt.layout.recomputed, job.hit_tokens)
        return True

    def _end(self, delivery: ReadResult) -> None:
        read = self.reads.pop(delivery.ticket)
        scope, read.errand.is_over, read.job.is_being_read = read.job.stamp.scope, True, False
        self._coming.difference_update(read.keys)
        self._reading -= Counter([scope])
        self._tier.fill(read.visit, [parcel.slot for parcel in read.parcels], read.keys[: delivery.filled])
        if read.job not in self._errands:
            self._tier.leave(read.visit)
        if delivery.failure:
            self._fail(read.job, delivery.failure)
        if delivery.failure not in ("", "slow"):  # The request computes them, and then they are written anew.
            self._files.discard(scope, read.folder, [each.seal for each in read.parcels[delivery.filled :]])

    def _fail(self, job: Job, cause: str) -> None:
        self._files.failures[cause] += 1
        if cause == "slow":
            now = self._clock()
            self._resting = {scope: until for scope, until in self._resting.items() if until > now}
            self._resting[job.stamp.scope] = now + REST

    def _rests(self, job: Job) -> bool:
        return job.stamp.scope in self._resting and self._resting[job.stamp.scope] > self._clock()

    def _search(self, sealer: names.Sealer, prompt: PromptBlocks, limit: int, max_idle: float | None) -> int:
        """On another thread. Chains lose their ends first, so it bisects; a hole shows when they are read."""
        folder, size = self._files.shelves.folder / sealer.folder, prompt.layout.block_size
        oldest = 0.0 if max_idle is None else self._files.clock() - max_idle

        def has(key: Key) -> bool:
            try:
                return (folder / names.file_of(seal_of(sealer, key).name, 0)).stat().st_mtime > oldest
            except OSError:
                return False

        reaches = range(prompt.public + size, limit + 1, size)
        if not (prompt.chains(has, reaches[0]) and folder.exists()):
            return 0
        whole = bisect_left(reaches, True, 1, key=lambda reach: not prompt.chains(has, reach))
        return prompt.last_stop(has, beyond=prompt.public, end=reaches[whole - 1])
