"""Reads from a model's `config.json` which layers keep what, and groups them as vLLM does."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError, model_validator

from kvscope_runtime.cache.layout import Group, Kind, Layout

STEP_TOKENS = 8192
"""What vLLM computes in one step on a large GPU."""

_KINDS: dict[str, Kind | None] = {
    **dict.fromkeys(("full_attention", "attention", "*"), "full"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), "state"),
    **dict.fromkeys(("mlp", "moe", "-", "E")),
    "sliding_attention": "window",
    "chunked_attention": "chunk",
}
# Published configs of these leave out the pattern, which their code then assumes.
_FULL_EVERY = {"gemma2": 2, "gemma3_text": 6, "gemma3": 6, "llama4_text": 4}
_Size = Annotated[int, Field(ge=1)]


class ModelError(ValueError):
    pass


def _either(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class _Config(BaseModel):
    model_type: str = ""
    num_hidden_layers: Annotated[int, Field(ge=1, le=4096)] | None = _either("num_hidden_layers", "n_layer")
    num_kv_shared_layers: int | None = None
    layer_types: list[str] | str | None = _either(
        "layer_types", "layers_block_type", "hybrid_override_pattern"
    )
    full_every: _Size | str | None = _either("full_attention_interval", "sliding_window_pattern")
    attn_layer_period: _Size | None = None
    attn_layer_offset: int = 0
    no_rope_layers: list[int] | None = None
    sliding_window: _Size | None = None
    use_sliding_window: bool | None = None
    attention_chunk_size: _Size | None = None
    unmodelled: Any = _either("compress_ratios", "linear_attn_config", "mamba_d_ssm", "attn_layer_indices")

    hidden_size: _Size = 1
    num_attention_heads: _Size = 1
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    num_global_key_value_heads: _Size | None = None
    global_head_dim: _Size | None = None
    kv_lora_rank: _Size | None = None
    qk_rope_head_dim: int = 0
    max_position_embeddings: _Size | None = None

    state_heads: _Size | None = _either("linear_num_value_heads", "mamba_n_heads", "mamba_num_heads")
    state_head_dim: _Size | None = _either("linear_value_head_dim", "mamba_d_head", "mamba_head_dim")
    state_groups: _Size | None = _either("linear_num_key_heads", "mamba_n_groups", "n_groups")
    state_size: _Size | None = _either("linear_key_head_dim", "mamba_d_state", "ssm_state_size")
    kernel: _Size | None = _either("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "conv_L_cache")
    mamba_expand: _Size = 1
    state_dtype: str | None = _either("mamba_ssm_dtype", "mamba_ssm_cache_dtype")

    @model_validator(mode="before")
    @classmethod
    def _of_the_language_model(cls, data: Any) -> Any:
        inner = data.get("text_config") if isinstance(data, dict) else None
        return data | inner if isinstance(inner, dict) else data

    def layers(self) -> list[Kind]:
        if self.unmodelled is not None:
            raise ModelError("kvscope simulate cannot size this model's kinds of layers")
        if self.layer_types:
            if unknown := sorted(set(self.layer_types) - _KINDS.keys()):
                raise ModelError(f"kvscope simulate does not know layers of the type {unknown[0]!r}")
            return [kind for name in self.layer_types if (kind := _KINDS[name])]
        if self.num_hidden_layers is None:
            raise ModelError("it has neither layer_types nor num_hidden_layers")
        has_window = self.sliding_window and self.use_sliding_window is not False
        local: Kind = "window" if has_window else "full"
        local = "state" if self.kernel else "chunk" if self.attention_chunk_size else local
        every = self.full_every or _FULL_EVERY.get(self.model_type)
        numbers = range(self.num_hidden_layers)
        if self.no_rope_layers and self.attention_chunk_size:
            is_full = [not has_rope for has_rope in self.no_rope_layers]
        elif self.attn_layer_period:
            is_full = [number % self.attn_layer_period == self.attn_layer_offset for number in numbers]
        elif isinstance(every, str):
            is_full = [every[number % len(every)] == "G" for number in numbers]
        else:
            is_full = [every is not None and (number + 1) % every == 0 for number in numbers]
        return ["full" if each else local for each in is_full]

    def token_bytes(self, kind: Kind) -> int:
        """Of one layer's keys and values, at 16 bits."""
        if self.kv_lora_rank:
            return 2 * (self.kv_lora_rank + self.qk_rope_head_dim)
        heads = self.num_key_value_heads or self.num_attention_heads
        size = self.head_dim or self.hidden_size // self.num_attention_heads or 1
        if kind == "full":
            heads, size = self.num_global_key_value_heads or heads, self.global_head_dim or size
        return 4 * heads * size

    def state_bytes(self) -> int:
        if self.kernel is None:
            raise ModelError("it does not give the size of its recurrent layers' state")
        inner = self.hidden_size * self.mamba_expand
        if self.state_heads and self.state_head_dim:
            inner = self.state_heads * self.state_head_dim
        size = self.state_size or 0
        is_wide = (self.state_dtype or ("float32" if self.model_type == "nemotron_h" else "")) == "float32"
        convolved = inner + 2 * (self.state_groups or 0) * size
        return 2 * convolved * (self.kernel - 1) + inner * size * (4 if is_wide else 2)


@dataclass(frozen=True)
class ModelLayers:
    kinds: tuple[Kind, ...]
    """One for each of vLLM's groups."""
    window: int = 0
    chunk: int = 0
    state_tokens: int = 0
    """How many tokens of attention take the room of one state. vLLM makes its blocks at least so large."""
    token_bytes: int = 0
    """Of a token in every group; 0 if the config does not say."""
    context: int = 0

    def layout(self, block_size: int) -> Layout:
        """With the multiple of a trace's block that is nearest to the engine's."""
        size = block_size * max(round(self.state_tokens / block_size), 1)
        spans = {"window": self.window, "chunk": max(self.chunk // size, 1) * size}

        def group(kind: Kind) -> Group:
            if kind in spans:
                return Group(kind, size, spans[kind], most=-(-(spans[kind] + step_of(size)) // size) + 1)
            return Group(kind, size, most=2) if kind == "state" else Group(kind, size)

        return Layout(size, tuple(map(group, self.kinds)))

    def __str__(self) -> str:
        names = {
            "full": "full attention",
            "window": f"windows of {self.window:,} tokens",
            "chunk": f"chunks of {self.chunk:,} tokens",
            "state": f"states as large as {self.state_tokens:,} tokens",
        }
        return ", ".join(f"{count} of {names[kind]}" for kind, count in Counter(self.kinds).items())


def step_of(block_size: int) -> int:
    return max(STEP_TOKENS // block_size, 1) * block_size


def read_layers(folder: Path) -> ModelLayers:
    path = folder / "config.json" if folder.is_dir() else folder
    try:
        config = _Config.model_validate_json(path.read_text(encoding="utf-8-sig"))
        return _grouped(config)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Give a model's folder.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        where = ": ".join(map(str, [path, *problem["loc"][:1]]))
        raise ModelError(f"{where}: {problem['msg']}.") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ModelError as error:
        raise ModelError(f"{path}: {error}. Leave out --model to size it as full attention.") from None


def _grouped(config: _Config) -> ModelLayers:
    layers = config.layers()
    counts = Counter(layers[: len(layers) - (config.num_kv_shared_layers or 0)])
    if not counts:
        raise ModelError("it has no layer with a cache")
    for kind, span in (("window", config.sliding_window), ("chunk", config.attention_chunk_size)):
        if kind in counts and not span:
            raise ModelError(f"it does not give the size of its layers' {kind}")
    # All groups have as many layers as the rarest kind, or as the commonest if that pads little.
    fewest, most = min(counts.values()), max(counts.values())
    size, unit = most if most < 1.5 * fewest else fewest, config.token_bytes("full")
    kinds: list[Kind] = []
    for kind, count in counts.items():
        # A group with larger tokens gets smaller blocks, which is as if there were more such groups.
        weight = 1 if kind == "state" else max(config.token_bytes(kind) // unit, 1)
        kinds += [kind] * (-(-count // size) * weight)
    state = -(-config.state_bytes() // unit) if "state" in counts and len(counts) > 1 else 0
    is_sized = "num_attention_heads" in config.model_fields_set and set(counts) != {"state"}
    return ModelLayers(
        tuple(kinds),
        window=config.sliding_window or 0,
        chunk=config.attention_chunk_size or 0,
        state_tokens=state,
        token_bytes=len(kinds) * size * unit if is_sized else 0,
        context=config.max_position_embeddings or 0,
    )
