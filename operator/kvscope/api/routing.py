"""How requests find their pod."""

from typing import Literal

from kvscope.api.base import ApiModel, Free, Name
from kvscope.api.common import Reference
from kvscope.api.engine import Image
from kvscope.api.pod_template import ChildMetadata, Resources


class RouterPodSpec(ApiModel):
    node_selector: dict[str, str] = {}
    """As in a pod."""
    tolerations: tuple[Free, ...] = ()
    """As in a pod."""
    affinity: Free | None = None
    """As in a pod."""
    priority_class_name: Name | None = None
    """As in a pod."""
    service_account_name: Name | None = None
    """As in a pod; no Kubernetes token is mounted."""
    image_pull_secrets: tuple[Reference, ...] = ()
    """As in a pod; those of the serving pods by default."""


class RouterPodTemplate(ApiModel):
    metadata: ChildMetadata = ChildMetadata()
    """Labels and annotations for the router's pods."""
    spec: RouterPodSpec = RouterPodSpec()
    """Scheduling and identity."""


class Routing(ApiModel):
    affinity: Literal["None", "Conversation"] = "None"
    """With Conversation, a router behind the Service keeps each conversation on one pod."""
    image: Image | None = None
    """HAProxy's image; the operator's default is kept until the next roll."""
    resources: Resources | None = None
    """The resources of each of the router's two pods."""
    pod_template: RouterPodTemplate = RouterPodTemplate()
    """Additions to the router's pods, which take nothing else from the serving pods' `podTemplate`."""

    @property
    def is_on(self) -> bool:
        return self.affinity != "None"
