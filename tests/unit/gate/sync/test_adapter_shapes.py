import pytest

from kvscope_runtime.gate.sync.adapter_shapes import check_pairs
from kvscope_runtime.gate.sync.engine import EngineError


def lora(module, down, up):
    return {f"{module}.lora_{half}.weight": shape for half, shape in (("A", down), ("B", up)) if shape}


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        ({"weight": (1, 1)}, "no LoRA tensors"),
        (lora("q_proj", (8, 32), None), "no lora_B"),
        (lora("q_proj", None, (64, 8)), "no lora_A"),
        (lora("q_proj", (8, 32), (64, 4)), "same rank"),
        (lora("q_proj", (32, 32), (64, 32)), "rank is 32"),
        ({"embed.lora_embedding_A": (8, 99), "embed.lora_embedding_B": (32, 4)}, "lora_embedding_B of the"),
        ({"embed.lora_embedding_B": (32, 4)}, "no lora_embedding_A"),
    ],
)
def test_tensors_that_are_no_pair_of_an_allowed_rank_are_named(adapter, cause):
    check_pairs(lora("q_proj", (16, 32), (64, 16)) | lora("mlp.experts", (256, 32), (64, 256)), max_rank=16)
    with pytest.raises(EngineError, match=cause):
        check_pairs(adapter, max_rank=16)
