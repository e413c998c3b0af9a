"""A random two-layer Llama and its adapters, as `{file name: bytes}`.

The tokenizer makes one token of each byte, so an ASCII prompt of n characters is n tokens. Greedy output is
printable ASCII and never ends by itself. In float32 a token's keys and values take 1 KiB, so a cache of
`8Mi` holds 8,192 tokens.
"""

import json
from pathlib import Path

import numpy as np

from kvscope.sandbox.weights import attention_shapes, random_adapter, random_matrix, safetensors

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "vocab_size": 256 + len(SPECIAL_TOKENS),
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": 256,
    "eos_token_id": 258,
}
CHAT_TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def tiny_model(seed=0, *, chat_template=CHAT_TEMPLATE, **config):
    """Only the weights depend on `seed`. Keywords override `CONFIG`."""
    config = CONFIG | config
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "model_max_length": config["max_position_embeddings"],
    }
    return {
        "config.json": json.dumps(config).encode(),
        "model.safetensors": safetensors(_weights(config, np.random.default_rng(seed))),
        "tokenizer.json": json.dumps(_tokenizer()).encode(),
        "tokenizer_config.json": json.dumps(tokenizer_config).encode(),
        "chat_template.jinja": chat_template.encode(),
    }


def tiny_adapter(seed=0, *, rank=8, **settings):
    """Keywords override those of `adapter_config.json`."""
    files = random_adapter(CONFIG, seed=seed, rank=rank)
    config = json.loads(files["adapter_config.json"]) | settings
    return files | {"adapter_config.json": json.dumps(config).encode()}


def write_files(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return Path(folder)


def _weights(config, random):
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    ones = np.ones(hidden, np.float32)
    head = random_matrix(random, vocabulary, hidden, gain=3)
    head[:32] *= 0.01
    head[127:] *= 0.01
    weights = {
        "model.embed_tokens.weight": random_matrix(random, vocabulary, hidden, gain=hidden**0.5 / 2),
        "model.norm.weight": ones,
        "lm_head.weight": head,
    }
    mlp = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        weights[f"{layer}.input_layernorm.weight"] = ones
        weights[f"{layer}.post_attention_layernorm.weight"] = ones
        # Sharp attention, so that the output depends on cached state and not only on the last token.
        for name, shape in attention_shapes(config).items():
            weights[f"{layer}.self_attn.{name}.weight"] = random_matrix(random, *shape, gain=1.5)
        for name, shape in mlp.items():
            weights[f"{layer}.mlp.{name}.weight"] = random_matrix(random, *shape)
    return weights


def _tokenizer():
    # Byte-level tokenizers spell each unprintable byte as a character from U+0100 on.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256 + n, "content": text, **flags} for n, text in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
