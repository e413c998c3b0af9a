"""References, selectors, status conventions and the base of the five kinds."""

from typing import Any, ClassVar, Literal, NamedTuple

from kvscope.api import names
from kvscope.api.base import ApiModel, Free, Name, Rule, Text


class Reference(ApiModel):
    name: Name
    """The name of an object in the same Kubernetes namespace."""


class KeyReference(Reference):
    key: Text
    """The entry to read."""


class ProxyVariable(ApiModel):
    name: Literal["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"]
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: Free | None = None
    """As in a container."""


class Condition(ApiModel):
    type: str
    """Ready, Reconciling, Stalled, or a warning that is present only while it is true."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word."""
    message: str
    """The cause and the remedy."""
    last_transition_time: str
    """When `status` last changed."""
    observed_generation: int
    """The generation that this condition describes."""


class Status(ApiModel):
    observed_generation: int = -1
    """The generation that this status describes; -1 until the operator has seen the object."""
    conditions: tuple[Condition, ...] = ()
    """Ready, and Reconciling or Stalled while Ready is False."""
    last_handled_reconcile: str | None = None
    """The `kvscope.dev/reconcile` annotation that was last acted on."""

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)


class Enforcement(ApiModel):
    digest: str
    """An opaque name for what the pods confirmed."""
    at: str
    """When the last pod confirmed it."""


class Unerased(ApiModel):
    pod: str
    """The pod's name."""
    reason: str
    """Why it cannot erase."""


class Erasure(ApiModel):
    digest: str
    """An opaque name for the rotate request or the suspension."""
    state: Literal["Pending", "Erased", "Incomplete"]
    """`Incomplete` if a pod cannot erase. Only `Pending` ever changes."""
    at: str | None = None
    """When the operator heard from the last pod."""
    pods: tuple[str, ...] = ()
    """The pods that have overwritten the state."""
    not_erased: tuple[Unerased, ...] = ()
    """The pods that cannot."""
    waiting_for: tuple[str, ...] = ()
    """The pods that have still to."""
    from_serial: int | None = None
    """While it is pending: every bundle from this one on retires the state."""


class Metadata(ApiModel):
    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 1
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Column(NamedTuple):
    name: str
    path: str
    type: str = "string"
    wide: bool = False


class Resource(ApiModel):
    plural: ClassVar[str]
    short_name: ClassVar[str]
    columns: ClassVar[tuple[Column, ...]]
    name_rule: ClassVar[Rule | None] = None
    subresources: ClassVar[dict[str, Any]] = {}

    metadata: Metadata
    status: Status = Status()

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def uid(self) -> str:
        return self.metadata.uid

    def annotation(self, key: str) -> str | None:
        return self.metadata.annotations.get(key)

    def reference(self) -> dict[str, str]:
        return {"apiVersion": names.API_VERSION, "kind": self.kind, "name": self.name, "uid": self.uid}
