"""The SharingPolicy kind."""

from typing import Annotated

from pydantic import Field

from kvscope.api.base import ApiModel, Duration, Name, NotNull, Period, Rule, count_or
from kvscope.api.common import Column, Enforcement, Erasure, Reference, Resource, Status
from kvscope.api.selector import Selector, keeps_labels
from kvscope_runtime.contract.bundle import ScopeKind, TierName

Amount = Annotated[
    int | Annotated[str, Field(max_length=12)],
    count_or(
        r"[0-9]{1,10}|(100|[0-9]{1,2}(\.[0-9]{1,4})?)%",
        "must be a share from 0% to 100%, or a number of tokens",
    ),
]


def is_share(amount: int | str) -> bool:
    return str(amount).endswith("%")


def magnitude(amount: int | str) -> float:
    return float(str(amount).removesuffix("%"))


def _cel_magnitude(field: str) -> str:
    return f"double(string({field}).replace('%', ''))"


_WITHIN_LIMIT = Rule(
    "!has(self.guaranteed) || !has(self.limit) || "
    "string(self.guaranteed).endsWith('%') != string(self.limit).endsWith('%') || "
    f"{_cel_magnitude('self.guaranteed')} <= {_cel_magnitude('self.limit')}",
    lambda b: (
        b.guaranteed is None
        or b.limit is None
        or is_share(b.guaranteed) != is_share(b.limit)
        or magnitude(b.guaranteed) <= magnitude(b.limit)
    ),
    "guaranteed must not exceed limit",
)


def _above_zero(remedy: str) -> Rule:
    return Rule(f"{_cel_magnitude('self')} > 0.0", magnitude, f"must be above zero; {remedy}")


class OffloadBudget(ApiModel):
    guaranteed: Amount | None = None
    """What is never evicted from a tier for another's state: a share of each tier, or tokens."""
    limit: Annotated[Amount, _above_zero("to stay on the device, set retention.maxTier")] | None = None
    """The most that it holds in each tier."""


class Budget(ApiModel):
    guaranteed: Amount | None = None
    """What is never evicted for another's idle blocks: a share of the pool (`25%`) or tokens (`8192`)."""
    limit: Annotated[Amount, _above_zero("to turn reuse off, set scope: None")] | None = None
    """The cap on running and idle blocks together. At it, requests wait, though one always runs."""
    max_wait: Duration | None = None
    """How long a request waits at `limit` or `maxConcurrent` before it gets 429; without end by default."""
    weight: int | None = Field(None, ge=1, le=1000)
    """Its share of a full engine beside other waiting scopes, in tokens computed; 1 by default."""
    max_concurrent: int | None = Field(None, ge=1, le=1_000_000)
    """The requests that may run at once on each pod or rank, counting each prompt and choice. Others wait."""
    max_queued: int | None = Field(None, ge=0, le=1_000_000)
    """The requests that may wait, for any reason, counting each prompt and choice. Further ones get 429."""
    offload: Annotated[OffloadBudget, _WITHIN_LIMIT] | None = None
    """Its part of the memory tier, and of the disk tier."""


class Retention(ApiModel):
    max_idle: Period | None = None
    """State that no request has used for this long is erased, in every tier."""
    max_tier: TierName = "Disk"
    """The farthest that state may go."""


_WAITS_AT_LIMIT = Rule(
    "!has(self.maxWait) || has(self.limit) || has(self.maxConcurrent)",
    lambda b: b.max_wait is None or b.limit is not None or b.max_concurrent is not None,
    "maxWait needs a limit or maxConcurrent to wait at",
)


class SharingPolicySpec(ApiModel):
    cache_namespace_ref: Reference
    """The CacheNamespace to which this policy admits Tenants."""
    tenants: tuple[Name, ...] = Field((), max_length=10000)
    """Tenants by name, besides those that `tenantSelector` selects."""
    tenant_selector: Annotated[Selector | None, NotNull] = None
    """Tenants by label; `{}` selects all."""
    scope: ScopeKind = "Tenant"
    """Who reuses whose state: each Tenant alone, the Group together, each Principal alone, or None."""
    budget: Annotated[Budget, _WITHIN_LIMIT, _WAITS_AT_LIMIT] | None = None
    """Applies on each pod to each Tenant, or to a Group as one."""
    retention: Retention = Retention()
    """How long and where each scope's state may be kept."""
    rotate_every: Period | None = None
    """Retire each scope's state this often, also while the operator is down."""
    priority: int = Field(0, ge=-1_000_000, le=1_000_000)
    """The highest wins a Tenant. On a tie the narrowest scope applies, and Tenant at the widest."""


_SELECTS = Rule(
    "has(self.tenantSelector) || (has(self.tenants) && size(self.tenants) > 0)",
    lambda s: s.tenant_selector is not None or s.tenants,
    "set tenants or tenantSelector; tenantSelector: {} selects every Tenant",
)


class Conflict(ApiModel):
    tenant: str
    """The Tenant over which policies tie."""
    policies: tuple[str, ...]
    """The policies that tie."""
    scope: str
    """The scope that applies."""


class SharingPolicyStatus(Status):
    members: int = 0
    """The Tenants that this policy governs."""
    epoch: str | None = None
    """Changes with each rotate request, and with each change of a Group's members."""
    conflicts: tuple[Conflict, ...] = ()
    """Ties with other policies; the first 20."""
    last_handled_rotate: str | None = None
    """The `kvscope.dev/rotate` annotation that was last acted on."""
    enforced: Enforcement | None = None
    """Present once every Ready pod enforces this policy with its present members."""
    erasure: Erasure | None = None
    """Whether the state that the last rotate request retired is overwritten."""


class SharingPolicy(Resource):
    """Admits Tenants to a CacheNamespace, and says who may reuse whose state and how much they may hold."""

    plural = "sharingpolicies"
    short_name = "kvsp"
    columns = (
        Column("Cache", ".spec.cacheNamespaceRef.name"),
        Column("Scope", ".spec.scope"),
        Column("Members", ".status.members", "integer"),
        Column("Epoch", ".status.epoch"),
        Column("Priority", ".spec.priority", "integer", wide=True),
    )

    spec: Annotated[SharingPolicySpec, _SELECTS, keeps_labels()]
    """Who is admitted, and on what terms."""
    status: SharingPolicyStatus = SharingPolicyStatus()
    """What is in force."""
