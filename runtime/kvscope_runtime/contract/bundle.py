"""The bundle: the policy that the operator gives to the pods of one version."""

import base64
import hmac
from typing import Annotated, Any, Literal

from pydantic import Field

from kvscope_runtime.contract import features
from kvscope_runtime.contract.encoding import Document
from kvscope_runtime.contract.features import Needs
from kvscope_runtime.contract.files import File

ScopeKind = Literal["Tenant", "Group", "Principal", "None"]
Eviction = Literal["LRU", "Adaptive"]
TierName = Literal["Device", "Memory", "Disk"]


def key_digest(key: bytes, *, salt: str) -> str:
    """How an API key appears in a bundle: 128 bits, so that thousands fit in a Secret."""
    return base64.urlsafe_b64encode(hmac.digest(salt.encode(), key, "sha256")[:16]).decode().rstrip("=")


class Amount(Document):
    """A share of the pool (0 to 1) or a number of tokens; exactly one is set."""

    share: float | None = None
    tokens: int | None = None


class TierBudget(Document):
    guaranteed: Amount | None = None
    limit: Amount | None = None


class Budget(Document):
    """What a scope may hold and do, and for how long."""

    guaranteed: Annotated[Amount | None, Needs(features.BUDGETS)] = None
    limit: Annotated[Amount | None, Needs(features.BUDGETS)] = None
    max_wait: Annotated[float | None, Needs(features.BUDGETS)] = None
    weight: Annotated[int, Needs(features.FAIR_QUEUE)] = 1
    max_concurrent: Annotated[int | None, Needs(features.FAIR_QUEUE)] = None
    max_queued: Annotated[int | None, Needs(features.FAIR_QUEUE)] = None
    offload: TierBudget | None = None
    """This and `max_tier` need no feature: a pod has no tier unless it has `features.TIERS`."""
    max_tier: TierName = "Disk"
    max_idle: Annotated[float | None, Needs(features.EXPIRY)] = None


class Scope(Document):
    """One tenant or one group: the holder of a secret, and the account that a budget applies to."""

    kind: ScopeKind
    policy: str
    epoch: str
    """Random, and new whenever `secret` is. An epoch that has left the bundle never returns."""
    basis: str = ""
    """The operator's note of what `epoch` was drawn for."""
    secret: str = Field(repr=False)
    rotate_every: float | None = None
    budget: Budget = Budget()


class TokenRule(Document):
    """Accepts a JWT signed by `key_set`, and by no other tenant's keys. The principal is its subject."""

    issuer: str
    audience: str
    key_set: str
    claims: dict[str, str] = {}
    """Each must equal the token's claim, or be in it when that is a list."""
    nested_claims: Annotated[bool, Needs(features.CLAIM_FORMS)] = False
    """This and the next only add ways to match, so a pod that ignores them accepts fewer tokens."""
    space_separated_claims: Annotated[tuple[str, ...], Needs(features.CLAIM_FORMS)] = ()


class Tenant(Document):
    uid: str
    scope: str | None
    """A key of `Bundle.scopes`. Without one, the tenant is known but refused (403)."""
    keys: dict[str, str] = {}
    """From `key_digest` to principal."""
    tokens: tuple[TokenRule, ...] = ()
    external_ids: tuple[str, ...] = ()


class Gateway(Document):
    """A proxy that may name the tenant in a header, by its name or one of its external ids."""

    name: str
    keys: dict[str, str] = {}
    tokens: tuple[TokenRule, ...] = ()
    tenant_header: str
    principal_header: str | None = None
    tenants: tuple[str, ...] | None = None
    """Those it may speak for; None is all."""


class AdapterRevision(Document):
    digest: str
    revision: str


class Adapter(Document):
    """Pods load every one of `revisions`, and serve `active` under `served_names`."""

    name: str
    uid: str
    served_names: tuple[str, ...]
    tenants: tuple[str, ...] | None = None
    """Those that may call it; None is all."""
    revisions: tuple[AdapterRevision, ...]
    active: str | None = None


class PrefixVariant(Document):
    """How some callers' requests differ from the public prefix as it is declared."""

    tools: tuple[dict[str, Any], ...] | None = None
    strict: bool | None = None
    sorted_keys: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class PublicPrefix(Document):
    name: str
    system: str = Field(repr=False)
    tools: tuple[dict[str, Any], ...] = ()
    variants: Annotated[tuple[PrefixVariant, ...], Needs(features.PREFIX_VARIANTS)] = ()


class Version(Document):
    """What the engine must be running. `identity` hashes to the digest in the pod's environment."""

    number: int
    identity: dict[str, str]
    model_revision: str
    model: tuple[File, ...]
    tokenizer: tuple[File, ...] | None = None
    chat_template: str | None = None
    draft: Annotated[tuple[File, ...] | None, Needs(features.DRAFT_MODELS)] = None


class Bundle(Document):
    format: Literal[1] = 1
    serial: int
    """Only ever rises. A pod ignores a bundle older than the one it enforces."""
    issued_at: float
    namespace: str
    name: str
    version: Version
    served_names: tuple[str, ...]
    control_token: str = Field(repr=False)
    key_salt: str = Field(repr=False)
    max_policy_age: float | None = None
    eviction: Annotated[Eviction, Needs(features.ADAPTIVE_EVICTION)] = "LRU"
    public_share: float = 0.25
    """The most of the pool that public prefixes may pin."""
    fingerprint_tokens: Annotated[int | None, Needs(features.FINGERPRINTS)] = None
    scopes: dict[str, Scope] = {}
    """By a name that outlives epochs: `tenant/<name>` or `group/<policy>`."""
    tenants: dict[str, Tenant] = {}
    gateways: tuple[Gateway, ...] = ()
    key_sets: dict[str, dict[str, Any]] = {}
    """JWK Sets, by the name that a `TokenRule` gives."""
    adapters: tuple[Adapter, ...] = ()
    public_prefixes: Annotated[tuple[PublicPrefix, ...], Needs(features.PUBLIC_PREFIXES)] = ()
