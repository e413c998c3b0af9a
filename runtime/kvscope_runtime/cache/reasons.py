"""Why matching stopped, from the caller's own scope alone.

`evicted` and `diverged` come from the scope's history of salted hashes. A new generation or adapter revision
changes every hash, so those two reasons come from a second memory, of the places where this very caller's
earlier prompts stopped matching.
"""

from collections.abc import Sequence

from kvscope_runtime.cache.memory import Entry, Memory
from kvscope_runtime.contract.engine import Reason, Stamp


class _Sighting(Entry):
    __slots__ = ("adapter_revision", "generation")

    def __init__(self, stamp: Stamp) -> None:
        self.scope, self.cost = stamp.scope, 1
        self.generation, self.adapter_revision = stamp.generation, stamp.adapter_revision


class Sightings:
    def __init__(self, *, blocks: int, block_size: int) -> None:
        self._block_size = block_size
        self._memory: Memory[_Sighting] = Memory(min(max(blocks, 1 << 12), 1 << 16))

    def note(self, stamp: Stamp, tokens: Sequence[int], block: int) -> Reason | None:
        """Remembers that the caller sent this block. Says what has changed if it had sent it before."""
        start = block * self._block_size
        # The caller stays outside the hash, so that no choice of tokens can reach another caller's entry.
        key = (stamp.caller, hash((stamp.adapter, block, *tokens[start : start + self._block_size])))
        last = self._memory.get(key)
        changed: Reason | None = None
        if last is not None:
            if last.adapter_revision != stamp.adapter_revision:
                changed = "adapter-changed"
            elif last.generation != stamp.generation or last.scope != stamp.scope:
                changed = "rotated"
            else:
                self._memory.refresh(key)
                return None
        self._memory.put(key, _Sighting(stamp))
        self._memory.trim()
        return changed


def reason_for(
    *, matchable: int, matched: int, public: int, known: int, had: int, changed: Reason | None
) -> Reason:
    """All in blocks. The scope has had `known` of the prompt's cached, and a hit on `had` of them."""
    if matched >= matchable:
        return "complete"
    if changed is not None:
        return changed
    if had > matched:
        return "evicted"
    return "diverged" if known or matched > public else "cold"
