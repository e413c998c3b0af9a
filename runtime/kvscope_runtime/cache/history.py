"""What each scope has had cached, remembered for much longer than the blocks themselves.

It is a radix tree over salted block hashes, at 8 bytes a block. A node is a `Trail`. Since a hash covers all
that precedes it, a trail is found by its first hash and needs no link to its parent. The history tells an
evicted prompt from a new one, and gives each idle block the kind by which `forecast` learns:

- A *shared* trail is one at whose end prompts part, such as a system prompt. Its kind is its number of uses.
- Any other is the end of a prompt, and grows with its conversation. At first its kind is the number of turns
  and the size of the last one. From the fifth turn on, it is the conversation's *pace*: how long it has
  lately paused between turns.
- After a turn that calls a tool, both sorts have kinds of their own, by pace. An agent that rewrites its last
  message at each turn keeps nearly all of its prompt in shared trails.

All scales are logarithmic. Which kinds are worth keeping is learnt and not assumed.
"""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from kvscope_runtime.cache.forecast import TICKS_PER_SECOND, Forecast
from kvscope_runtime.cache.memory import Entry, Memory
from kvscope_runtime.contract.engine import EvictionCause

USE_CLASSES = 4
SIZE_CLASSES = 4
PACES = [math.log1p(seconds * TICKS_PER_SECOND) for seconds in (1, 3, 9, 27, 81)]
"""Where one class of pace ends and the next begins."""
LAST_PAUSE = 0.4
"""Its weight in the pace, against that of all the earlier ones."""
_SETTLED = (USE_CLASSES - 1) * SIZE_CLASSES
_CALLING = _SETTLED + len(PACES) + 1
_SHARED_CALLING = _CALLING + len(PACES) + 1
_SHARED = _SHARED_CALLING + len(PACES) + 1
KINDS = _SHARED + USE_CLASSES

TRAIL_COST = 48
"""A trail's own size, in the 8-byte words that the capacity counts."""
LONGEST_PATH = 32
"""A prompt that crosses more trails than this has them joined, which bounds the work per request."""
HEADER = 256
"""Prompts that share fewer tokens than this have a template's words in common, and not an opening."""


class Trail(Entry):
    __slots__ = (
        "cause",
        "key",
        "kind",
        "marks",
        "pace",
        "prompt_end",
        "shared",
        "since",
        "slot",
        "start",
        "stops",
        "uses",
    )

    def __init__(self, scope: str, marks: "array[int]", *, start: int) -> None:
        self.scope = scope
        self.marks = marks
        """A fingerprint for each block."""
        self.start = start
        """The position of its first block in a prompt."""
        self.prompt_end = 0
        """Where the last prompt ended and its output began, which the next turn may not repeat."""
        self.stops = 0
        """Bit i is set if a hit could end after i + 1 blocks of the prompt: all, under full attention."""
        self.uses = 0
        self.pace = 0.0
        """The logarithm of its usual wait for the next use, in ticks."""
        self.shared = False
        self.kind = 0
        self.cause: EvictionCause = "pressure"
        """Why it last lost a block."""
        self.since = 0
        """The tick at which a request last let go of it."""
        self.slot: int | None = None
        """In the forecast, while it is idle."""
        self.key = 0


class Foresight(NamedTuple):
    known: int
    """How many of the prompt's blocks the scope has had."""
    forks: list[int]
    """The first and the last of the places, in blocks, at which the scope's prompts part from it."""
    is_opening: bool
    """It starts in a way that is new to the scope."""
    ends_an_opening: bool
    """It is the first to part from a prompt that did."""


class History:
    def __init__(self, *, blocks: int, block_size: int, clock: Callable[[], float]) -> None:
        self.forecast = Forecast(KINDS, clock)
        self.memory: Memory[Trail] = Memory(min(max(64 * blocks, 1 << 19), 1 << 22), self._stop_watching)
        self._block_size = block_size

    def foresee(self, scope: str, hashes: Sequence[Hashable], *, public: int) -> Foresight:
        """Changes nothing. The prompt's first `public` blocks need no checkpoint of the scope's."""
        header = public + -(-HEADER // self._block_size)
        at, forks, parts, is_first = 0, [], True, False
        while at < len(hashes) and (trail := self.memory.get(hash((scope, hash(hashes[at]))))) is not None:
            length = _common_length(trail.marks, hashes, at)
            at += length
            parts = trail.shared or (length < len(trail.marks) and at < trail.prompt_end)
            if parts and at > public:
                forks.append(at)
                is_first = not trail.shared and trail.start < header
            if length < len(trail.marks):
                break
        return Foresight(at, forks[:1] + forks[-1:] * parts, parts and at < header, is_first)

    def recall(
        self, scope: str, hashes: Sequence[Hashable], *, matched: int
    ) -> tuple[int, int, Trail | None]:
        """Notes that a prompt was asked for. Returns how many of its blocks the scope has had cached, the
        `stops` among them, and the trail of the first one after `matched`, which knows why it would be gone.
        """
        self.forecast.tick()
        known = stops = 0
        missed = None
        for trail in self._follow(scope, hashes, hit=True):
            trail.uses += 1
            if known <= matched:
                missed = trail
            known += len(trail.marks)
            stops |= trail.stops
        return known, stops, missed

    def record(
        self,
        scope: str,
        hashes: Sequence[Hashable],
        *,
        prompt_blocks: int,
        new: int,
        stops: int = -1,
        calls_tool: bool = False,
    ) -> list[Trail]:
        """Notes that these blocks are cached, `new` of them for the first time. Returns their trails."""
        path = self._follow(scope, hashes, hit=False)
        if len(path) > LONGEST_PATH:
            path = [self._join(path, ())]
        known = path[-1].start + len(path[-1].marks) if path else 0
        fork = len(path)
        while fork and not path[fork - 1].shared:
            fork -= 1
        for trail in path[:fork]:
            trail.shared = True
            if calls_tool:
                trail.kind = _SHARED_CALLING + bisect_right(PACES, trail.pace)
            else:
                trail.kind = _SHARED + min(trail.uses.bit_length() // 2, USE_CLASSES - 1)
        if fork < len(path):
            path[fork:] = [self._join(path[fork:], hashes[known:])]
        elif known < len(hashes):
            path.append(self._file(Trail(scope, array("q", map(hash, hashes[known:])), start=known)))
        if fork < len(path):
            end = path[-1]
            end.prompt_end = prompt_blocks
            if calls_tool or (turns := end.uses.bit_length()) >= USE_CLASSES - 1:
                end.kind = (_CALLING if calls_tool else _SETTLED) + bisect_right(PACES, end.pace)
            else:
                size = min((new * self._block_size >> 9).bit_length() // 2, SIZE_CLASSES - 1)
                end.kind = SIZE_CLASSES * turns + size
        now = self.forecast.now
        for trail in reversed(path):
            trail.since = now
            trail.stops |= stops if stops < 0 else stops & (1 << trail.start + len(trail.marks)) - 1
            trail.slot = self.forecast.watch(trail.kind, len(trail.marks))
            self.memory.refresh(trail.key)
        self.memory.trim()
        return path

    def _follow(self, scope: str, hashes: Sequence[Hashable], *, hit: bool) -> list[Trail]:
        """The trails that spell the start of `hashes`, cut where it leaves them and no longer watched."""
        path = []
        at, total = 0, len(hashes)
        while at < total and (trail := self.memory.get(hash((scope, hash(hashes[at]))))) is not None:
            length = _common_length(trail.marks, hashes, at)
            if not length:
                break
            waited = None if trail.slot is None else self.forecast.end(trail.slot, length, hit=hit)
            if length < len(trail.marks):
                trail = self._split(trail, length)
            if hit and waited is not None:
                trail.pace += (math.log1p(waited) - trail.pace) * (LAST_PAUSE if trail.pace else 1)
            trail.slot = None
            path.append(trail)
            at += length
        return path

    def _split(self, rest: Trail, length: int) -> Trail:
        """The old object becomes the second half, since that is where its idle blocks stay."""
        self.memory.remove(rest.key)
        first = Trail(rest.scope, rest.marks[:length], start=rest.start)
        rest.marks, rest.start = rest.marks[length:], rest.start + length
        first.shared = rest.shared or rest.start < rest.prompt_end
        first.stops = rest.stops & (1 << rest.start) - 1
        first.uses, first.cause, first.prompt_end = rest.uses, rest.cause, rest.prompt_end
        first.pace, first.since = rest.pace, rest.since
        self._file(rest)
        return self._file(first)

    def _join(self, trails: list[Trail], more: Sequence[Hashable]) -> Trail:
        first = self.memory.remove(trails[0].key)
        for trail in trails[1:]:
            first.marks += self.memory.remove(trail.key).marks
            first.stops |= trail.stops
        first.marks.extend(map(hash, more))
        return self._file(first)

    def _file(self, trail: Trail) -> Trail:
        trail.key = hash((trail.scope, trail.marks[0]))
        trail.cost = TRAIL_COST + len(trail.marks)
        self.memory.put(trail.key, trail)
        return trail

    def _stop_watching(self, trail: Trail) -> None:
        if trail.slot is not None:
            self.forecast.end(trail.slot, len(trail.marks), hit=False)
        # A run may outlive its trail, and must not keep the fingerprints alive.
        trail.slot, trail.marks = None, trail.marks[:0]


def _common_length(marks: "array[int]", hashes: Sequence[Hashable], at: int) -> int:
    length = min(len(marks), len(hashes) - at)
    if marks[length - 1] == hash(hashes[at + length - 1]):
        return length
    return bisect_left(range(length), True, key=lambda i: marks[i] != hash(hashes[at + i]))
