"""The memory tier: which of its slots holds which block, for whom, and which slot goes next.

It is a second `Pool`, with accounts of its own, so budgets and Adaptive eviction work as on the device. What
a request leaves on the device is copied here at once, so an eviction from the device costs no copy. A slot is
listed as soon as its copy is ordered, since the workers keep copies in order.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence

from kvscope_runtime.cache.accounts import UNLIMITED, Account, Owner, Visit, set_bounds
from kvscope_runtime.cache.pool import Pool
from kvscope_runtime.cache.prompt import Key, Piece, PromptBlocks
from kvscope_runtime.cache.scoped import Kept, ScopedCache
from kvscope_runtime.contract.bundle import TierBudget
from kvscope_runtime.contract.engine import TierStats, TierUsage

NO_BOUNDS = TierBudget()


class Tier:
    def __init__(self, slots: int, cache: ScopedCache) -> None:
        self.size = slots
        self.accounts: dict[str, Account] = {}
        self.pool = Pool(range(slots), forecast=cache.history.forecast, forget=self._forget)
        self.stores: dict[int, int] = {}
        """By slot, the device's block that is still to be copied there."""
        self.holders: list[tuple[Owner, ...]] = [()] * slots
        """Those whose bytes may be in each slot, until a copy has replaced them. The last one owns it."""
        self.wipes: dict[int, tuple[Owner, ...]] = {}
        """Empty slots that are to be zeroed, unless their holders have changed by then."""
        self.cache = cache
        self._slots: dict[Key, int] = {}
        self._keys: list[Key | None] = [None] * slots
        self._reserved = 0

    def configure(self) -> None:
        """Follows the cache's policy."""
        rules = self.cache.policy.scopes
        self.pool.purge(lambda owner: not self.admits(owner))
        self.accounts = {scope: one for scope, one in self.accounts.items() if one.in_use}
        bounds = dict.fromkeys(self.accounts.values(), NO_BOUNDS)
        for scope, rule in rules.items():
            if rule.budget.max_tier != "Device":
                account = self.accounts.get(scope) or self.accounts.setdefault(scope, Account())
                account.max_idle, bounds[account] = rule.budget.max_idle, rule.budget.offload or NO_BOUNDS
        set_bounds(bounds, blocks=self.size, layout=self.cache.layout)
        self.pool.apply(self.accounts.values(), adaptive=self.cache.is_adaptive)

    def admits(self, owner: Owner) -> bool:
        """Unlike the device, not before a policy has listed its scope: that policy may forbid it."""
        cache = self.cache
        return not cache.is_retired(owner) and cache.policy.scopes[owner.scope].budget.max_tier != "Device"

    def visit(self, visit: Visit) -> Visit | None:
        """The same request, as this pool knows it; None if the tier is closed to it."""
        if not (visit.keeps and self.admits(visit.owner)):
            return None
        return Visit(visit.stamp, self.accounts[visit.stamp.scope], prompt_tokens=visit.prompt_tokens)

    def find(self, owner: Owner, key: Key) -> int | None:
        slot = self._slots.get(key)
        if slot is not None and self.holders[slot][-1] != owner:
            self.cache.owner_mismatches += 1
            return None
        return slot

    def room(self, account: Account) -> int:
        """The most slots that one prompt may have."""
        others = self.pool.protected - account.protected
        return min(account.limit - account.running, self.size - self._reserved - others)

    def store(
        self, visit: Visit, prompt: PromptBlocks, kept: Kept, sources: Mapping[Key, int]
    ) -> list[Piece]:
        """Keeps as much as fits, and returns that. `sources` are the device's blocks that hold its state."""
        account, slot_of = visit.account, self._slots.get
        stops = [reach for reach in kept.stops if reach % prompt.layout.block_size == 0]
        pieces = self.fit(prompt, stops, self.room(account), lambda key: key in sources or key in self._slots)
        found = [slot_of(key) for _, _, key in pieces]
        listed = [slot for slot in found if slot is not None]
        if any(self.holders[slot][-1] != visit.owner for slot in listed):
            return []
        self.pool.claim(listed)
        new = iter(self._take(visit, len(found) - len(listed)))
        slots = []
        for (_, _, key), slot in zip(pieces, found, strict=True):
            if slot is None:
                slot = next(new)
                self._slots[key], self._keys[slot], self.stores[slot] = slot, key, sources[key]
            slots.append(slot)
        below, end, whole = None, len(slots), prompt.layout.has_checkpoints
        for trail in reversed(kept.trails):
            begin = bisect_right(pieces, trail.start * prompt.layout.block_size, key=lambda piece: piece[0])
            if begin < end:
                part = slots[begin:end]
                below = self.pool.open_run(
                    visit, part, trail=trail, kind=trail.kind, whole=whole, below=below
                )
                end = begin
        self.pool.settle(account)
        return pieces

    @staticmethod
    def fit(prompt: PromptBlocks, stops: Sequence[int], room: int, has: Callable[[Key], bool]) -> list[Piece]:
        """The pieces of those stops that are whole and that there is room for. A mere chain may be cut."""
        if not prompt.layout.has_checkpoints:
            pieces = prompt.pieces(stops[-1:])
            return pieces[
                : next((at for at, each in enumerate(pieces) if at >= room or not has(each[2])), None)
            ]
        pieces = prompt.pieces(stops)
        if not all(has(key) for _, _, key in pieces):
            stops = [reach for reach in stops if all(has(key) for _, _, key in prompt.pieces([reach]))]
            pieces = prompt.pieces(stops)
        while len(pieces) > max(room, 0):
            pieces = prompt.pieces(stops := stops[:-1])
        return pieces

    def reserve(self, visit: Visit, count: int, *, beside: list[int]) -> list[int]:
        """Slots that are to be filled from disk. Those `beside` them, of the same prompt, are sheltered."""
        self.pool.claim(beside)
        slots = self._take(visit, count)
        self._reserved += count
        if beside:
            self.pool.park(visit, beside)
        return slots

    def fill(self, visit: Visit, slots: list[int], keys: Sequence[Key]) -> None:
        """Ends a reservation. Its first slots now hold `keys`, and are sheltered until `leave`."""
        self._reserved -= len(slots)
        filled, unused = [], slots[len(keys) :]
        admits = self.admits(visit.owner)
        for slot, key in zip(slots, keys, strict=False):
            self.holders[slot] = (visit.owner,)
            if admits and key not in self._slots:
                self._slots[key], self._keys[slot] = slot, key
                filled.append(slot)
            else:
                unused.append(slot)
        self.pool.give_back(visit.account, unused)
        if filled:
            self.pool.park(visit, filled)

    def leave(self, visit: Visit) -> None:
        if visit.parked is not None:
            self.pool.demote(visit.parked)

    def drop(self, visit: Visit, keys: Iterable[Key]) -> None:
        found = (self.find(visit.owner, key) for key in keys)
        self.pool.evict(visit.account, [slot for slot in found if slot is not None])

    def take_stores(self) -> dict[int, int]:
        """The caller has the workers copy them now."""
        stores, self.stores = self.stores, {}
        for slot in stores:
            self.holders[slot] = self.holders[slot][-1:]
        return stores

    def expire(self) -> None:
        for account in self.accounts.values():
            self.pool.expire(account)

    def mark(self, is_unwanted: Callable[[Owner], bool]) -> None:
        """Has the empty slots zeroed that may still hold such an owner's bytes."""
        holders = self.holders
        unwanted = {
            each for each in {holders[slot] for slot in self.pool.empty} if any(map(is_unwanted, each))
        }
        if unwanted:
            self.wipes |= {slot: holders[slot] for slot in self.pool.empty if holders[slot] in unwanted}

    def take_wipes(self, most: int) -> list[int]:
        slots: list[int] = []
        while self.wipes and len(slots) < most:
            slot, holders = self.wipes.popitem()
            if self.holders[slot] is holders:
                self.holders[slot] = ()
                slots.append(slot)
        return slots

    def stats(self) -> TierStats:
        width = self.cache.layout.width
        held = {scope: one for scope, one in self.accounts.items() if one.in_use}
        return TierStats(
            self.size // width,
            {scope: usage(one, one.idle + one.running, width) for scope, one in held.items()},
        )

    def _take(self, visit: Visit, count: int) -> list[int]:
        slots, holders, owner = self.pool.take(visit.account, count), self.holders, visit.owner
        self._forget(slots)
        for slot in slots:
            holders[slot] = (*(each for each in holders[slot] if each != owner), owner)
        return slots

    def _forget(self, slots: list[int]) -> None:
        for slot in slots:
            if (key := self._keys[slot]) is not None:
                del self._slots[key]
                self._keys[slot] = None
                self.stores.pop(slot, None)


def usage(account: Account, held: int, width: int) -> TierUsage:
    limit = None if account.limit == UNLIMITED else account.limit // width
    return TierUsage(-(-held // width), account.guaranteed // width, limit)
