"""The Adapter kind."""

from typing import Annotated

from pydantic import Field

from kvscope.api.base import ApiModel, Digest, NotNull, Period, ServedName
from kvscope.api.common import Column, Enforcement, Reference, Resource, Status
from kvscope.api.selector import Selector, keeps_labels
from kvscope.api.source import Pin, Source


class AdapterSpec(ApiModel):
    model_ref: Reference
    """The base Model. Every CacheNamespace of that Model with `engine.maxLoras` serves the adapter."""
    source: Source
    """Where `adapter_config.json` and `adapter_model.safetensors` are."""
    served_names: tuple[ServedName, ...] = Field((), max_length=16)
    """The names that callers give as `model`; the Adapter's name by default."""
    tenant_selector: Annotated[Selector | None, NotNull] = None
    """The Tenants that may call it; every admitted one by default."""
    base_digest: Digest | None = None
    """Serve it only on the Model with this `status.resolved.digest`."""
    interval: Period = "5m"
    """How often the source is checked for a new revision."""
    suspend: bool = False
    """Keep the revision in status, and stop checking."""


class AdapterStatus(Status):
    resolved: Pin | None = None
    """The last revision that resolved."""
    loaded_pods: int = 0
    """The Ready pods that have loaded that revision."""
    enforced: Enforcement | None = None
    """Present once every Ready pod serves that revision under this spec."""


class Adapter(Resource):
    """A LoRA adapter's alias, kept resolved and loaded live."""

    plural = "adapters"
    short_name = "kva"
    columns = (
        Column("Model", ".spec.modelRef.name"),
        Column("Revision", ".status.resolved.revision"),
        Column("Loaded", ".status.loadedPods", "integer"),
        Column("Source", ".spec.source.uri", wide=True),
    )

    spec: Annotated[AdapterSpec, keeps_labels()]
    """What to resolve, and who may call it."""
    status: AdapterStatus = AdapterStatus()
    """What it was resolved to, and where it is loaded."""

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.spec.served_names or (self.name,)
