"""Chooses the data-parallel rank, and so the pool, that serves a call.

A conversation's *home* is a keyed hash, so no client can aim at a rank, and a router's own hash of the same
conversation says nothing of it. The key outlives epochs and adapter revisions: the rank that saw the last
turn is the only one that can say `rotated` or `adapter-changed`.

A call leaves its home only for the load of callers with its own salt, who could read its cache anyway.
"""

from collections import Counter

from kvscope_runtime.gate.access import salts
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.access.policy import Grant

CROWD = 32
"""Fewer engine requests than this never crowd a rank, unless it has fewer seats."""


class Ranks:
    def __init__(self, count: int, *, seats: int) -> None:
        """`seats` is how many requests one rank runs at once."""
        self._count = count
        self._crowd = min(CROWD, seats)
        self._open: dict[str, Counter[int]] = {}
        """By salt: the engine requests that it has on each rank."""

    def place(self, call: Call, grant: Grant, conversation: str, *, client_salt: str) -> None:
        """All of a call goes to one rank, so that a budget refuses it whole or not at all."""
        stamp, caller = call.stamp, grant.caller
        assert stamp is not None
        principal = (caller.authority, caller.principal) if grant.scope.kind == "Principal" else None
        # What leaves nothing in the cache has a random salt, and may as well be spread.
        key = (stamp.salt,) if stamp.bypass else (stamp.scope, principal, client_salt, conversation)
        home = int(salts.derive(grant.policy.bundle.key_salt, "rank", *key), 16) % self._count
        load = self._open.setdefault(stamp.salt, Counter())
        total = load.total()
        order = ((home + step) % self._count for step in range(self._count))
        rank = next(rank for rank in order if not self._is_crowded(load[rank], total))
        call.rank, call.spilled = rank, rank != home
        load[rank] += max(call.width, 1)

    def leave(self, call: Call) -> None:
        if call.rank is not None and call.stamp is not None:
            load = self._open[call.stamp.salt]
            load[call.rank] -= max(call.width, 1)
            if not load.total():
                del self._open[call.stamp.salt]

    def _is_crowded(self, load: int, total: int) -> bool:
        """Over twice the mean of the others, which hashing alone all but never gives, and never all ranks."""
        return load >= self._crowd and load * (self._count - 1) > 2 * (total - load)
