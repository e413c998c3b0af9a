"""Refuses a LoRA adapter whose tensors are not pairs of a rank that the engine takes."""

from collections.abc import Mapping

from kvscope_runtime.gate.sync.engine import Unusable

_HALVES = {".lora_A.": ".lora_B.", ".lora_embedding_A": ".lora_embedding_B"}


def check_pairs(shapes: Mapping[str, tuple[int, ...]], *, max_rank: int) -> None:
    if not any(".lora_" in name for name in shapes):
        raise Unusable("adapter_model.safetensors holds no LoRA tensors.")
    for first, second in _HALVES.items():
        for name, down in shapes.items():
            if name.replace(second, first) not in shapes:
                raise Unusable(f"{name} has no {first.strip('.')} beside it. Export the adapter again.")
            if first not in name:
                continue
            up = shapes.get(name.replace(first, second), ())
            if len(down) < 2 or len(up) != len(down) or down[-2] != up[-1]:
                raise Unusable(
                    f"{name} has no {second.strip('.')} of the same rank. Export the adapter again."
                )
            # Fused experts stack their ranks in one tensor, whose layout only vLLM knows.
            if len(down) == 2 and ".experts" not in name and down[0] > max_rank:
                raise Unusable(f"Its rank is {down[0]}. Raise engine.maxLoraRank, which is {max_rank}.")
