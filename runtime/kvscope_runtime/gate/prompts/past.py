"""A bounded memory of the outlines of requests that ran, and the ways to find the one that is like a new one.

Every key is mixed with the caller's salt, tenant and principal, so a caller finds only its own requests. When
the memory is full, the scope that holds the most forgets its oldest.
"""

from collections import deque
from collections.abc import Container
from typing import NamedTuple

from kvscope_runtime.gate.prompts.outline import SAMPLE, Outline, Sketch

CAPACITY = 1 << 18
"""In units of about 100 bytes."""
_WINDOW, _STRIDE = 64, 32
_MOST_GUESSES = 4


class Seen(NamedTuple):
    outline: Outline
    tokens: int
    request_id: str
    keys: list[int]

    @property
    def cost(self) -> int:
        return 12 + len(self.keys) + len(self.outline.messages) // 12


class _Shelf:
    __slots__ = ("by_key", "cost", "forgotten", "in_order")

    def __init__(self) -> None:
        self.by_key: dict[int, Seen] = {}
        self.in_order: deque[Seen] = deque()
        self.cost = self.forgotten = 0

    def forget_oldest(self) -> int:
        seen = self.in_order.popleft()
        for key in seen.keys:
            if self.by_key.get(key) is seen:
                del self.by_key[key]
        self.cost -= seen.cost
        self.forgotten += seen.cost
        if self.forgotten > self.cost:  # A dict keeps its room when it loses entries.
            self.by_key, self.forgotten = dict(self.by_key.items()), 0
        return seen.cost


class Past:
    def __init__(self, capacity: int = CAPACITY) -> None:
        self.cost = 0
        self._capacity = capacity
        self._shelves: dict[tuple[str, str], _Shelf] = {}

    def of(self, scope: str, epoch: str, who: int) -> "OwnPast":
        if (shelf := self._shelves.get((scope, epoch))) is None:
            shelf = self._shelves[scope, epoch] = _Shelf()
        return OwnPast(shelf, who)

    def add(self, own: "OwnPast", seen: Seen) -> None:
        own.shelf.by_key.update(dict.fromkeys(seen.keys, seen))
        own.shelf.in_order.append(seen)
        own.shelf.cost += (cost := seen.cost)
        self.cost += cost
        while self.cost > self._capacity:
            largest = max(self._shelves.values(), key=lambda shelf: shelf.cost)
            # Some at once, since finding the largest takes a look at every scope.
            enough = largest.cost - min(largest.cost // 4, 2048)
            while largest.in_order and largest.cost >= enough:
                self.cost -= largest.forget_oldest()

    def keep_only(self, epochs: Container[tuple[str, str]]) -> None:
        """Each with its scope."""
        self._shelves = {name: shelf for name, shelf in self._shelves.items() if name in epochs}
        self.cost = sum(shelf.cost for shelf in self._shelves.values())


class OwnPast:
    __slots__ = ("_who", "shelf")

    def __init__(self, shelf: _Shelf, who: int) -> None:
        self.shelf = shelf
        self._who = who

    def get(self, key: int) -> Seen | None:
        return self.shelf.by_key.get(self._who ^ key)

    def keys(self, sketch: Sketch) -> list[int]:
        """Those under which a request is to be found. A text's windows are needed only once."""
        now = sketch.outline
        keys = [now.head, opening(now)]
        if now.messages:
            keys += (_turn(now, len(now.messages)), now.messages[-1], now.start)
            if self.get(now.start) is None:
                keys += _windows(sketch.first_sample)
        if self.get(now.head) is None:
            keys += links(now)
            keys += _windows(sketch.system_sample)
        who = self._who
        return [who ^ key for key in keys]

    def conversation(self, now: Outline) -> Seen | None:
        """The request with which this one has the most messages in common, or else its first one's start."""
        messages, get = now.messages, self.get
        found: list[Seen] = []
        for count in range(len(messages), 0, -1):
            if continued := get(_turn(now, count)):
                found.insert(0, continued)  # First, and so it wins a tie.
                break
            if len(found) < _MOST_GUESSES and (ended_here := get(messages[count - 1])):
                found.append(ended_here)
        alike = get(now.start) if messages and now.start else None
        if not found:
            return alike
        own = set(messages)

        def common(seen: Seen) -> int:
            return len(own.intersection(seen.outline.messages))

        # Many conversations have a turn such as "Go on". One that was cut short begins inside its past.
        found = [
            s for s in found if messages[0] in s.outline.messages or 2 * common(s) >= len(s.outline.messages)
        ]
        return max((*found, *filter(None, [alike])), key=common, default=None)

    def resembling(self, sample: str) -> Seen | None:
        """A request with a text that has a stretch of this one's near its start, at whatever offset."""
        by_key, who = self.shelf.by_key, self._who
        last = min(len(sample) - _WINDOW, SAMPLE // 2 + _STRIDE)
        for at in range(last, max(last - _STRIDE, -1), -1):
            if seen := by_key.get(who ^ hash(sample[at : at + _WINDOW])):
                return seen
        return None


def opening(outline: Outline) -> int:
    """What a prompt begins with: its head, and without a system prompt, the start of its first message."""
    return outline.head if outline.system else hash((outline.head, outline.start))


def links(outline: Outline) -> list[int]:
    """What two different heads may have in common, the most telling first."""
    system, tools = outline.system, outline.tools
    of_system = [~system.trimmed, ~system.start, ~system.end] if system else []
    return [*of_system, tools.content] if tools else of_system


def _turn(outline: Outline, count: int) -> int:
    return hash((outline.head, outline.messages[0], count, outline.messages[count - 1]))


def _windows(sample: str) -> list[int]:
    return [hash(sample[at : at + _WINDOW]) for at in range(0, len(sample) - _WINDOW + 1, _STRIDE)]
