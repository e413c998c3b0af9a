"""Overwrites the blocks that a step's plan names, before the step runs.

vLLM's own zeroer is built for some models only, and skips Mamba states. This one treats the KV tensors as
bytes, so layout and dtype do not matter. It runs on the model's stream and outside its CUDA graphs: after all
that earlier steps wrote, and with no wait for the device.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d

from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.compat.hooks import ZEROING
from kvscope_runtime.vllm_bridge.compat.patches import Patches

if TYPE_CHECKING:
    from kvscope_runtime.vllm_bridge.worker.copies import Copies

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Zeroer:
    def __init__(self, runner: Any, patches: Patches, copies: "Copies | None" = None) -> None:
        self._patches = patches
        self._copies = copies
        self._views: list[Any] = []
        self._has_zeroed = False
        if not patches.fits(ZEROING):
            return
        try:
            self._views = block_views(runner.kv_caches, runner.kv_cache_config.num_blocks)
        except (AttributeError, ValueError) as error:
            patches.give_up(ZEROING, f"this model's KV tensors are laid out in an unknown way: {error}")
            return
        if runner.kv_cache_config.kv_cache_tensors and not self._views:
            patches.give_up(ZEROING, "the model runner does not list its KV tensors")
        self._stock_execute = patches.wrap(ZEROING, runner, "execute_model", self._execute)

    def prove(self) -> None:
        if self._views and not self._has_zeroed:
            self._patches.give_up(ZEROING, "no plan brought the scheduler's list of blocks")

    def settle(self) -> None:
        """Returns when the device has done all that it was given."""
        if self._views and self._views[0].device.type != "cpu":
            torch.accelerator.synchronize(self._views[0].device)

    def _execute(self, plan: Any, *args: Any, **kwargs: Any) -> Any:
        blocks, orders = getattr(plan, wire.BLOCKS_TO_ZERO, ()), getattr(plan, wire.ORDERS, None)
        if self._copies:
            self._copies.before_zeroing(orders, blocks)
        if blocks and self._views:
            zero(self._views, list(blocks))
            self._has_zeroed = True
        if self._copies and orders:
            self._copies.after_zeroing(orders)
        return self._stock_execute(plan, *args, **kwargs)


def zero(views: list[Any], blocks: list[int]) -> None:
    index = async_tensor_h2d(blocks, dtype=torch.int64, device=views[0].device)
    for view in views:
        view.index_fill_(1, index, 0)


def block_views(caches: Iterable[Any], blocks: int) -> list[Any]:
    """Views of `[layer, block, ...]` over all that a block holds. Equal layers share one, and so a kernel."""
    alike: dict[tuple[Any, ...], dict[int, Any]] = defaultdict(dict)
    for cache in caches:
        start, sizes, strides = _in_bytes(cache, blocks)
        alike[cache.untyped_storage().data_ptr(), sizes, strides][start] = cache
    views = []
    for (_, sizes, strides), layers in alike.items():
        starts = sorted(layers)
        cache, steps = layers[starts[0]], {after - before for before, after in pairwise(starts)}
        if len(steps) == 1:
            views.append(_view(cache, starts[0], (len(starts), *sizes), (steps.pop(), *strides)))
        else:
            views += [_view(cache, start, (1, *sizes), (0, *strides)) for start in starts]
    return views


def _in_bytes(cache: Any, blocks: int) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Start, sizes and strides. The first size counts the scheduler's blocks, and the last stride is 1."""
    if cache.dim() < 2 or cache.shape[0] % blocks:
        raise ValueError(f"one has the shape {tuple(cache.shape)}, for {blocks} blocks")
    item = cache.element_size()
    # A kernel may split each of the scheduler's blocks into several of its own.
    cache = cache.unflatten(0, (blocks, cache.shape[0] // blocks))
    sizes, strides = tuple(cache.shape), tuple(stride * item for stride in cache.stride())
    if cache.untyped_storage().nbytes() == blocks * strides[0]:
        return 0, (blocks, strides[0]), (strides[0], 1)  # Each block holds all its layers together.
    if strides[-1] == item:
        return cache.storage_offset() * item, (*sizes[:-1], sizes[-1] * item), (*strides[:-1], 1)
    return cache.storage_offset() * item, (*sizes, item), (*strides, 1)


def _view(cache: Any, start: int, sizes: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    word = math.gcd(max(_WORDS), start, sizes[-1], *strides[:-1])
    whole = torch.empty(0, dtype=_WORDS[word], device=cache.device).set_(cache.untyped_storage())
    in_words = (*(stride // word for stride in strides[:-1]), 1)
    return whole.as_strided((*sizes[:-1], sizes[-1] // word), in_words, start // word)
