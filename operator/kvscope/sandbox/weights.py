"""Random weights in the safetensors format, made without torch."""

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[np.float32]


def safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([struct.pack("<Q", len(text)), text, *(tensor.tobytes() for tensor in tensors.values())])


def random_matrix(random: np.random.Generator, rows: int, columns: int, *, gain: float = 1) -> Tensor:
    """Scales a vector's entries by about `gain`."""
    return np.asarray(random.standard_normal((rows, columns)) * gain / columns**0.5, np.float32)


def attention_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Of a Llama-like model's attention projections, from its `config.json`."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim") or hidden // heads
    queries, keys = heads * head, config.get("num_key_value_heads", heads) * head
    return {
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
    }


def random_adapter(
    config: Mapping[str, Any], *, seed: int, rank: int = 8, strength: float = 0.5
) -> dict[str, bytes]:
    """The files of a LoRA adapter that changes keys and values, so that reusing another's state shows."""
    random = np.random.default_rng(seed)
    shapes = attention_shapes(config)
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for module, (rows, columns) in shapes.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            tensors[f"{name}.lora_A.weight"] = random_matrix(random, rank, columns)
            tensors[f"{name}.lora_B.weight"] = random_matrix(random, rows, rank, gain=strength)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": list(shapes),
        "bias": "none",
    }
    return {
        "adapter_config.json": json.dumps(settings).encode(),
        "adapter_model.safetensors": safetensors(tensors),
    }
