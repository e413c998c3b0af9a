"""The tiny model's forward pass in numpy: what a revision must answer, known without vLLM or a cache."""

import json
import struct

import numpy as np

from tests.support.models import CONFIG


def logprobs(prompt, completion, *, model, adapter=None):
    """Of each character of `completion`. The model and the adapter are given as their files."""
    weights = _tensors(model["model.safetensors"])
    changes = _tensors(adapter["adapter_model.safetensors"]) if adapter else {}
    for name, a in changes.items():
        if ".lora_A" in name:
            target = name.removeprefix("base_model.model.").replace(".lora_A", "")
            weights[target] = weights[target] + changes[name.replace("lora_A", "lora_B")] @ a
    tokens = list((prompt + completion).encode("ascii"))
    state = weights["model.embed_tokens.weight"][tokens[:-1]]
    for index in range(CONFIG["num_hidden_layers"]):
        prefix = f"model.layers.{index}."
        layer = {name.split(".")[-2]: tensor for name, tensor in weights.items() if name.startswith(prefix)}
        state = state + _attention(_normalized(state), layer)
        state = state + _feed_forward(_normalized(state), layer)
    scores = _log_softmax(_normalized(state[len(prompt) - 1 :]) @ weights["lm_head.weight"].T)
    return [float(row[token]) for row, token in zip(scores, tokens[len(prompt) :], strict=True)]


def _tensors(content):
    (length,) = struct.unpack_from("<Q", content)
    header, data = json.loads(content[8 : 8 + length]), content[8 + length :]
    del header["__metadata__"]
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], np.float32).reshape(entry["shape"])
        for name, entry in header.items()
    }


def _normalized(state):
    # The model's norm weights are all one.
    return state / np.sqrt((state**2).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"])


def _log_softmax(scores):
    scores = scores - scores.max(-1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(-1, keepdims=True))


def _attention(state, layer):
    count, size = len(state), CONFIG["hidden_size"] // CONFIG["num_attention_heads"]
    queries, keys, values = (
        (state @ layer[name].T).reshape(count, -1, size).swapaxes(0, 1)
        for name in ("q_proj", "k_proj", "v_proj")
    )
    scores = _rotated(queries) @ _rotated(keys).swapaxes(1, 2) / size**0.5
    shares = np.exp(_log_softmax(np.where(np.tri(count, dtype=bool), scores, -np.inf)))
    return (shares @ values).swapaxes(0, 1).reshape(count, -1) @ layer["o_proj"].T


def _rotated(heads):
    _, count, size = heads.shape
    angles = np.outer(np.arange(count), CONFIG["rope_theta"] ** -(np.arange(0, size, 2) / size))
    first, second = np.split(heads, 2, -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _feed_forward(state, layer):
    gate = state @ layer["gate_proj"].T
    return (gate / (1 + np.exp(-gate)) * (state @ layer["up_proj"].T)) @ layer["down_proj"].T
