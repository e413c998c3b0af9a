"""Mends gated-delta layers in the CPU builds of vLLM, where a prompt of one token ends the engine.

The kernel wants dense rows. vLLM asks torch for them, which leaves the strides of a single row as they are.
"""

import sys
from contextlib import suppress
from typing import Any

import torch

from kvscope_runtime.vllm_bridge.compat.hooks import CPU_CONV
from kvscope_runtime.vllm_bridge.compat.patches import Patches

_LAYERS = "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention"


def mend(patches: Patches) -> None:
    """Does nothing unless the model has loaded those layers."""
    if (layers := sys.modules.get(_LAYERS)) is None:
        return

    def convolve(*, x: Any, **others: Any) -> Any:
        return stock(x=x.as_strided(x.shape, (1, len(x))) if x.shape[1] == 1 else x, **others)

    patches.fits(CPU_CONV)
    stock = patches.wrap(CPU_CONV, layers.ops, "causal_conv1d_fwd_cpu", convolve)
    # The proof, since only some processors get this kernel. The build for AVX2 lacks it altogether.
    others = ("weight", "bias", "query_start_loc", "has_initial_state", "silu_activation", "is_weight_packed")
    with suppress(AttributeError, RuntimeError, TypeError):
        layers._causal_conv1d_fwd_cpu(
            x=torch.zeros(1, 1),
            conv_states=torch.zeros(1, 1, 1),
            cache_indices=torch.zeros(1, dtype=torch.int32),
            **dict.fromkeys(others),
        )
