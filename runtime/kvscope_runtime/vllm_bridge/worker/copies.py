"""Carries out a step's orders for the tiers, around its zeroing and before its computation.

A store runs beside the model, and is waited for only when its block or its slot is wanted. A load is waited
for at once, since its request runs in this step.
"""

import json
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms import current_platform

from kvscope_runtime.gate.http.lanes import Lanes
from kvscope_runtime.offload.backlog import Backlog
from kvscope_runtime.offload.orders import Orders
from kvscope_runtime.offload.porter import READERS, Porter
from kvscope_runtime.offload.rows import Rows
from kvscope_runtime.vllm_bridge.compat.hooks import COPIES
from kvscope_runtime.vllm_bridge.compat.movers import Mover
from kvscope_runtime.vllm_bridge.compat.patches import Patches

_NULL_BLOCK = 0


class Copies:
    def __init__(self, mover: Mover, porter_of: Callable[[Rows], Porter]) -> None:
        self.rows = Rows([tensor.numpy() for tensor in mover.host])
        self.porter = porter_of(self.rows)
        self._mover = mover
        self._stores: dict[int, tuple[set[int], set[int]]] = {}
        """The blocks and slots of those under way."""

    def before_zeroing(self, orders: Orders | None, zeroed: Iterable[int]) -> None:
        if orders and orders.wipes:
            self._wait(slots=orders.wipes)
            self.rows.wipe(orders.wipes)
        if orders and (stores := orders.stores):
            self.rows.reassign(stores)
            number = self._mover.store(list(stores.values()), list(stores))
            self._stores[number] = set(stores.values()), set(stores)
        self._wait(blocks=zeroed)

    def after_zeroing(self, orders: Orders) -> None:
        if loads := orders.loads:
            self._wait(slots=loads.values())
            self._mover.wait([self._mover.load(list(loads), list(loads.values()))])
            self._collect()
        for shipments, carry in ((orders.writes, self.porter.write), (orders.reads, self.porter.read)):
            for shipment in shipments:
                self._wait(slots=[parcel.slot for parcel in shipment.parcels])
                carry(shipment)

    def _wait(self, *, blocks: Iterable[int] = (), slots: Iterable[int] = ()) -> None:
        if self._stores:
            self._collect()
            stores = self._stores.items()
            if due := [
                n for n, (near, far) in stores if not (near.isdisjoint(blocks) and far.isdisjoint(slots))
            ]:
                self._mover.wait(due)
                self._collect()

    def _collect(self) -> None:
        for number in self._mover.finished():
            self._stores.pop(number, None)


def attach(runner: Any, patches: Patches) -> Copies | None:
    """None if the tier has no slot, or if its copies cannot be trusted."""
    connector = get_kv_transfer_group()
    # The scheduler sizes the tier as the first stage does. Older releases size each by its own layers.
    shape = connector.slots, connector.row_bytes
    if get_pp_group().broadcast_object(shape) != shape:
        patches.give_up(COPIES, "this vLLM cannot offload pipeline stages of unequal size; use 0.36 or later")
    if not connector.slots or not patches.fits(COPIES):
        return None

    def porter_of(rows: Rows) -> Porter:
        return Porter(
            rows,
            worker=connector.worker_rank,
            context=_context(runner),
            readers=Backlog(Lanes(threads=2 * READERS, per_scope=READERS)),
            writers=Backlog(Lanes(threads=2, per_scope=2)),
            clock=time.monotonic,
        )

    try:
        with torch.inference_mode():
            if connector.mover is None or not round_trip(connector.mover):
                raise ValueError("a block did not come back as it went")
        copies = Copies(connector.mover, porter_of)
    except (AttributeError, TypeError, ValueError) as error:
        patches.give_up(COPIES, f"the copies between the device and host memory do not work: {error}")
        return None
    connector.deliveries = copies.porter.deliveries
    return copies


def round_trip(mover: Mover) -> bool:
    """Whether the last slot gets the null block's bytes, and gives them back. Both end as zeros."""
    slot = len(mover.host[0]) - 1
    patterns = [torch.randint(1, 128, near.shape[1:], dtype=torch.int8) for near in mover.device]
    near, far = [each[_NULL_BLOCK] for each in mover.device], [each[slot] for each in mover.host]

    def moves(source: list[Any], target: list[Any], copy: Callable[[list[int], list[int]], int]) -> bool:
        for row, other, pattern in zip(source, target, patterns, strict=True):
            row.copy_(pattern)
            other.zero_()
        mover.wait([copy([_NULL_BLOCK], [slot])])
        mover.finished()
        return all(torch.equal(row.cpu(), pattern) for row, pattern in zip(target, patterns, strict=True))

    works = moves(near, far, mover.store) and moves(far, near, mover.load)
    for row in (*near, *far):
        row.zero_()
    return works


def _context(runner: Any) -> bytes:
    """Pods of one identity may have other devices, whose kernels order a block's bytes in another way."""
    backends = sorted({group.backend.get_name() for groups in runner.attn_groups for group in groups})
    tensors = [(str(each.dtype), each.shape[1:], _order(each)) for each in runner.kv_caches]
    return json.dumps([str(current_platform.get_device_capability()), backends, tensors]).encode()


def _order(tensor: Any) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride)
