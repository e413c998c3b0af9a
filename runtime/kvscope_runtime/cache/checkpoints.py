"""Keeps a prompt's chain together with the checkpoints that make it usable; see `layout` for the words.

The engine stores a checkpoint at a prompt's end. `plan` asks for more: where the scope's prompts are known to
part, and along an opening that is new to the scope, since only its second use will show where it ends. The
engine lets go of a checkpoint as soon as the request has passed it, so `park` shelters it until `release`
files it with its part of the chain. They are evicted as one, since neither is of use alone.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from typing import Protocol
from weakref import WeakValueDictionary

from kvscope_runtime.cache.accounts import GUESSES, Run, Visit
from kvscope_runtime.cache.history import Trail
from kvscope_runtime.cache.ranking import NEEDLESS
from kvscope_runtime.cache.scoped import Kept, ScopedCache

GUESSED_PART = 32
"""One prompt's guesses take at most a part in so many of the pool, or a quarter of its empty blocks."""
GUESSED_STATES = 16
"""Each costs the prompt a step of the engine."""

Piece = tuple[int, int, int]
"""The token at which a cached block ends, its group, and the block."""


class Table(Protocol):
    """The engine's cached blocks, along one request's prompt."""

    def find(self, group: int, end: int) -> int | None:
        """The block that a lookup gets for the place that ends at this token."""

    def pieces(self, blocks: list[int]) -> list[Piece]: ...


class Checkpoints:
    def __init__(self, cache: ScopedCache, *, unit: int) -> None:
        """Hits end at multiples of `unit` tokens, which an engine may make finer than a block."""
        self._cache = cache
        self._layout = cache.layout
        self._unit = unit
        self._fallbacks: WeakValueDictionary[Hashable, Run] = WeakValueDictionary()
        """By the hash at a conversation's end: the checkpoint of the turn before, for an edited message."""

    def plan(self, visit: Visit, hashes: Sequence[Hashable], *, hit: int, junction: int) -> list[int]:
        """The stops to make. `junction` is the engine's own: where a chain goes on without a checkpoint.

        A request that waits is looked up many times, so this changes nothing but the visit.
        """
        layout, size = self._layout, self._layout.block_size
        visit.hit_reach = hit + layout.recomputed if hit else 0
        if visit.stamp.warms:
            return self._cache.public.stops(visit.stamp.warms)
        if not visit.keeps:
            return []
        ahead = self._cache.history.foresee(visit.stamp.scope, hashes, public=visit.public_blocks)
        visit.known_tokens = max(ahead.known * size, junction)
        start = max(visit.hit_reach, visit.public_blocks * size, layout.recomputed)
        stops = {fork * size for fork in ahead.forks} | {junction and junction + layout.recomputed}
        if visit.started:
            stops.update(visit.stops)
        else:
            guesses = ahead.is_opening and visit.account.guesses > 0 and layout.has_checkpoints
            if guesses:
                stops.update(self._guesses(max(start, visit.known_tokens), visit.prompt_tokens - 1))
            visit.guessed = GUESSES if ahead.ends_an_opening else -guesses
        visit.stops = sorted(stops)
        return visit.stops[bisect_right(visit.stops, start) :]

    def park(self, visit: Visit, blocks: list[int]) -> None:
        """Cached blocks that a running request has let go of."""
        if visit.keeps or visit.stamp.warms:
            self._cache.pool.park(visit, blocks)
        else:
            self._cache.pool.discard(visit.account, blocks)

    def release(
        self, visit: Visit, idle: list[int], *, hashes: Sequence[Hashable], computed: int, table: Table
    ) -> Kept | None:
        """`idle` are the cached blocks that the request lets go of at its end, after `computed` tokens."""
        cache, size = self._cache, self._layout.block_size
        idle = idle + cache.pool.unpark(visit)
        ends = self._ends(visit, computed)
        wanted = sorted({*ends, *visit.stops, visit.hit_reach}) if visit.keeps else []
        stops = [
            reach for reach in wanted if reach // size <= len(hashes) and self.is_stop(visit, reach, table)
        ]
        trails = self._remember(visit, hashes, stops, computed) if visit.keeps else []
        if not (stops and trails):
            cache.pool.discard(visit.account, idle)
            return None
        kept = Kept(trails, list(stops))
        edges = [(trail.start + len(trail.marks)) * size for trail in trails[:-1]]
        passed = visit.hit_reach
        if passed not in stops[:-1] or passed in ends or passed in edges or passed in visit.stops:
            passed = 0
        else:
            stops.remove(passed)
        parts, fallback, needless = self._sort(visit, table.pieces(idle), stops, edges, passed, table)
        self._file(visit, trails, parts, fallback, needless, hashes=hashes, stops=stops, passed=passed)
        return kept

    def _remember(
        self, visit: Visit, hashes: Sequence[Hashable], stops: list[int], computed: int
    ) -> list[Trail]:
        """A stop that was evicted while the request ran counts too, or the next miss would be called cold."""
        size, usable = self._layout.block_size, 0
        end = min(visit.prompt_tokens - 1, len(hashes) * size) // size * size
        is_lost = visit.cause is not None and end not in stops and computed > end > self._layout.recomputed
        made = [*stops, end] if is_lost else stops
        if (blocks := max(made, default=0) // size) == 0:
            return []
        for reach in made:
            usable |= self._layout.usable(reach)
        trails = self._cache.remember(visit, hashes[:blocks], stops=usable)
        if is_lost and visit.cause:
            trails[-1].cause = visit.cause
        return trails

    def _guesses(self, start: int, limit: int) -> Sequence[int]:
        """Every block if that is cheap. Else ever wider steps from both ends, where openings tend to stop."""
        layout, size = self._layout, self._layout.block_size
        every = range(start - start % size + size, end := limit - limit % size, size)
        room = max(self._cache.blocks // GUESSED_PART, len(self._cache.pool.empty) // 4)
        most = GUESSED_STATES if layout.has_states else len(every)
        chains = sum(size // group.block_size for group in layout.groups if group.kind == "full")
        if len(every) <= most and len(every) * (layout.width - chains) <= room:
            return every
        kept = zip(layout.groups, layout.to_keep([end]), strict=True)
        each = sum(len(indices) for group, indices in kept if group.kind != "full")
        steps = [1 << power for power in range(len(every).bit_length())]
        ladder = dict.fromkeys(every[index] for step in steps for index in (-step, step - 1))
        return list(ladder)[: min(most, room // max(each, 1))]

    def _ends(self, visit: Visit, computed: int) -> set[int]:
        """Where the engine itself may have made a stop: for this prompt, for more, and after the output."""
        prompt = visit.prompt_tokens
        places = (prompt - 1, prompt - self._layout.lookahead, prompt, computed - self._layout.lookahead)
        return {place - place % unit for place in places for unit in {self._unit, self._layout.block_size}}

    def is_stop(self, visit: Visit, reach: int, table: Table) -> bool:
        hit = reach - self._layout.recomputed
        return hit > visit.public_blocks * self._layout.block_size and all(
            table.find(number, hit) is not None
            for number, group in enumerate(self._layout.groups)
            if group.needs(hit, hit)
        )

    def _sort(
        self, visit: Visit, pieces: list[Piece], stops: list[int], edges: list[int], passed: int, table: Table
    ) -> tuple[list[list[int]], list[int], list[int]]:
        """The blocks of each trail, those of the checkpoint that was `passed`, and those of no stop."""
        cache, groups, cut = self._cache, self._layout.groups, self._layout.recomputed
        public, last = visit.public_blocks * self._layout.block_size, stops[-1]
        parts: list[list[int]] = [[] for _ in range(len(edges) + 1)]
        fallback: list[int] = []
        needless: list[int] = []
        useless, twins = [], set()
        starts: dict[tuple[int, int], int] = {}

        def is_needed(reach: int, number: int, end: int) -> bool:
            if (start := starts.get((reach, number))) is None:
                group = groups[number]
                start = starts[reach, number] = group.needs(reach - cut, reach).start * group.block_size
            return start < end <= reach

        for end, number, block in sorted(pieces):
            group = groups[number]
            if end <= public or end - group.block_size >= last:
                useless.append(block)
                continue
            if group.kind == "full":
                parts[bisect_left(edges, end)].append(block)
            elif is_needed(reach := stops[bisect_left(stops, min(end, last))], number, end):
                parts[bisect_left(edges, reach)].append(block)
            else:
                (fallback if is_needed(passed, number, end) else needless).append(block)
                continue
            # A miss for want of a checkpoint computes the chain again. The newer copy replaces it.
            if (
                visit.hit_reach - cut < end <= visit.known_tokens
                and (twin := table.find(number, end)) != block
            ):
                twins.add(twin)
        cache.pool.discard(visit.account, useless)
        own = [each for each in twins if each is not None and cache.owners[each] == visit.owner]
        cache.pool.evict(visit.account, own)
        return parts, fallback, needless

    def _file(
        self,
        visit: Visit,
        trails: list[Trail],
        parts: list[list[int]],
        fallback: list[int],
        needless: list[int],
        *,
        hashes: Sequence[Hashable],
        stops: list[int],
        passed: int,
    ) -> None:
        pool, size, whole = self._cache.pool, self._layout.block_size, self._layout.has_checkpoints
        if passed >= size and (older := self._fallbacks.pop(hashes[passed // size - 1], None)):
            pool.demote(older)
        if needless:
            pool.open_run(visit, needless, trail=None, kind=NEEDLESS)
        below = None
        if fallback:
            below = pool.open_run(visit, fallback, trail=None, kind=trails[-1].kind, whole=True)
            for reach in stops[-2:]:
                self._fallbacks[hashes[max(reach // size - 1, 0)]] = below
        for trail, blocks in zip(reversed(trails), reversed(parts), strict=True):
            if blocks:
                below = pool.open_run(visit, blocks, trail=trail, kind=trail.kind, whole=whole, below=below)
        pool.settle(visit.account)
