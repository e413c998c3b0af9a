"""A CacheNamespace's status."""

from kvscope.api.base import ApiModel
from kvscope.api.common import Erasure, Status


class Pending(ApiModel):
    digest: str
    """The value to give the `kvscope.dev/approve` annotation."""
    changes: tuple[str, ...]
    """What approval would change."""


class Roll(ApiModel):
    time: str
    """When the roll was recorded."""
    cause: str
    """What changed."""


class Capacity(ApiModel):
    blocks: int
    """Blocks in the smallest pool."""
    block_size: int
    """Tokens in a block."""
    tokens: int
    """Tokens that the pool holds, whatever the prompts' lengths. Budgets are parts of this."""
    most_tokens: int | None = None
    """Tokens that it holds of prompts as long as the context, if some layers keep a window or a state."""
    memory_tokens: int | None = None
    """Tokens that its memory tier holds."""
    disk_tokens: int | None = None
    """Tokens that the disk tier holds, for all the ranks and pods that share it."""


class Router(ApiModel):
    ready_replicas: int
    """The router's pods that are Ready."""
    in_service: bool
    """Whether the Service leads to them. Otherwise it leads straight to the serving pods."""


class CacheNamespaceStatus(Status):
    version: int | None = None
    """The number of the version that pods run or are rolling to."""
    identity: str | None = None
    """The digest of everything that decides that version's computed state."""
    model_revision: str | None = None
    """The Model's revision in that version."""
    draft_revision: str | None = None
    """The revision of the Model that drafts for it."""
    engine_image: str | None = None
    """The engine's image in that version, by digest."""
    pending: Pending | None = None
    """What waits for approval."""
    last_roll: Roll | None = None
    """The last change that restarted pods."""
    capacity: Capacity | None = None
    """The size of the cache on one pod, or on each of its data-parallel ranks."""
    replicas: int = 0
    """The pods that exist."""
    ready_replicas: int = 0
    """The pods that are Ready."""
    enforcing_replicas: int = 0
    """The Ready pods that have confirmed the newest bundle."""
    pods: str | None = None
    """Ready pods out of those wanted, for display."""
    selector: str | None = None
    """The pods' label selector, for autoscalers."""
    credentials: int = 0
    """The API keys and token rules in the bundle."""
    enforced_serial: int | None = None
    """The oldest bundle that a Ready pod enforced, when all last confirmed theirs."""
    erased_serial: int | None = None
    """Equals `enforcedSerial` once every pod has overwritten all retired state. Absent if one cannot."""
    erasure: Erasure | None = None
    """Whether the state that the last rotate request retired is overwritten."""
    endpoint: str | None = None
    """The Service's URL inside the cluster."""
    router: Router | None = None
    """Present with `routing.affinity: Conversation`."""
    last_handled_rotate: str | None = None
    """The `kvscope.dev/rotate` annotation that was last acted on."""
    last_handled_approve: str | None = None
    """The `kvscope.dev/approve` annotation that was last seen."""
