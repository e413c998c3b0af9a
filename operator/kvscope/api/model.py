"""The Model kind."""

from kvscope.api.base import ApiModel, Period
from kvscope.api.common import Column, KeyReference, Resource, Status
from kvscope.api.source import Pin, Source


class ChatTemplate(ApiModel):
    config_map_key_ref: KeyReference
    """The ConfigMap entry that holds the Jinja template, of 64 KiB at most."""


class ModelSpec(ApiModel):
    source: Source
    """Where the weights and their configuration are."""
    tokenizer: Source | None = None
    """A tokenizer to use in place of the model's own."""
    chat_template: ChatTemplate | None = None
    """A chat template to use in place of the model's own."""
    interval: Period = "5m"
    """How often the sources are checked for a new revision."""
    suspend: bool = False
    """Keep the revision in status, and stop checking."""


class ResolvedModel(Pin):
    parts: dict[str, str]
    """A digest for each of weights, config, tokenizer, chatTemplate, processor and code."""
    tokenizer: Pin | None = None
    """What `spec.tokenizer` was resolved to."""
    chat_template: str | None = None
    """The text of `spec.chatTemplate`."""


class ModelStatus(Status):
    resolved: ResolvedModel | None = None
    """The last revision that resolved."""


class Model(Resource):
    """A model's alias, kept resolved to immutable content."""

    plural = "models"
    short_name = "kvm"
    columns = (
        Column("Revision", ".status.resolved.revision"),
        Column("Source", ".spec.source.uri", wide=True),
        Column("Digest", ".status.resolved.digest", wide=True),
    )

    spec: ModelSpec
    """What to resolve."""
    status: ModelStatus = ModelStatus()
    """What it was resolved to."""
