"""What the scheduler has the workers copy in a step, and what they answer."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvscope_runtime.offload.names import Seal


class Parcel(NamedTuple):
    slot: int
    seal: Seal
    used: float = 0.0


@dataclass(frozen=True, slots=True)
class Shipment:
    """Files of one folder, in the prompt's order."""

    scope: str
    folder: str
    parcels: list[Parcel]
    ticket: int = 0


@dataclass(slots=True)
class Orders:
    """Carried out in this order. The step's blocks are zeroed between the stores and the loads."""

    wipes: list[int] = field(default_factory=list)
    stores: dict[int, int] = field(default_factory=dict)
    """By slot, the block to copy there."""
    loads: dict[int, int] = field(default_factory=dict)
    """By block, the slot to copy there."""
    writes: list[Shipment] = field(default_factory=list)
    reads: list[Shipment] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.wipes or self.stores or self.loads or self.writes or self.reads)


class ReadResult(NamedTuple):
    """One worker's only answer to a read."""

    ticket: int
    filled: int
    """How many of its first slots."""
    failure: str


@dataclass(frozen=True, slots=True)
class Deliveries:
    reads: list[ReadResult]
    unwritable: int

    def aggregate(self, other: "Deliveries") -> "Deliveries":
        """vLLM calls this, to join the workers' answers."""
        return Deliveries(self.reads + other.reads, self.unwritable + other.unwritable)
