"""What stock vLLM and kvscope each do with the blocks of a hybrid layout, for one request at a time."""

from collections import OrderedDict
from collections.abc import Sequence

from kvscope.cli.simulate.replay import Budgets, admit, visit_of
from kvscope.cli.simulate.table import HashTable
from kvscope.cli.simulate.trace import Prompt
from kvscope_runtime.cache.checkpoints import Checkpoints, Piece
from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.contract.bundle import Eviction

Held = list[dict[int, int]]
"""For each group, the request's blocks by their index."""
_EXTENDED = -1


class StockList:
    """As vLLM 0.36: least recently used, but a state goes first once its conversation is two turns on."""

    def __init__(self, blocks: int, layout: Layout) -> None:
        self.table = HashTable()
        self._layout = layout
        self._blocks = blocks
        self._empty = list(range(blocks))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._tips: list[dict[int, int | None]] = [{} for _ in layout.groups]
        self._tip = self._hit = self._junction = 0
        self._hashes: Sequence[int] = ()

    def begin(self, prompt: Prompt, held: Held, *, hit: int, junction: int) -> list[int]:
        for table in held:
            for block in table.values():
                del self._idle[block]
        size = self._layout.block_size
        self._hashes, self._tip, self._hit, self._junction = prompt.blocks, 0, hit // size, junction // size
        return [junction] if junction else []

    def started(self) -> None:
        pass

    def take(self, count: int) -> list[int]:
        blocks = [
            self._empty.pop() if self._empty else self._idle.popitem(last=False)[0] for _ in range(count)
        ]
        self.table.forget(blocks)
        return blocks

    def store(self, indices: list[int], table: dict[int, int], keys: list[int]) -> None:
        self.table.store(map(table.__getitem__, indices), map(keys.__getitem__, indices))
        self._tip = max(self._tip, indices[-1] + 1 if indices else 0)

    def let_go(self, blocks: list[int]) -> None:
        for block in blocks:
            if block in self.table.hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def end(self, held: Held) -> None:
        for number, (group, table) in enumerate(zip(self._layout.groups, held, strict=True)):
            if group.kind == "state":
                self._supersede(number)
            self.let_go(list(reversed(table.values())))

    def _supersede(self, number: int) -> None:
        tips, count, cached = self._tips[number], len(self._tips), self.table.holders
        tip, hit, junction = (
            self._hashes[end - 1] * count + number if end else None
            for end in (self._tip, self._hit, self._junction)
        )
        if junction is not None:
            tips.pop(junction, None)
        if tip is None or tip in (hit, junction):
            return
        if hit is None or hit not in tips:
            tips[tip] = None
        elif (before := tips[hit]) == _EXTENDED:
            del tips[hit]
            tips[tip] = None
        else:
            tips[hit], tips[tip] = _EXTENDED, hit
            is_stale = before is not None and tips.pop(before, None) is not None
            if is_stale and before in cached and (block := cached[before][0]) in self._idle:
                self._idle.move_to_end(block, last=False)
        if len(tips) > self._blocks + 1:
            self._tips[number] = {key: value for key, value in tips.items() if key in cached}


class ScopedList:
    """The code that pods run, with each tenant as one scope."""

    def __init__(
        self,
        blocks: int,
        layout: Layout,
        prompts: Sequence[Prompt],
        *,
        eviction: Eviction,
        budget: Budgets,
    ) -> None:
        self.table = HashTable()
        self._now = 0.0
        self._cache = ScopedCache(
            range(blocks), layout=layout, forget=self.table.forget, clock=lambda: self._now
        )
        self._checkpoints = Checkpoints(self._cache, unit=layout.block_size)
        self._stamps = admit(self._cache, prompts, eviction=eviction, budget=budget)
        self._count, self._size = len(layout.groups), layout.block_size
        self._ends = [0] * blocks

    def begin(self, prompt: Prompt, held: Held, *, hit: int, junction: int) -> list[int]:
        self._now, self._hashes, self._hit = prompt.at, prompt.blocks, hit
        self._visit = visit_of(prompt, self._stamps[prompt.tenant], self._cache)
        self._cache.pool.claim([block for table in held for block in table.values()])
        return self._checkpoints.plan(self._visit, prompt.blocks, hit=hit, junction=junction)

    def started(self) -> None:
        self._cache.explain(self._visit, tokens=(), hashes=self._hashes, matched_tokens=self._hit)

    def take(self, count: int) -> list[int]:
        blocks = self._cache.take(self._visit, count)
        self.table.forget(blocks)
        return blocks

    def store(self, indices: list[int], table: dict[int, int], keys: list[int]) -> None:
        self.table.store(map(table.__getitem__, indices), map(keys.__getitem__, indices))
        for index in indices:
            self._ends[table[index]] = (index + 1) * self._size

    def let_go(self, blocks: list[int]) -> None:
        if cached := self._cached_among(blocks):
            self._checkpoints.park(self._visit, cached[::-1])

    def end(self, held: Held) -> None:
        idle = self._cached_among([block for table in held for block in table.values()])
        visit = self._visit
        self._checkpoints.release(visit, idle, hashes=self._hashes, computed=visit.prompt_tokens, table=self)

    def find(self, group: int, end: int) -> int | None:
        holders = self.table.holders.get(self._hashes[end // self._size - 1] * self._count + group)
        return holders[0] if holders else None

    def pieces(self, blocks: list[int]) -> list[Piece]:
        return [(self._ends[block], self.table.hash_of[block] % self._count, block) for block in blocks]

    def _cached_among(self, blocks: list[int]) -> list[int]:
        """Gives back the rest."""
        cached = self.table.hash_of
        self._cache.pool.give_back(self._visit.account, [block for block in blocks if block not in cached])
        return [block for block in blocks if block in cached]


AnyFreeList = StockList | ScopedList
