"""What the gate and the scheduler tell each other. They run in two processes of one pod."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from kvscope_runtime.contract.bundle import Budget, Eviction
from kvscope_runtime.contract.engine_releases import REMEDY

SELF_TEST = "self-test/"
"""Starts the names of the self-test's scopes, which no bundle can have."""

Reason = Literal[
    "complete", "cold", "diverged", "evicted", "expired", "rotated", "adapter-changed", "bypassed"
]
EvictionCause = Literal["pressure", "limit", "breach"]
QueueCause = Literal["engine-full", "limit", "max-concurrent"]
QueueRefusal = Literal["max-wait", "max-queued"]


@dataclass(frozen=True, slots=True)
class Stamp:
    """Who a request is from. The scheduler neither reads nor fills the cache for one without a stamp."""

    salt: str = field(repr=False)
    """The final `cache_salt`. Only requests with the same salt may reuse each other's private blocks."""
    scope: str
    """The key in `Bundle.scopes`: the account that is charged."""
    generation: str
    """The scope's epoch and rotation period. Blocks of any other generation of the scope are retired."""
    caller: str = field(repr=False)
    """An opaque name for tenant, principal (in `Principal` scope) and client salt, which outlives epochs.

    `rotated` and `adapter-changed` come from this caller's own past, or a group's new member would learn
    what the old group had sent.
    """
    adapter: str = ""
    """The Adapter's uid; empty for the base model."""
    adapter_revision: str = ""
    bypass: bool = False
    """Neither read nor leave anything in the cache."""
    warms: str = ""
    """Set only on the runtime's own request that computes the public prefix with this key."""
    from_tier: str = ""
    """`memory` or `disk`: the scope's idle copies of this prompt in nearer tiers are dropped first."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """What the cache did for one engine request, known by its first output."""

    prompt_tokens: int
    matched_tokens: int
    """Public ones included."""
    public_tokens: int
    reason: Reason
    diverged_at_block: int | None = None
    eviction_cause: EvictionCause | None = None
    evicted_tokens: int = 0
    """Tokens that this scope had cached, lost, and now asks for again."""
    prefill_seconds: float = 0.0
    budget_wait_seconds: float = 0.0
    queued_seconds: float = 0.0
    """From its arrival at the scheduler to its first step, the wait for its budget included."""
    queued_for: QueueCause | None = None
    """What most of that time was spent on."""
    refused: QueueRefusal | None = None
    """The bound of its budget for which it was not run."""
    memory_tokens: int = 0
    disk_tokens: int = 0
    """These two are the matched tokens that the device alone, and then memory too, would have missed."""


@dataclass(frozen=True, slots=True)
class ScopeRule:
    generation: str
    budget: Budget
    disk_key: str = field(default="", repr=False)
    """Of this generation; empty on a pod without a disk tier."""


@dataclass(frozen=True, slots=True)
class PublicTokens:
    """A public prefix as the model's template renders it, for the base model or one adapter revision."""

    key: str
    """A digest of the tokens and the adapter revision, never the prefix's name."""
    tokens: tuple[int, ...] = field(repr=False)
    adapter_revision: str = ""


@dataclass(frozen=True, slots=True)
class CachePolicy:
    """The whole policy. What it no longer lists (a scope, a generation, a revision, a prefix) is purged."""

    scopes: dict[str, ScopeRule]
    adapter_revisions: frozenset[str] = frozenset()
    public: tuple[PublicTokens, ...] = ()
    public_share: float = 0.25
    eviction: Eviction = "LRU"


UNPINNED = "unpinned"
"""Names the blocks of public prefixes that are no longer listed, beside those of `retired_names`."""


def retired_names(policy: CachePolicy, scope: str, generation: str, adapter_revision: str) -> set[str]:
    """For such state, what the policy no longer lists: its scope's generation, its revision, or neither."""
    rule = policy.scopes.get(scope)
    names = set() if rule and rule.generation == generation else {f"{scope}@{generation}"}
    if adapter_revision and adapter_revision not in policy.adapter_revisions:
        names.add(adapter_revision)
    return names


@dataclass(frozen=True, slots=True)
class ScopeUsage:
    """In blocks, but for the requests that its budget holds back (`waiting`) or a full engine (`queued`)."""

    running: int
    idle: int
    guaranteed: int
    limit: int | None
    waiting: int
    breached: int
    """Guaranteed blocks lost to running requests since the pod started."""
    queued: int = 0


@dataclass(frozen=True, slots=True)
class TierUsage:
    """In blocks."""

    held: int
    guaranteed: int
    limit: int | None


@dataclass(frozen=True, slots=True)
class TierStats:
    blocks: int
    scopes: dict[str, TierUsage]
    """Only those that hold something."""
    failures: dict[str, int] = field(default_factory=dict)
    """Since the pod started, by `DISK_FAILURES`."""


DISK_FAILURES = ("missing", "invalid", "slow", "unreadable", "unwritable")


@dataclass(frozen=True, slots=True)
class MissingHook:
    """A hook into vLLM that does not fit, or that did not fire in the self-test."""

    name: str
    promise: str
    features: tuple[str, ...]
    """Those that go off. Empty if isolation needs the hook."""
    problem: str

    def __str__(self) -> str:
        return f"the hook `{self.name}`, by which {self.promise}, is missing: {self.problem}"


def features_lost(hooks: Iterable[MissingHook]) -> dict[str, str]:
    return {feature: f"In this vLLM {hook}. {REMEDY}" for hook in hooks for feature in hook.features}


@dataclass(frozen=True, slots=True)
class CacheStats:
    """A block here is `block_size` tokens in every layer, which may take several of vLLM's."""

    blocks: int
    block_size: int
    scopes: dict[str, ScopeUsage]
    """Only those that hold, await or have lost something."""
    public_blocks: int
    public: dict[str, Literal["cold", "pinned", "too-large", "too-short"]]
    """By `PublicTokens.key`."""
    guarantee_scale: float
    owner_mismatches: int
    disabled: dict[str, str]
    overflows: dict[str, int] = field(default_factory=dict)
    """By adapter revision: the requests that were ended for numbers out of range."""
    most_tokens: int | None = None
    """What the pool holds of the longest prompts, if some layers keep only checkpoints."""
    ranks: "tuple[CacheStats, ...]" = ()
    """Each rank's own, where these figures are those of several. See `gate.sync.rank_stats`."""
    tool_calls: int = 0
    """The requests in whose output the scheduler saw one."""
    tiers: dict[str, TierStats] = field(default_factory=dict)
    """`memory` and `disk`, where the engine has them."""
