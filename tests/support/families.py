"""Models whose layers keep checkpoints: the sizes of published ones, and tiny random ones that run live.

    python -m tests.support.inside 0.32 -m tests.support.families FOLDER

writes the tiny ones, with the library that defines them. `tiny` runs that once, and keeps the result.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from kvscope.cli.simulate.model import read_layers
from tests.support.models import CONFIG, tiny_model, write_files

PUBLISHED = {
    "gemma-3": {"model_type": "gemma3_text", "num_hidden_layers": 48, "sliding_window": 1024},
    "gpt-oss": {"layer_types": ["sliding_attention", "full_attention"] * 12, "sliding_window": 128},
    "llama-4": {"model_type": "llama4_text", "num_hidden_layers": 48, "attention_chunk_size": 8192},
    "qwen-3.5": {
        "num_hidden_layers": 32,
        "full_attention_interval": 4,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
    },
}
"""Gemma 3 12B, gpt-oss-20b, Llama 4 Scout and Qwen3.5 9B."""

_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 320,
    "pad_token_id": 256,
    **{name: CONFIG[name] for name in ("max_position_embeddings", "bos_token_id", "eos_token_id")},
}
_WINDOWS = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
TINY = {
    "gemma-3": ("Gemma3TextConfig", _WINDOWS | {"query_pre_attn_scalar": 32}),
    # vLLM renders its chats with Harmony's own vocabulary.
    "gpt-oss": (
        "GptOssConfig",
        _WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 1, "vocab_size": 201_088},
    ),
    "qwen-3.5": (
        "Qwen3_5TextConfig",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 1,
            "mamba_ssm_dtype": "float32",
        }
        | {"linear_num_value_heads": 1, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
    ),
}
FLAGS = {"dtype": "bfloat16", "kv-cache-memory-bytes": 8 << 20}


def layers_of(config):
    with tempfile.TemporaryDirectory() as folder:
        return read_layers(write_files(folder, {"config.json": json.dumps(config).encode()}))


def tiny(name):
    """`{file name: bytes}`, with the tokenizer and the template of `tiny_model`."""
    from kvscope.sandbox.installs import cached
    from tests.support.inside import engine_environment, vllm_python

    def build(folder):
        subprocess.run([vllm_python(), "-m", __name__, folder], env=engine_environment(), check=True)

    folder = cached("families", inputs=[Path(__file__).read_text()], build=build) / name
    return tiny_model() | {
        each: (folder / each).read_bytes() for each in ("config.json", "model.safetensors")
    }


def _write(folder):
    import torch
    import transformers

    for name, (kind, settings) in TINY.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            getattr(transformers, kind)(**_SHAPE | settings)
        )
        with torch.no_grad():
            for key, weights in model.named_parameters():
                if key.endswith("A_log"):  # A state that lasts, so that a wrong one shows.
                    weights.fill_(-5)
                elif weights.dim() > 1:
                    weights.normal_(std=1.5 / weights.shape[-1] ** 0.5)
        model.to(torch.bfloat16).save_pretrained(folder / name)


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
