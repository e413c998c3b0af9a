"""Mends LoRA in the CPU builds of vLLM before 0.35. vLLM imports this in each worker, as an extension.

A token without an adapter has the slot index -1, which those builds take for the last slot. In a batch beside
an adapter's request, a base request would be computed, and cached, with the weights of whatever is there.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu


class Extension:
    """Adds nothing to the worker: importing it is the point."""


def _masked(operation: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(operation)
    def masked(inputs: Any, weights: Any, outputs: Any, slots: Any, *args: Any, **kwargs: Any) -> None:
        operation(inputs * (slots >= 0).unsqueeze(-1), weights, outputs, slots, *args, **kwargs)

    return masked


for _name in ("bgmv_shrink", "bgmv_expand", "bgmv_expand_slice"):
    _mended = _masked(getattr(lora_ops, _name))
    setattr(lora_ops, _name, _mended)
    setattr(punica_cpu, _name, _mended)
