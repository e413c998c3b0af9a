"""Checks a LoRA adapter's tensors against the base model's, before the engine sees them.

vLLM pads a tensor that is too small and skips a layer that the model lacks, so an adapter made for another
base would load, and answer wrongly.
"""

import re
from collections.abc import Mapping

from kvscope_runtime.gate.sync.engine import EngineError

Shapes = Mapping[str, tuple[int, ...]]

# Checkpoints and adapters name a model's outer parts differently, but agree from the layer on.
_IN_LAYER = re.compile(r"(?:^|\.)(?P<layer>\w+\.\d+)\.(?P<module>.+?)(?:\.lora_(?P<half>[AB]))?\.weight$")
_REMEDY = "Train it on this model, or point modelRef at its own base."


class BaseShapes:
    def __init__(self, shapes: Shapes, *, quantized: bool) -> None:
        """Quantized weights are packed, so their shapes say nothing."""
        self._quantized = quantized
        self._layers: dict[str, dict[str, set[tuple[int, ...]]]] = {}
        for name, shape in shapes.items():
            if found := _IN_LAYER.search(name):
                self._layers.setdefault(found["layer"], {}).setdefault(found["module"], set()).add(shape)

    def check(self, adapter: Shapes, *, max_rank: int) -> None:
        if not any(".lora_" in name for name in adapter):
            raise EngineError("adapter_model.safetensors holds no LoRA tensors.")
        for name, down in adapter.items():
            if name.replace(".lora_B.", ".lora_A.") not in adapter:
                raise EngineError(f"{name} has no lora_A beside it. Export the adapter again.")
            if ".lora_A." not in name:
                continue
            up = adapter.get(name.replace(".lora_A.", ".lora_B."), ())
            if len(down) < 2 or len(up) != len(down) or down[-2] != up[-1]:
                raise EngineError(f"{name} has no lora_B of the same rank. Export the adapter again.")
            # Fused experts stack their ranks in one tensor, whose layout only vLLM knows.
            if len(down) == 2 and ".experts" not in name:
                if down[0] > max_rank:
                    raise EngineError(
                        f"Its rank is {down[0]}. Raise engine.maxLoraRank, which is {max_rank}."
                    )
                self._check_fit(name, (up[0], down[1]))

    def _check_fit(self, name: str, shape: tuple[int, int]) -> None:
        found = _IN_LAYER.search(name)
        if found is None:
            return
        kind = found["layer"].partition(".")[0]
        modules = self._layers.get(found["layer"])
        if modules is None and f"{kind}.0" in self._layers:
            raise EngineError(f"It changes {found['layer']}, which the base model lacks. {_REMEDY}")
        known = modules.get(found["module"]) if modules and not self._quantized else None
        # GPT-2's kind of model stores its matrices transposed.
        if known and not known & {shape, shape[::-1]}:
            module = f"{found['layer']}.{found['module']}"
            raise EngineError(
                f"It takes {module} for {shape}, but the base model's is {min(known)}. {_REMEDY}"
            )
