import pytest

from tests.support.families import PUBLISHED, layers_of

NEMOTRON = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEM*EM-M",
    "conv_kernel": 4,
    "n_groups": 8,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
GEMMA_4 = {
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "sliding_window": 1024,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
}


@pytest.mark.parametrize(
    ("config", "kinds", "block"),
    [
        (PUBLISHED["gemma-3"], ["window"] * 5 + ["full"], 16),
        (PUBLISHED["gpt-oss"], ["window", "full"], 16),
        (PUBLISHED["llama-4"], ["chunk"] * 3 + ["full"], 16),
        (PUBLISHED["qwen-3.5"], ["state"] * 3 + ["full"], 528),
        (NEMOTRON, ["state"] * 4 + ["full"], 2080),
        (GEMMA_4, ["window"] * 10 + ["full"], 16),
        ({"num_hidden_layers": 4, "sliding_window": 4096}, ["window"], 16),
        ({"num_hidden_layers": 4, "sliding_window": 4096, "use_sliding_window": False}, ["full"], 16),
        ({"num_hidden_layers": 4, "sliding_window": None}, ["full"], 16),
    ],
)
def test_layers_are_grouped_as_vllm_groups_them(config, kinds, block):
    layout = layers_of(config).layout(16)
    assert ([group.kind for group in layout.groups], layout.block_size) == (
        kinds,
        pytest.approx(block, abs=8),
    )
