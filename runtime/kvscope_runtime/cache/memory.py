"""A bounded memory that scopes share, in which a flood cannot wipe a quiet scope's entries.

What is forgotten depends on how much the scopes send and never on what they send: every key includes its
scope or caller.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar


class Entry:
    __slots__ = ("cost", "scope")

    scope: str
    cost: int


E = TypeVar("E", bound=Entry)


class Memory(Generic[E]):
    """Forgets the least recently put entry, but spares a scope that holds under half of an equal share."""

    def __init__(self, capacity: int, on_forget: Callable[[E], None] | None = None) -> None:
        self.capacity = capacity
        self.used = 0
        self._entries: OrderedDict[Hashable, E] = OrderedDict()
        self._used_by: dict[str, int] = {}
        self._on_forget = on_forget
        self.get = self._entries.get
        self.refresh = self._entries.move_to_end

    def put(self, key: Hashable, entry: E) -> None:
        """Call `trim` when done. An entry's cost must not change while it is held."""
        if key in self._entries:
            self._forget(key)
        self._entries[key] = entry
        self.used += entry.cost
        self._used_by[entry.scope] = self._used_by.get(entry.scope, 0) + entry.cost

    def remove(self, key: Hashable) -> E:
        entry = self._entries.pop(key)
        self.used -= entry.cost
        if left := self._used_by[entry.scope] - entry.cost:
            self._used_by[entry.scope] = left
        else:
            del self._used_by[entry.scope]
        return entry

    def trim(self) -> None:
        while self.used > self.capacity:
            key = next(iter(self._entries))
            if 2 * self._used_by[self._entries[key].scope] * len(self._used_by) <= self.capacity:
                self._entries.move_to_end(key)
            else:
                self._forget(key)

    def _forget(self, key: Hashable) -> None:
        entry = self.remove(key)
        if self._on_forget is not None:
            self._on_forget(entry)
