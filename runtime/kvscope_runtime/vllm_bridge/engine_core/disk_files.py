"""The scheduler's hold on the disk tier's files. Each call that touches the disk runs on another thread."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from kvscope_runtime.cache.accounts import Account, Owner, set_bounds
from kvscope_runtime.cache.prompt import Key
from kvscope_runtime.cache.tier import NO_BOUNDS, Tier, usage
from kvscope_runtime.contract.engine import CachePolicy, TierStats, retired_names
from kvscope_runtime.offload import names, sealing
from kvscope_runtime.offload.backlog import Backlog
from kvscope_runtime.offload.orders import Parcel, Shipment
from kvscope_runtime.offload.shelves import Lease, Shelves, Terms
from kvscope_runtime.vllm_bridge.compat.tier_settings import DiskSettings

_UPKEEP = ""
"""Takes its turns as a scope does."""
_STEPS_FOR_ROOM = 50
"""An idle engine takes so many empty steps, of a millisecond each, while room is made for a prompt."""

logger = logging.getLogger(__name__)


class DiskFiles:
    def __init__(
        self,
        settings: DiskSettings,
        connector: Any,
        tier: Tier,
        *,
        keeper: Backlog,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`keeper` has one thread."""
        self.failures: Counter[str] = Counter()
        self.clock = clock
        self._ready: deque[tuple[Owner, str, list[tuple[Key, names.Seal, float]]]] = deque()
        """Blocks that have been given room, and are to be written."""
        block_bytes = connector.workers * sealing.size_on_disk(connector.row_bytes)
        self.shelves = Shelves(
            settings.folder,
            size=settings.size,
            block_bytes=block_bytes,
            workers=connector.workers,
            clock=clock,
        )
        self._tier = tier
        self._cache = tier.cache
        self._keeper = keeper
        self._shape = f"{[group.block_size for group in self._cache.layout.groups]} {connector.row_bytes}"
        self._policy = self._applied = CachePolicy({})
        self._accounts: dict[str, Account] = {}
        self._retiring: set[str] = set()
        self._upkeep: Future[None] | None = None
        self._making_room: Future[None] | None = None
        self._steps_left = 0
        self._has_warned = False

    def sealer(self, owner: Owner) -> names.Sealer | None:
        """None if the disk is closed to this owner."""
        rule = self._cache.policy.scopes[owner.scope] if self._tier.admits(owner) else None
        if rule is None or rule.budget.max_tier != "Disk" or not rule.disk_key:
            return None
        revision = owner.adapter_revision
        return names.Sealer(rule.disk_key, salt=owner.salt, adapter_revision=revision, shape=self._shape)

    def configure(self) -> None:
        before, policy = self._policy, self._cache.policy
        for scope, rule in before.scopes.items():
            self._retiring |= retired_names(policy, scope, rule.generation, "")
        self._retiring |= before.adapter_revisions - policy.adapter_revisions
        self._policy = policy
        self.tend(at_once=True)

    def tend(self, *, at_once: bool = False) -> None:
        """Nothing before the first policy, so the self-test leaves no trace."""
        if at_once or (self._upkeep is not None and self._upkeep.done()):
            self._upkeep = self._submit(_UPKEEP, self._tend) or self._upkeep

    def retiring(self) -> set[str]:
        """The names of what is retired, and may still have files."""
        if self._applied is self._policy and not self.shelves.doomed:
            self._retiring.clear()
        return self._retiring

    def keep(self, owner: Owner, keys: Sequence[Key]) -> None:
        def make_room() -> None:
            if self._applied is not self._policy:  # Scopes take turns, so this can overtake the upkeep.
                self._tend()
            seals = [seal_of(sealer, key) for key in keys]
            if lacking := self.shelves.keep(sealer.folder, [seal.name for seal in seals]):
                self._ready.append(
                    (owner, sealer.folder, [(keys[at], seals[at], used) for at, used in lacking])
                )

        if keys and (found := self.sealer(owner)):
            sealer = found
            self._making_room = self._submit(owner.scope, make_room)
            self._steps_left = _STEPS_FOR_ROOM

    @property
    def has_work(self) -> bool:
        is_coming = self._steps_left > 0 and self._making_room is not None and not self._making_room.done()
        return is_coming or bool(self._ready)

    def take_writes(self) -> list[Shipment]:
        """Call once in each step."""
        self._steps_left -= 1
        shipments = []
        while self._ready:
            owner, folder, files = self._ready.popleft()
            found = [(self._tier.find(owner, key), seal, used) for key, seal, used in files]
            if gone := [seal for slot, seal, _ in found if slot is None]:
                self.discard(owner.scope, folder, gone)
            parcels = [Parcel(slot, seal, used) for slot, seal, used in found if slot is not None]
            if parcels and self.sealer(owner):
                shipments.append(Shipment(owner.scope, str(self.shelves.folder / folder), parcels))
        return shipments

    def discard(self, scope: str, folder: str, seals: Sequence[names.Seal]) -> None:
        self._submit(scope, partial(self.shelves.discard, folder, [seal.name for seal in seals]))

    def clear(self, owner: Owner) -> None:
        """Removes the files of its whole scope for its adapter revision, since names tell no more apart."""
        if sealer := self.sealer(owner):
            self._submit(owner.scope, partial(self.shelves.clear, sealer.folder))

    def stats(self) -> TierStats:
        width, leases, accounts = self._cache.layout.width, self.shelves.terms.leases, self._accounts
        held = {leases[tag].scope: count for tag, count in dict(self.shelves.held).items() if tag in leases}
        scopes = {s: usage(accounts[s], count, width) for s, count in held.items() if count and s in accounts}
        return TierStats(self.shelves.blocks // width, scopes, dict(self.failures))

    def _tend(self) -> None:
        if (policy := self._policy) is self._applied:
            self.shelves.tend()
            return
        rules = {
            s: rule for s, rule in policy.scopes.items() if rule.budget.max_tier == "Disk" and rule.disk_key
        }
        accounts = {scope: Account() for scope in rules}
        bounds = {accounts[scope]: rule.budget.offload or NO_BOUNDS for scope, rule in rules.items()}
        set_bounds(bounds, blocks=self.shelves.blocks, layout=self._cache.layout)
        leases = {
            names.scope_tag(rule.disk_key): Lease(
                scope, rule.disk_key, accounts[scope].guaranteed, accounts[scope].limit, rule.budget.max_idle
            )
            for scope, rule in rules.items()
        }
        self._accounts = accounts
        self.shelves.apply(Terms(leases, policy.adapter_revisions))
        self._applied = policy
        self.shelves.tend()

    def _submit(self, scope: str, work: Callable[[], None]) -> Future[None] | None:
        return self._keeper.submit(scope, partial(self._guarded, work))

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except OSError as error:
            self.failures["unwritable"] += 1
            if not self._has_warned:
                self._has_warned = True
                logger.warning("The disk tier cannot use %s: %s", self.shelves.folder.parent, error.strerror)


def seal_of(sealer: names.Sealer, key: Key) -> names.Seal:
    return sealer.seal(cast(bytes, key[0]), key[1])
