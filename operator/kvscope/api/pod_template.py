"""What a user may add to a serving pod. Nothing here can reach the engine's container or files."""

from typing import Annotated

from pydantic import ConfigDict, Field

from kvscope.api import names
from kvscope.api.base import ApiModel, Free, Name, Quantity, Rule
from kvscope.api.common import Reference

CONTAINERS = ["engine", "fetcher", "runtime"]
VOLUME_PREFIX = "kvscope-"

_Label = Annotated[str, Field(min_length=1, max_length=63)]
_OwnVolume = Annotated[
    _Label,
    Rule(
        f"!self.startsWith('{VOLUME_PREFIX}')",
        lambda name: not name.startswith(VOLUME_PREFIX),
        f"volumes named {VOLUME_PREFIX}* hold the engine's files and salts; use a volume of your own",
    ),
]
_OwnKeys = Annotated[
    dict[str, str],
    Field(max_length=64),
    Rule(
        f"self.all(k, !k.startsWith('{names.GROUP}/') && k != '{names.MANAGED_BY}')",
        lambda keys: not any(k.startswith(f"{names.GROUP}/") or k == names.MANAGED_BY for k in keys),
        f"{names.GROUP}/* and {names.MANAGED_BY} are set by kvscope",
    ),
]


class _Open(ApiModel):
    """Checks the fields that it names and passes on the rest."""

    model_config = ConfigDict(extra="allow")


class Volume(_Open):
    name: _OwnVolume
    """The volume's name."""


class Sidecar(_Open):
    name: Annotated[
        _Label,
        Rule(
            f"!(self in {CONTAINERS})",
            lambda name: name not in CONTAINERS,
            "this container is kvscope's; configure it through spec.engine, spec.runtime or spec.resources",
        ),
    ]
    """The container's name."""
    volume_mounts: tuple[Volume, ...] = Field((), max_length=32)
    """As in a container."""


class ChildMetadata(ApiModel):
    labels: _OwnKeys = {}
    """Labels to add."""
    annotations: _OwnKeys = {}
    """Annotations to add."""


class PodSpec(ApiModel):
    node_selector: dict[str, str] = {}
    """As in a pod."""
    tolerations: tuple[Free, ...] = ()
    """As in a pod."""
    affinity: Free | None = None
    """As in a pod."""
    topology_spread_constraints: tuple[Free, ...] = ()
    """As in a pod."""
    priority_class_name: Name | None = None
    """As in a pod."""
    runtime_class_name: Name | None = None
    """As in a pod."""
    scheduler_name: Name | None = None
    """As in a pod."""
    service_account_name: Name | None = None
    """As in a pod, for workload identity; no Kubernetes token is mounted."""
    image_pull_secrets: tuple[Reference, ...] = ()
    """As in a pod. Those labelled `kvscope.dev/watch` also resolve the engine image's tag."""
    security_context: Free | None = None
    """Replaces the pod's default, which runs as user and group 65532, or as those that OpenShift assigns."""
    host_aliases: tuple[Free, ...] = ()
    """As in a pod."""
    dns_config: Free | None = None
    """As in a pod."""
    containers: tuple[Sidecar, ...] = Field((), max_length=8)
    """Sidecars."""
    volumes: tuple[Volume, ...] = Field((), max_length=32)
    """Volumes for the sidecars."""


class PodTemplate(ApiModel):
    metadata: ChildMetadata = ChildMetadata()
    """Labels and annotations for the pods."""
    spec: PodSpec = PodSpec()
    """Scheduling, identity and sidecars."""


class Resources(ApiModel):
    limits: dict[str, Quantity] = Field({}, max_length=16)
    """As in a container."""
    requests: dict[str, Quantity] = Field({}, max_length=16)
    """As in a container."""
