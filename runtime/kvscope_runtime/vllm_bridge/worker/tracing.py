"""Follows an adapter's tensors through whatever vLLM does to them, and lets nothing else be written.

vLLM casts, scales, stacks, splits and shards them before it copies them into a layer's buffer. Views share
their storage, so the trail is kept by storage, and only an operation that makes a new one has to pass it on.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary


class Delivery(NamedTuple):
    """A copy that vLLM meant to make."""

    target: Any
    shape: tuple[int, ...]
    """Of what it meant to copy."""
    names: frozenset[str]
    """The tensors that this was made from."""
    finished: frozenset[str]
    """Those whose last element it holds. No shard holds that of a tensor that is too large."""


class _Trail(NamedTuple):
    names: frozenset[str]
    finished: frozenset[str]
    end: int


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.deliveries: list[Delivery] = []
        self._trails = WeakIdKeyDictionary()

    def stand_in(self, name: str, tensor: Any) -> Any:
        """Of the same shape, with no values: the file is neither read nor changed."""
        blank, names = torch.empty(tensor.shape, dtype=tensor.dtype), frozenset([name])
        self._trails[blank.untyped_storage()] = _Trail(names, names, _end(blank))
        return blank

    def names(self, tensor: Any) -> frozenset[str]:
        return self._origin([tensor])[0]

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation._schema.is_mutable:
            target = kwargs.get("out", args[0])
            if operation is torch.ops.aten.copy_.default:
                self.deliveries.append(Delivery(target, tuple(args[1].shape), *self._origin(args[1:2])))
            return target
        result = operation(*args, **kwargs)
        for made in _tensors([result]):
            if made.untyped_storage() not in self._trails and (origin := self._origin(args))[0]:
                self._trails[made.untyped_storage()] = _Trail(*origin, _end(made))
        return result

    def _origin(self, inputs: Iterable[Any]) -> tuple[frozenset[str], frozenset[str]]:
        names: set[str] = set()
        finished: set[str] = set()
        for tensor in _tensors(inputs):
            if trail := self._trails.get(tensor.untyped_storage()):
                names |= trail.names
                if tensor.numel() and _end(tensor) == trail.end:
                    finished |= trail.finished
        return frozenset(names), frozenset(finished)


def _tensors(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _end(tensor: Any) -> int:
    """The place of its last element in its storage."""
    steps = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset() + sum(steps))
