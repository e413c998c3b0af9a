"""Who holds blocks: an `Account` for each scope, a `Visit` for each request, and idle `Run`s."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from kvscope_runtime.cache.history import Trail
from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.cache.ranking import RunQueues
from kvscope_runtime.contract.bundle import Amount, Budget
from kvscope_runtime.contract.engine import EvictionCause, QueueCause, Stamp

UNLIMITED = 1 << 62
GUESSES = 8
"""How many new openings in a row get checkpoints on a guess, while none has been used a second time."""


class Owner(NamedTuple):
    """Whose request wrote a block. A private hit needs every field to be equal."""

    salt: str
    scope: str
    generation: str
    adapter_revision: str

    def __repr__(self) -> str:
        return f"Owner(scope={self.scope!r})"


PUBLIC = Owner("", "public", "", "")
"""Compared by identity. No request's owner equals it, since every request has a salt."""


class Account:
    """A scope's budget and what it holds, in blocks."""

    __slots__ = (
        "active",
        "breached",
        "expires",
        "generation",
        "guaranteed",
        "guesses",
        "held_back",
        "idle",
        "limit",
        "max_concurrent",
        "max_idle",
        "max_queued",
        "max_wait",
        "protected",
        "refusable",
        "retired_generation",
        "running",
        "runs",
        "served",
        "spared",
        "unstarted",
        "weight",
        "worst_case",
    )

    def __init__(self) -> None:
        self.generation: str | None = None
        """None while no policy lists the scope."""
        self.retired_generation: str | None = None
        self.guaranteed = 0
        self.limit = UNLIMITED
        self.max_wait: float | None = None
        self.max_idle: float | None = None
        self.expires = 0
        """The tick before which none of its runs reaches `max_idle`."""
        self.weight = 1
        self.max_concurrent = UNLIMITED
        self.max_queued = UNLIMITED
        self.served = 0.0
        """Tokens computed for it while others waited, divided by its weight."""
        self.unstarted = 0
        """Its requests that have had no step yet."""
        self.refusable: dict[int, Visit] = {}
        """By ticket, oldest first: the first request of each call of which nothing has run."""
        self.protected = 0
        """Its idle blocks that the guarantee covers."""
        self.running = 0
        self.idle = 0
        self.breached = 0
        self.guesses = GUESSES
        self.runs: RunQueues[Run] | None = None
        """Its idle blocks. Only an account with a budget or `max_idle` needs them apart from everyone's."""
        self.spared: set[Run] = set()
        """Runs that would have been evicted but for the guarantee."""
        self.active: dict[Visit, None] = {}
        """Requests that vLLM may run, oldest first."""
        self.held_back: OrderedDict[Visit, None] = OrderedDict()
        self.worst_case = 0
        """What the active requests would hold if each ran to its `max_tokens`."""

    @property
    def surplus(self) -> int:
        return self.running + self.idle - self.guaranteed

    @property
    def excess(self) -> int:
        return self.running + self.idle - self.limit

    @property
    def in_use(self) -> bool:
        return bool(self.running or self.idle or self.active or self.held_back)


class Run:
    """The part of one prompt that went idle together and has one kind (see `history`)."""

    __slots__ = (
        "__weakref__",
        "account",
        "below",
        "blocks",
        "kind",
        "owner",
        "serial",
        "since",
        "trail",
        "whole",
    )

    def __init__(
        self,
        blocks: list[int],
        visit: "Visit",
        *,
        trail: "Trail | Visit | None",
        kind: int,
        serial: int,
        since: int,
    ) -> None:
        self.blocks = dict.fromkeys(blocks)
        """In the prompt's order, and evicted from the end: a block is useless without its parent."""
        self.whole = False
        """Whether it is evicted all at once, as a chain that ends in a checkpoint is."""
        self.account = visit.account
        self.owner = visit.owner
        self.trail = trail
        """Told why the run loses a block. Until a request ends, its visit stands in."""
        self.kind = kind
        self.serial = serial
        self.since = since
        self.below: Run | None = None
        """The run that continues this one's prompt."""

    def last_part(self) -> "Run":
        run = self
        while run.below is not None and run.below.blocks:
            run = run.below
        return run


class Visit:
    """One engine request, from its arrival to its end."""

    __slots__ = (
        "account",
        "calls_tool",
        "cause",
        "guessed",
        "held_for",
        "held_since",
        "hit_reach",
        "keeps",
        "known_tokens",
        "new_blocks",
        "owner",
        "parked",
        "prompt_tokens",
        "public_blocks",
        "stamp",
        "started",
        "stops",
        "ticket",
        "waited",
        "width",
        "worst_case",
    )

    def __init__(
        self, stamp: Stamp, account: Account, *, prompt_tokens: int, ticket: int = 0, width: int = 0
    ) -> None:
        self.stamp = stamp
        self.account = account
        self.prompt_tokens = prompt_tokens
        self.ticket = ticket
        """Shared by the engine requests of one HTTP request."""
        self.width = width
        """How many those are, on the first of them; 0 on the rest."""
        self.started = False
        self.owner = Owner(stamp.salt, stamp.scope, stamp.generation, stamp.adapter_revision)
        self.keeps = not (stamp.bypass or stamp.warms or stamp.generation == account.retired_generation)
        """Whether its blocks stay cached when it lets go of them."""
        self.public_blocks = 0
        """How many of its leading blocks are pinned as public."""
        self.new_blocks = 0
        """How many of its prompt's blocks the scope had not had before."""
        self.calls_tool = False
        """Whether its output does. Known at its end."""
        self.worst_case = 0
        self.held_since: float | None = None
        self.held_for: QueueCause = "limit"
        self.waited = 0.0
        # The rest is for `checkpoints`.
        self.stops: Sequence[int] = ()
        self.hit_reach = self.known_tokens = 0
        self.guessed = 0
        """What its start adds to its account's `guesses`."""
        self.parked: Run | None = None
        self.cause: EvictionCause | None = None
        """Why it lost a parked block."""


class Bounds(Protocol):
    @property
    def guaranteed(self) -> Amount | None: ...

    @property
    def limit(self) -> Amount | None: ...


def set_budgets(budgets: Mapping[Account, Budget], *, blocks: int, pinned: int, layout: Layout) -> float:
    for account, budget in budgets.items():
        account.max_wait = budget.max_wait
        account.max_idle = budget.max_idle
        account.weight = budget.weight
        account.max_concurrent = budget.max_concurrent or UNLIMITED
        account.max_queued = UNLIMITED if budget.max_queued is None else budget.max_queued
    return set_bounds(budgets, blocks=blocks, pinned=pinned, layout=layout)


def set_bounds(budgets: Mapping[Account, Bounds], *, blocks: int, pinned: int = 0, layout: Layout) -> float:
    """Turns them into blocks, and returns the factor by which guarantees had to shrink to fit."""

    def in_blocks(amount: Amount | None, default: int) -> int:
        if amount is None:
            return default
        if amount.tokens is not None:
            return -(-amount.tokens // layout.block_size) * layout.width
        # Rounded down, so that shares that add up to 100% fit. The margin undoes 0.29 * 100 < 29.
        return math.floor((amount.share or 0.0) * blocks + 1e-6)

    for account, budget in budgets.items():
        account.limit = in_blocks(budget.limit, UNLIMITED)
        account.guaranteed = min(in_blocks(budget.guaranteed, 0), account.limit)
    promised, room = sum(account.guaranteed for account in budgets), blocks - pinned
    if promised <= room:
        return 1.0
    for account in budgets:
        account.guaranteed = account.guaranteed * room // promised
    return room / promised
