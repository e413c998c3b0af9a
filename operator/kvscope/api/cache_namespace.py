"""The CacheNamespace kind."""

from typing import Annotated, Literal

from pydantic import Field

from kvscope.api.base import (
    ApiModel,
    Duration,
    Free,
    Name,
    Period,
    Quantity,
    Rule,
    ServedName,
    at_least,
    count_or,
    matching,
)
from kvscope.api.cache_namespace_status import CacheNamespaceStatus
from kvscope.api.common import Column, KeyReference, ProxyVariable, Reference, Resource
from kvscope.api.engine import Engine, EngineSpec, Image, Word
from kvscope.api.offload import Offload
from kvscope.api.pod_template import ChildMetadata, PodTemplate, Resources
from kvscope.api.routing import Routing
from kvscope.api.selector import Selector, keeps_labels
from kvscope.api.tenant import Credentials
from kvscope_runtime.contract.bundle import Eviction

_RESERVED_HEADERS = ["authorization", "x-api-key", "host", "x-request-id"]
Header = Annotated[
    str,
    Field(max_length=64, pattern=r"^[A-Za-z][-_A-Za-z0-9]*$"),
    Rule(
        f"!(self.lowerAscii() in {_RESERVED_HEADERS})",
        lambda name: name.lower() not in _RESERVED_HEADERS,
        "this header has another meaning; use one such as X-Tenant",
    ),
]
Pods = Annotated[
    int | Annotated[str, Field(max_length=4)],
    count_or("(100|[1-9]?[0-9])%", "must be a number of pods, or a share such as 25%"),
]


class Runtime(ApiModel):
    image: Image | None = None
    """The kvscope image for the fetcher and runtime; the operator's default is kept until the next roll."""
    resources: Resources | None = None
    """The fetcher's resources."""
    env: tuple[ProxyVariable, ...] = Field((), max_length=3)
    """The egress proxy through which the fetcher reaches sources."""
    confirm_timeout: Period = "30s"
    """How long a pod may take to confirm a policy before it leaves the Service."""
    max_policy_age: Annotated[Duration, at_least("15s")] | None = None
    """A pod that has not heard from the operator for this long (15s or more) refuses callers."""


class Cache(ApiModel):
    size_per_device: Quantity | None = None
    """The pool's size on each GPU; vLLM sizes it by default."""
    eviction: Eviction = "Adaptive"
    """Which idle block goes first: the least recently used, or the least likely to be reused."""
    public_share: Annotated[
        str, Field(max_length=3), matching("[1-8]?[0-9]%|90%", "must be a share from 0% to 90%")
    ] = "25%"
    """The most of the pool that public prefixes may pin."""
    offload: Offload = Offload()
    """Tiers that keep what the pool has no room for."""
    fingerprint_tokens: int | None = Field(None, ge=64, le=8192)
    """Put a keyed fingerprint of every so many prompt tokens into each record, for `kvscope simulate`."""


class PrefixVariant(ApiModel):
    strict: bool | None = None
    """Callers send this `strict` on each tool."""
    sorted_keys: bool = False
    """Callers send the tools with their keys sorted."""
    tools_config_map_key_ref: KeyReference | None = None
    """Callers send the tools in this ConfigMap entry in place of the prefix's, such as in another order."""
    reasoning_effort: Word | None = None
    """Callers ask for this effort, such as `low` or `high`."""
    chat_template_kwargs: Free | None = None
    """Callers send these `chat_template_kwargs`."""


class PublicPrefix(ApiModel):
    name: Annotated[str, Field(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
    """A name for status and metrics."""
    system: Annotated[str, Field(min_length=1)] | None = None
    """The system message."""
    config_map_key_ref: KeyReference | None = None
    """The ConfigMap entry that holds the system message."""
    tools: tuple[Free, ...] = ()
    """Tools in OpenAI's format. The API server sorts their keys, so callers must send them sorted too."""
    tools_config_map_key_ref: KeyReference | None = None
    """The ConfigMap entry that holds the tools as a JSON list, with keys in the order that callers send."""
    variants: tuple[PrefixVariant, ...] = Field((), max_length=8)
    """Other forms in which callers send it. Each is computed and pinned too, from where it differs."""


_ONE_SYSTEM = Rule(
    "has(self.system) != has(self.configMapKeyRef)",
    lambda p: (p.system is None) != (p.config_map_key_ref is None),
    "set exactly one of system and configMapKeyRef",
)
_ONE_TOOL_LIST = Rule(
    "!(has(self.tools) && size(self.tools) > 0 && has(self.toolsConfigMapKeyRef))",
    lambda p: not (p.tools and p.tools_config_map_key_ref),
    "set tools or toolsConfigMapKeyRef, not both",
)
_NAMED_ONCE = Rule(
    "self.all(a, self.exists_one(b, a.name == b.name))",
    lambda prefixes: len({prefix.name for prefix in prefixes}) == len(prefixes),
    "each name may be given once",
)


class Gateway(Credentials):
    tenant_header: Header
    """The header in which the gateway names the Tenant, by name or by one of its `externalIDs`."""
    principal_header: Header | None = None
    """The header in which it names the principal."""
    tenant_selector: Selector
    """The Tenants for which it may speak; `{}` selects all."""


_PROVES_ITSELF = Rule(
    " || ".join(f"(has(self.{f}) && size(self.{f}) > 0)" for f in ("apiKeys", "serviceAccounts", "oidc")),
    lambda g: g.api_keys or g.service_accounts or g.oidc,
    "a gateway needs apiKeys, serviceAccounts or oidc to prove itself",
)


class Storage(ApiModel):
    claim_name: Name | None = None
    """A ReadWriteMany claim for a store that pods share; each pod downloads its own copy by default."""
    source_claims: tuple[Name, ...] = Field((), max_length=16)
    """Claims from which `pvc://` Adapters are read; listed here so that a new Adapter restarts no pod."""


class Tls(ApiModel):
    secret_ref: Reference
    """A Secret with `tls.crt` and `tls.key`, as cert-manager writes it. Renewals need no restart."""


class Service(ChildMetadata):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type."""
    port: int = Field(8000, ge=1, le=65535)
    """The Service's port."""
    tls: Tls | None = None
    """Serve HTTPS."""


class Rollout(ApiModel):
    approval: Literal["Automatic", "Manual"] = "Automatic"
    """With Manual, restarts and adapter revisions wait for the `kvscope.dev/approve` annotation."""
    max_surge: Pods = 1
    """Extra pods during a roll; 0 where there is no spare GPU."""
    max_unavailable: Pods | None = None
    """Pods that a roll may take away: 1 by default when `maxSurge` is 0, and otherwise 0."""
    progress_deadline: Period = "1h"
    """How long a roll may go without a new Ready pod before it is Stalled."""
    drain_timeout: Duration = "2m"
    """How long a stopping pod may take to finish its requests."""
    pinned_version: int | None = Field(None, ge=1)
    """Serve this recorded version, whatever the Model and `engine` now say."""
    history_limit: int = Field(10, ge=1, le=100)
    """The versions to keep on record, besides those that run."""


ZERO = (0, "0%")
_CAN_ROLL = Rule(
    "!(has(self.maxUnavailable) && string(self.maxUnavailable) in ['0', '0%'] "
    "&& string(self.maxSurge) in ['0', '0%'])",
    lambda r: not (r.max_surge in ZERO and r.max_unavailable in ZERO),
    "maxSurge and maxUnavailable cannot both be zero",
)


class CacheNamespaceSpec(ApiModel):
    model_ref: Reference
    """The Model to serve."""
    served_names: tuple[ServedName, ...] = Field((), max_length=16)
    """The names that callers give as `model`; the Model's name by default."""
    engine: Engine = EngineSpec()
    """vLLM's image and settings."""
    runtime: Runtime = Runtime()
    """kvscope's own part of each pod."""
    cache: Cache = Cache()
    """The size of the pool and how it is evicted."""
    public_prefixes: Annotated[
        tuple[Annotated[PublicPrefix, _ONE_SYSTEM, _ONE_TOOL_LIST], ...], Field(max_length=32), _NAMED_ONCE
    ] = ()
    """Beginnings of prompts that are no secret, computed once for all callers; 256 KiB in all."""
    gateways: Annotated[
        tuple[Annotated[Gateway, _PROVES_ITSELF], ...], Field(max_length=8), keeps_labels(in_list=True)
    ] = ()
    """Proxies that are trusted to name the Tenant."""
    replicas: int = Field(1, ge=0, le=10000)
    """The number of pods."""
    resources: Resources = Resources()
    """The engine's resources, GPUs included."""
    pod_template: PodTemplate = PodTemplate()
    """Additions to the pods."""
    storage: Storage = Storage()
    """Where pods keep what they fetch."""
    service: Service = Service()
    """The Service in front of the pods."""
    routing: Routing = Routing()
    """How the Service chooses a pod."""
    rollout: Annotated[Rollout, _CAN_ROLL] = Rollout()
    """How a change reaches the pods."""

    @property
    def model_names(self) -> tuple[str, ...]:
        """The Model to serve, and its draft."""
        return tuple(filter(None, (self.model_ref.name, self.engine.draft_name)))


class CacheNamespace(Resource):
    """A set of vLLM pods that serve one version of a Model, and the cache that they keep."""

    plural = "cachenamespaces"
    short_name = "kvcn"
    columns = (
        Column("Model", ".spec.modelRef.name"),
        Column("Version", ".status.version", "integer"),
        Column("Pods", ".status.pods"),
        Column("Revision", ".status.modelRevision", wide=True),
        Column("Endpoint", ".status.endpoint", wide=True),
    )
    name_rule = Rule(
        "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$')",
        matching("[a-z]([-a-z0-9]{0,48}[a-z0-9])?", "").holds,
        "metadata.name also names a Service: use at most 50 of a-z, 0-9 and -, starting with a letter",
    )
    subresources = {
        "scale": {
            "specReplicasPath": ".spec.replicas",
            "statusReplicasPath": ".status.replicas",
            "labelSelectorPath": ".status.selector",
        }
    }

    spec: CacheNamespaceSpec
    """What to serve, and how."""
    status: CacheNamespaceStatus = CacheNamespaceStatus()
    """What is served."""
