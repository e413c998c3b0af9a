"""Mends LoRA in the CPU builds of vLLM before 0.35.

A token without an adapter has the slot index -1, which those builds take for the last slot. In a batch beside
an adapter's request, a base request would be computed, and cached, with the weights of whatever is there.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kvscope_runtime.vllm_bridge.compat.hooks import CPU_LORA
from kvscope_runtime.vllm_bridge.compat.patches import Patches


def mend(patches: Patches) -> None:
    """Must come before the model is compiled."""
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    patches.fits(CPU_LORA)
    for module in (punica_cpu, lora_ops):
        for name in ("bgmv_shrink", "bgmv_expand", "bgmv_expand_slice"):
            patches.wrap(CPU_LORA, module, name, _masked(getattr(module, name)))


def prove(patches: Patches) -> None:
    """Has vLLM's own wrapper run a token without an adapter, beside weights that would show."""
    from vllm.lora.punica_wrapper import punica_cpu

    wrapper = punica_cpu.PunicaWrapperCPU(1, 1, "cpu")
    wrapper._token_lora_indices[0], wrapper.indices_len[0] = -1, 1
    wrapper._update_prefill_metadata(torch.tensor([-1]))
    wrapper.no_lora = False
    inputs, weights, outputs = torch.ones(1, 1), torch.full((1, 1, 1, 1), torch.nan), torch.zeros(1, 1)
    for wrapper.is_prefill in (False, True):
        wrapper._apply_shrink(outputs, inputs, weights, 1.0)
        wrapper._apply_expand(outputs, inputs, weights, 0, 1)
    wrapper._expand_decode(outputs, inputs, weights, True)
    wrapper._expand_prefill(outputs, inputs, weights, True)
    if outputs.any():
        patches.give_up(CPU_LORA, "a token without an adapter was changed")


def _masked(operation: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(operation)
    def masked(inputs: Any, weights: Any, outputs: Any, slots: Any, *args: Any, **kwargs: Any) -> None:
        # Selected, not multiplied: zero times a NaN or an infinity is a NaN.
        before = outputs.clone()
        operation(inputs, weights, outputs, slots, *args, **kwargs)
        outputs.copy_(torch.where((slots >= 0).unsqueeze(-1), outputs, before))

    return masked
