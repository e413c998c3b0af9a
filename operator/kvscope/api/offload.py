"""The tiers that keep cached state once it has left the device."""

from typing import Annotated

from kvscope.api.base import ApiModel, Name, Quantity, Rule, amount_of

_SMALLEST = "1Mi"
Size = Annotated[
    Quantity,
    Rule(
        f"!isQuantity(string(self)) || !quantity(string(self)).isLessThan(quantity('{_SMALLEST}'))",
        lambda size: amount_of(size) >= amount_of(_SMALLEST),
        f"must be {_SMALLEST} or more, with a unit such as Gi; to turn the tier off, leave it out",
    ),
]


class Disk(ApiModel):
    size: Size
    """The most that the files may take: for each pod, or on a claim for all of them together."""
    claim_name: Name | None = None
    """A claim that outlives pods, ReadWriteMany for several nodes; each pod's scratch volume by default."""


class Offload(ApiModel):
    memory: Size | None = None
    """Host memory for each pod, which is added to its memory request and limit."""
    disk: Disk | None = None
    """Encrypted files."""
