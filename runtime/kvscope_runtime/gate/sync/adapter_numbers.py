"""Refuses a LoRA adapter whose files show that it cannot give finite numbers."""

import json
import math
from collections.abc import Mapping

from kvscope_runtime.gate.sync.engine import EngineError

LARGEST_CHANGE = 2.0**64
"""A norm squares what a layer puts out, in float32 at best. Trained adapters change a weight by under 10."""
_REMEDY = "Check lora_alpha, or export an earlier checkpoint: its training may have diverged."


def check_numbers(peaks: Mapping[str, float], config: bytes, *, largest: float) -> None:
    """`peaks` has each tensor's largest magnitude, and `largest` is that of the engine's dtype."""
    scale = _scale(config)
    if not math.isfinite(scale):
        raise EngineError("lora_alpha is not a finite number. Correct adapter_config.json.")
    for name, peak in peaks.items():
        if not math.isfinite(peak):
            raise EngineError(f"{name} holds a NaN or an infinity. {_REMEDY}")
    for name, peak in peaks.items():
        scaled, change = peak, 0.0
        if (down := name.replace(".lora_B.", ".lora_A.").replace("_embedding_B", "_embedding_A")) != name:
            scaled = max(peak, peak * scale)
            change = peak * scale * peaks.get(down, 0.0)
        if scaled > largest or change > LARGEST_CHANGE:
            raise EngineError(f"{name} reaches {max(scaled, change):.3g}, which overflows. {_REMEDY}")


def _scale(config: bytes) -> float:
    """The most by which any module's lora_B is multiplied. vLLM judges a config that makes no sense."""
    try:
        given = json.loads(config, parse_int=float)
        alphas = [abs(each) for each in (given["lora_alpha"], *(given.get("alpha_pattern") or {}).values())]
        rank = min((given["r"], *(given.get("rank_pattern") or {}).values()))
        if not all(map(math.isfinite, alphas)):
            return math.inf
        return float(max(alphas) / (math.sqrt(rank) if given.get("use_rslora") else rank))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return 1.0
