"""Starts no request whose adapter would be one too many for those that are running.

Before 0.36, vLLM counts only the adapters that are in the step. A request that sits one out, as an overtaken
prefill or a pipeline's does, so loses its slot, and when it comes back an assertion ends the engine.
"""

from typing import Any

import vllm

from kvscope_runtime.contract.engine_releases import numbers
from kvscope_runtime.vllm_bridge.compat.hooks import ADAPTER_SLOTS
from kvscope_runtime.vllm_bridge.compat.patches import Patches


def count_all_running(scheduler: Any, patches: Patches) -> None:
    if numbers(vllm.__version__) >= (0, 36) or not patches.fits(ADAPTER_SLOTS):
        return
    slots = scheduler.lora_config.max_loras
    in_use: set[int] = set()
    counted_at = (-1, 0)

    def may_start(request: Any) -> bool:
        nonlocal in_use, counted_at
        is_ready: bool = stock(request)
        if not is_ready or request.lora_request is None:
            return is_ready
        # While a step starts requests, the running ones only grow in number.
        if (now := (scheduler.current_step, len(scheduler.running))) != counted_at:
            in_use = {each.lora_request.lora_int_id for each in scheduler.running if each.lora_request}
            counted_at = now
        return len(in_use) < slots or request.lora_request.lora_int_id in in_use

    stock = patches.wrap(ADAPTER_SLOTS, scheduler, "_handle_blocked_waiting_request", may_start)
