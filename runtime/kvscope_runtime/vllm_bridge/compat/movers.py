"""Copies whole blocks between the device and the memory tier's slots."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec

try:
    from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers
except ImportError:  # Older workers take the blocks' numbers.
    resolve_device_pointers = None


class Mover(Protocol):
    @property
    def device(self) -> Sequence[Any]:
        """Tensors of `[block, byte]`."""

    @property
    def host(self) -> Sequence[Any]:
        """As many, of `[slot, byte]`."""

    def store(self, blocks: list[int], slots: list[int]) -> int:
        """Starts after all that the device has been given. Returns a number for `wait` and `finished`."""

    def load(self, blocks: list[int], slots: list[int]) -> int: ...

    def wait(self, copies: Collection[int]) -> None: ...

    def finished(self) -> list[int]:
        """Raises if one has failed, since the scheduler counts on each."""

    def shutdown(self) -> None: ...


class VllmMover:
    """vLLM's own pinned memory, streams and kernels."""

    def __init__(self, worker: Any, caches: Any) -> None:
        self.device = [each.tensor for each in caches.tensors]
        self._worker = worker
        self._caches = caches
        self._numbers = itertools.count()

    @property
    def host(self) -> Sequence[Any]:
        if hasattr(self._worker, "_endpoint"):  # From 0.36.
            return list(self._worker._endpoint._cpu_tensors)
        handler = self._worker._store_handler
        return list(handler.cpu_tensors if hasattr(handler, "cpu_tensors") else handler.dst_tensors)

    def store(self, blocks: list[int], slots: list[int]) -> int:
        number = next(self._numbers)
        _check(self._worker.submit_store(number, self._on_device(blocks), CPULoadStoreSpec(slots)))
        return number

    def load(self, blocks: list[int], slots: list[int]) -> int:
        number = next(self._numbers)
        _check(self._worker.submit_load(number, CPULoadStoreSpec(slots), self._on_device(blocks)))
        return number

    def wait(self, copies: Collection[int]) -> None:
        self._worker.wait(set(copies))

    def finished(self) -> list[int]:
        results = self._worker.get_finished()
        _check(all(result.success for result in results))
        return [result.job_id for result in results]

    def shutdown(self) -> None:
        self._worker.shutdown()

    def _on_device(self, blocks: list[int]) -> Any:
        spec = base.GPULoadStoreSpec(blocks, [len(blocks)], [0])
        return resolve_device_pointers(spec, self._caches) if resolve_device_pointers else spec


class PlainMover:
    """For vLLM's CPU build, which has no copy kernels."""

    def __init__(self, device: Sequence[Any], *, slots: int) -> None:
        self.device = device
        self.host = [torch.zeros((slots, each.shape[1]), dtype=torch.int8) for each in device]
        self._pairs = [(near.numpy(), far.numpy()) for near, far in zip(device, self.host, strict=True)]

    def store(self, blocks: list[int], slots: list[int]) -> int:
        for near, far in self._pairs:
            far[slots] = near[blocks]
        return 0

    def load(self, blocks: list[int], slots: list[int]) -> int:
        for near, far in self._pairs:
            near[blocks] = far[slots]
        return 0

    def wait(self, copies: Collection[int]) -> None:
        pass

    def finished(self) -> list[int]:
        return [0]

    def shutdown(self) -> None:
        pass


def _check(has_succeeded: bool) -> None:
    if not has_succeeded:
        raise RuntimeError("A copy between the device and the memory tier has failed")
