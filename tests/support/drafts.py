"""Random drafts for `tiny_model`, one for each of vLLM's speculative methods that has weights."""

import json

import numpy as np

from kvscope.sandbox.weights import attention_shapes, random_matrix, safetensors
from tests.support.models import CONFIG, tiny_model
from tests.support.models import _weights as llama_weights

HIDDEN, VOCABULARY = CONFIG["hidden_size"], CONFIG["vocab_size"]
ONES = np.ones(HIDDEN, np.float32)


def twin():
    """Other content with the target's weights, so that what it drafts is accepted."""
    return {name: data for name, data in tiny_model().items() if name in ("config.json", "model.safetensors")}


def eagle():
    random = np.random.default_rng(1)
    weights = _layer("layers.0", random) | {"fc.weight": random_matrix(random, HIDDEN, 2 * HIDDEN)}
    del weights["layers.0.input_layernorm.weight"]
    return _files(weights, num_hidden_layers=1)


def eagle3():
    random = np.random.default_rng(1)
    weights = _layer("midlayer", random) | {
        "midlayer.hidden_norm.weight": ONES,
        "norm.weight": ONES,
        "fc.weight": random_matrix(random, HIDDEN, 2 * HIDDEN),
        "lm_head.weight": random_matrix(random, VOCABULARY, HIDDEN),
    }
    # Its attention reads the embedding and the hidden state side by side.
    for name, (rows, columns) in attention_shapes(CONFIG).items():
        if name != "o_proj":
            weights[f"midlayer.self_attn.{name}.weight"] = random_matrix(random, rows, 2 * columns)
    layers = {"eagle_aux_hidden_state_layer_ids": [1, 2]}
    return _files(weights, num_hidden_layers=1, eagle_config=layers, **layers)


def model_with_mtp():
    """A MiMo: Qwen2's layers, and one more that predicts the token after the next."""
    random, extra = np.random.default_rng(1), "model.mtp_layers.0"
    weights = llama_weights(CONFIG, random) | _layer(extra, random)
    weights |= {f"{extra}.{norm}_layernorm.weight": ONES for norm in ("token", "hidden", "final")}
    weights[f"{extra}.input_proj.weight"] = random_matrix(random, HIDDEN, 2 * HIDDEN)
    for name, tensor in list(weights.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weights[name.replace(".weight", ".bias")] = np.zeros(len(tensor), np.float32)
    config = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1}
    return tiny_model() | _files(weights, **config)


def _layer(prefix, random):
    first = "model.layers.0"
    weights = llama_weights(CONFIG, random).items()
    return {prefix + name.removeprefix(first): tensor for name, tensor in weights if name.startswith(first)}


def _files(weights, **config):
    return {"config.json": json.dumps(CONFIG | config).encode(), "model.safetensors": safetensors(weights)}
