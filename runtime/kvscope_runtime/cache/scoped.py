"""The cache as an engine sees it. For each request the engine makes a `Visit`, and calls:

    owns      on the blocks that a lookup found
    explain   when it first runs
    take      for new blocks, and `pool.claim` for idle ones that it hit
    release   when it lets go of its blocks; `checkpoints` has its own for any layout but plain full attention

What `release` keeps may then be stored in a `tier`, and brought back before a later lookup.

The engine keeps the table from hashes to blocks, and the reference counts.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from kvscope_runtime.cache.accounts import GUESSES, PUBLIC, UNLIMITED, Account, Owner, Visit, set_budgets
from kvscope_runtime.cache.forecast import TICKS_PER_SECOND
from kvscope_runtime.cache.history import History, Trail
from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.cache.pool import Pool
from kvscope_runtime.cache.public import Node, PublicPrefixes
from kvscope_runtime.cache.reasons import Sightings, reason_for
from kvscope_runtime.contract.bundle import Budget
from kvscope_runtime.contract.engine import (
    CachePolicy,
    CacheStats,
    EvictionCause,
    Reason,
    ScopeUsage,
    retired_names,
)
from kvscope_runtime.contract.features import ADAPTIVE_EVICTION, PUBLIC_PREFIXES, without

_NO_BUDGET = Budget()


class Finding(NamedTuple):
    """The fields of an `Outcome` that are known when a request first runs."""

    prompt_tokens: int
    matched_tokens: int
    public_tokens: int
    reason: Reason
    diverged_at_block: int | None = None
    eviction_cause: EvictionCause | None = None
    evicted_tokens: int = 0


class Kept(NamedTuple):
    """What a request has left in the cache, and so may go to a tier."""

    trails: list[Trail]
    stops: list[int]


class ScopedCache:
    def __init__(
        self,
        blocks: range,
        *,
        layout: Layout,
        forget: Callable[[list[int]], None],
        clock: Callable[[], float],
        longest_request: int = 0,
        disabled: Mapping[str, str] | None = None,
    ) -> None:
        """`forget` drops the hashes of blocks. Room for `longest_request` tokens is never pinned away."""
        self.blocks = len(blocks)
        self.layout = layout
        self.block_size = block_size = layout.block_size
        self.disabled = dict(disabled or {})
        self.accounts: dict[str, Account] = {}
        self.owners: list[Owner | None] = [None] * blocks.stop
        self.history = History(blocks=self.blocks, block_size=block_size, clock=clock)
        self.pool = Pool(blocks, forecast=self.history.forecast, forget=forget)
        self.public = PublicPrefixes(layout)
        self.owner_mismatches = 0
        self._forget = forget
        self._longest_request = longest_request
        longest_kept = sum(map(len, layout.to_keep([longest_request]))) or 1
        self._most_tokens = self.blocks * longest_request // longest_kept if layout.has_checkpoints else 0
        self._sightings = Sightings(blocks=self.blocks, block_size=block_size)
        self.policy = CachePolicy(scopes={})
        self._guarantee_scale = 1.0

    def configure(self, policy: CachePolicy) -> list[int]:
        """Purges what the policy no longer lists and applies the rest. Returns the public blocks to unpin."""
        self.policy = policy
        self.pool.purge(self.is_retired)
        room = min(
            int(policy.public_share * self.blocks), self.blocks - self.layout.to_run(self._longest_request)
        )
        unpin = self.public.configure(() if PUBLIC_PREFIXES in self.disabled else policy.public, room=room)
        self._update_accounts()
        self.pool.apply(self.accounts.values(), adaptive=self.is_adaptive)
        return unpin

    @property
    def is_adaptive(self) -> bool:
        return self.policy.eviction == "Adaptive" and ADAPTIVE_EVICTION not in self.disabled

    def is_retired(self, owner: Owner) -> bool:
        return bool(retired_names(self.policy, owner.scope, owner.generation, owner.adapter_revision))

    def account(self, scope: str) -> Account:
        """A stamp may overtake the policy that lists it, so an unlisted scope is cached until the next."""
        account = self.accounts.get(scope)
        if account is None:
            account = self.accounts[scope] = Account()
        return account

    def owns(self, visit: Visit, hit: Sequence[list[int]], public: Sequence[Node]) -> bool:
        """Whether a hit is the pinned blocks that the prompt starts with, and then the caller's own.

        `hit` has a table for each group, with block 0 where the group needs none.
        """
        owners = self.owners
        for number, (group, blocks) in enumerate(zip(self.layout.groups, hit, strict=True)):
            edge = len(public) * (per := self.block_size // group.block_size)
            for index, block in enumerate(blocks[:edge]):
                if block and public[index // per].slots.get((number, index)) != block:
                    return False
            found = [owners[block] for block in blocks[edge:] if block]
            if found.count(visit.owner) != len(found):
                return False
        return True

    def explain(
        self,
        visit: Visit,
        *,
        tokens: Sequence[int],
        hashes: Sequence[Hashable],
        matched_tokens: int,
        reads: bool = True,
    ) -> Finding:
        """`reads` is whether it was looked up."""
        stamp, size, prompt_tokens = visit.stamp, self.block_size, visit.prompt_tokens
        matched, recomputed = matched_tokens // size, self.layout.recomputed // size
        # The last token is always computed, since it gives the first output.
        matchable = min((prompt_tokens - 1) // size, len(hashes)) - recomputed
        public = min(visit.public_blocks, matched)
        if stamp.bypass or stamp.warms or not reads:
            return Finding(prompt_tokens, matched_tokens, public * size, "bypassed")
        known, stops, missed = self.history.recall(stamp.scope, hashes, matched=matched)
        visit.new_blocks = len(hashes) - known
        visit.account.guesses = min(visit.account.guesses + visit.guessed, GUESSES)
        had = (stops & (1 << min(known, matchable + recomputed)) - 1).bit_length() - recomputed
        known = max(known - recomputed, 0)
        changed = self._sightings.note(stamp, tokens, matched) if matched < matchable else None
        if matched > public:
            self._sightings.note(stamp, tokens, public)
        reason = reason_for(
            matchable=matchable, matched=matched, public=public, known=known, had=had, changed=changed
        )
        if reason == "evicted" and missed is not None:
            max_idle, idle = visit.account.max_idle, self.history.forecast.now - missed.since
            if max_idle is not None and idle >= int(max_idle * TICKS_PER_SECOND):
                return Finding(prompt_tokens, matched_tokens, public * size, "expired")
            lost = (had - matched) * size
            return Finding(prompt_tokens, matched_tokens, public * size, reason, None, missed.cause, lost)
        diverged_at = max(matched, min(known, matchable)) if reason == "diverged" else None
        return Finding(prompt_tokens, matched_tokens, public * size, reason, diverged_at)

    def take(self, visit: Visit, count: int) -> list[int]:
        blocks, owners, owner = self.pool.take(visit.account, count), self.owners, visit.owner
        for block in blocks:
            owners[block] = owner
        return blocks

    def release(
        self, visit: Visit, *, hashes: Sequence[Hashable], idle: list[int], empty: list[int]
    ) -> Kept | None:
        """`hashes` are of the request's cached blocks. Of the blocks that nobody else uses, `idle` are the
        cached ones, in the prompt's order, and `empty` the rest.
        """
        self.pool.give_back(visit.account, empty)
        if idle and self.owners[idle[0]] is PUBLIC:
            unpinned = [block for block in idle if self.owners[block] is PUBLIC]
            idle = idle[len(unpinned) :]
            self.release_public(unpinned)
        # A prompt that ends with a public block recomputes that block. Its copy is of no use to anyone.
        useless = max(visit.public_blocks - (len(hashes) - len(idle)), 0) if visit.keeps else len(idle)
        if useless:
            self.pool.discard(visit.account, idle[:useless])
            idle = idle[useless:]
        if not (visit.keeps and hashes):
            return None
        trails = self.remember(visit, hashes)
        self.pool.keep(visit, idle, start=len(hashes) - len(idle), trails=trails)
        return Kept(trails, [len(hashes) * self.block_size])

    def remember(self, visit: Visit, hashes: Sequence[Hashable], *, stops: int = -1) -> list[Trail]:
        return self.history.record(
            visit.stamp.scope,
            hashes,
            prompt_blocks=visit.prompt_tokens // self.block_size,
            new=visit.new_blocks,
            stops=stops,
            calls_tool=visit.calls_tool,
        )

    def pin(self, visit: Visit, blocks: list[int]) -> None:
        """Makes running blocks of a warming request public, once they are in their nodes."""
        for block in blocks:
            self.owners[block] = PUBLIC
        visit.account.running -= len(blocks)
        self.public.review()

    def release_public(self, blocks: list[int]) -> None:
        """Blocks that are no longer pinned, and that the last request has let go of."""
        self._forget(blocks)
        self.pool.empty += blocks

    def stats(self) -> CacheStats:
        width = self.layout.width
        return CacheStats(
            blocks=self.blocks // width,
            block_size=self.block_size,
            scopes={
                scope: ScopeUsage(
                    running=-(-account.running // width),
                    idle=-(-account.idle // width),
                    guaranteed=account.guaranteed // width,
                    limit=None if account.limit == UNLIMITED else account.limit // width,
                    waiting=len(account.held_back),
                    breached=-(-account.breached // width),
                    queued=sum(not visit.started for visit in account.active),
                )
                for scope, account in self.accounts.items()
                if scope and (account.in_use or account.breached)
            },
            public_blocks=-(-len(self.public.pinned()) // width),
            public=self.public.states(),
            guarantee_scale=self._guarantee_scale,
            owner_mismatches=self.owner_mismatches,
            disabled=self.disabled,
            most_tokens=self._most_tokens or None,
        )

    def _update_accounts(self) -> None:
        rules = self.policy.scopes
        # An account outlives its scope while requests run, so that their blocks are returned to it.
        self.accounts = {scope: one for scope, one in self.accounts.items() if scope in rules or one.in_use}
        for scope in rules:
            self.account(scope)
        budgets = {}
        for scope, account in self.accounts.items():
            rule = rules.get(scope)
            generation = rule.generation if rule else None
            if generation != account.generation:
                account.retired_generation, account.generation = account.generation, generation
            budget = rule.budget if rule else _NO_BUDGET
            budgets[account] = without(budget, self.disabled) if self.disabled else budget
            for visit in (*account.active, *account.held_back):
                visit.keeps = not (visit.stamp.bypass or visit.stamp.warms or self.is_retired(visit.owner))
        self._guarantee_scale = set_budgets(
            budgets, blocks=self.blocks, pinned=self.public.planned, layout=self.layout
        )
