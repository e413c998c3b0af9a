import pytest

from kvscope_runtime.gate.sync.adapter_shapes import BaseShapes
from kvscope_runtime.gate.sync.engine import EngineError

BASE = {
    "language_model.model.layers.0.self_attn.q_proj.weight": (64, 32),
    "vision_tower.encoder.layers.0.self_attn.q_proj.weight": (16, 16),
}


def lora(module, down, up):
    name = f"base_model.model.model.language_model.{module}"
    return {f"{name}.lora_{half}.weight": shape for half, shape in (("A", down), ("B", up)) if shape}


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        ({"weight": (1, 1)}, "no LoRA tensors"),
        (lora("layers.0.self_attn.q_proj", (8, 32), None), "no lora_B"),
        (lora("layers.0.self_attn.q_proj", None, (64, 8)), "no lora_A"),
        (lora("layers.0.self_attn.q_proj", (8, 32), (64, 4)), "same rank"),
        (lora("layers.0.self_attn.q_proj", (32, 32), (64, 32)), "rank is 32"),
        (lora("layers.0.self_attn.q_proj", (8, 32), (48, 8)), "base model's is"),
        (lora("layers.1.self_attn.q_proj", (8, 32), (64, 8)), "lacks"),
    ],
)
def test_an_adapter_that_does_not_fit_its_base_is_named(adapter, cause):
    with pytest.raises(EngineError, match=cause):
        BaseShapes(BASE, quantized=False).check(adapter, max_rank=16)


@pytest.mark.parametrize(
    ("adapter", "quantized"),
    [
        (lora("layers.0.self_attn.q_proj", (8, 32), (64, 8)), False),
        (lora("layers.0.self_attn.q_proj", (8, 64), (64, 8)), True),
        (lora("layers.0.mlp.experts", (256, 32), (64, 256)), False),
        (lora("lm_head", (8, 32), (1000, 8)), False),
    ],
    ids=["renamed outer parts", "packed base", "fused experts", "outside the layers"],
)
def test_what_the_base_cannot_contradict_is_left_to_vllm(adapter, quantized):
    base = BaseShapes(BASE, quantized=quantized)
    base.check(adapter, max_rank=16)
    misfit = lora("layers.1.self_attn.q_proj", (8, 32), (64, 8))
    with pytest.raises(EngineError, match=r"changes layers\.1"):
        base.check(adapter | misfit, max_rank=16)
