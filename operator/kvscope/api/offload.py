"""The tiers that keep cached state once it has left the device."""

from typing import Annotated

from kvscope.api.base import ApiModel, Name, Quantity, Rule, amount_of

CLAIM_FOLDER = ".kvscope-tiers"
"""At the root of a claim, it holds a folder for each disk tier."""
_SMALLEST = "1Mi"
_MEMORY_FOR_DISK = 4 << 30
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
    """Host memory for each pod, on top of `resources`. With `disk` alone, 4Gi or the disk's size if less."""
    disk: Disk | None = None
    """Encrypted files, which are written and read through the memory tier."""

    @property
    def memory_bytes(self) -> int:
        """Zero only without any tier."""
        return int(amount_of(self.memory)) if self.memory else min(self.disk_bytes, _MEMORY_FOR_DISK)

    @property
    def disk_bytes(self) -> int:
        return int(amount_of(self.disk.size)) if self.disk else 0

    @property
    def claim_name(self) -> str | None:
        return self.disk.claim_name if self.disk else None
