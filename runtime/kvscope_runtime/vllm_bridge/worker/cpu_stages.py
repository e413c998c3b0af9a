"""Gives a later pipeline stage the buffer in which it takes the stage before's output.

vLLM makes it in its warm-up, which the CPU build skips unless it compiles the model. The first request then
ends the engine.
"""

from typing import Any

from vllm.distributed import get_pp_group

from kvscope_runtime.vllm_bridge.compat.hooks import CPU_STAGES
from kvscope_runtime.vllm_bridge.compat.patches import Patches


def mend(runner: Any, patches: Patches) -> None:
    if runner.device.type != "cpu" or get_pp_group().is_first_rank:
        return
    if patches.fits(CPU_STAGES) and runner.intermediate_tensors is None:
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
        )
