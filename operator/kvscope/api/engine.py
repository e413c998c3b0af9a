"""A CacheNamespace's `engine`: the vLLM image and how it is configured."""

import re
from typing import Annotated, Literal

from pydantic import Field

from kvscope.api.base import ApiModel, Free, Rule, matching
from kvscope.api.common import Reference
from kvscope_runtime.contract import engine_options as options
from kvscope_runtime.contract import engine_releases as releases
from kvscope_runtime.contract import speculation
from kvscope_runtime.contract.identity import Rewrite

_FLAG = "^--[A-Za-z0-9_-]+"
_MAX_ARGS = 128
# Only under the makers' name does a tag tell the release: others number their images as they like.
_MAKERS_TAG = "(^|/)vllm-openai(-[a-z]+)?:v"

Image = Annotated[
    str,
    Field(max_length=512),
    matching(
        r"[A-Za-z0-9][-A-Za-z0-9._:/]*(@sha256:[0-9a-f]{64})?",
        "must be an image reference, such as registry.example.com/vllm-openai:v0.36.0",
    ),
]
Word = Annotated[str, Field(max_length=64, pattern=r"^[a-z0-9][-a-z0-9_]*$")]

AUTO_LENGTH = -1
MAX_LENGTH = 2**31 - 1
_LENGTH_TEXT = matching(r"(?i:auto)|-1|[0-9]+[KMGT]?|[0-9]+(\.[0-9]+)?[kmgt]", "")
Length = Annotated[
    int | Annotated[str, Field(max_length=16)],
    Rule(
        f"type(self) == int ? self == -1 || (self >= 1 && self <= {MAX_LENGTH}) : {_LENGTH_TEXT.cel}",
        lambda n: n == AUTO_LENGTH or 1 <= n <= MAX_LENGTH if isinstance(n, int) else _LENGTH_TEXT.holds(n),
        "must be a number of tokens, such as 4096, 32k (32,000) or 32K (32,768); or auto",
    ),
]


def tokens_in(length: int | str) -> int:
    """As vLLM reads `--max-model-len`, down to its rounding."""
    text = str(length)
    if text.lower() == "auto":
        return AUTO_LENGTH
    if power := "kmgt".find(text[-1]) + 1:
        return int(float(text[:-1]) * 1000**power)
    if power := "KMGT".find(text[-1]) + 1:
        return int(text[:-1]) << 10 * power
    return int(text)


def flag_name(arg: str) -> str | None:
    """The flag that vLLM would set: it reads `_` as `-`, and `--a.b=1` as a part of `--a`."""
    found = re.match(_FLAG, arg)
    return found[0][2:].replace("_", "-") if found else None


def release_of(image: str) -> str | None:
    """The vLLM release that the image's tag names, if it names one."""
    found = re.search(rf"{_MAKERS_TAG}([0-9]+[.][0-9]+[.][0-9]+)", image)
    return found[3] if found else None


def _refusals(table: dict[str, options.Option]) -> dict[str, list[str]]:
    reasons = dict.fromkeys(option.reason for option in table.values() if option.reason)
    return {reason: [name for name in table if table[name].reason == reason] for reason in reasons}


def _refuses_flags(reason: str, flags: list[str]) -> Rule:
    repeats = [f"--{repeat}" for repeat in options.REPEATS if repeat.partition("=")[0] in flags]
    # Without a value, the next item decides: see `_REPEATS_ITS_VALUE`.
    allowed = sorted({*repeats, *(repeat.partition("=")[0] for repeat in repeats)})
    return Rule(
        f"!(self.find('{_FLAG}').replace('_', '-') in {[f'--{flag}' for flag in flags]})"
        + (f" || self.replace('_', '-') in {allowed}" if allowed else ""),
        lambda arg: flag_name(arg) not in flags or arg.replace("_", "-") in allowed,
        f"remove this flag: it {reason}",
    )


def _refuses_variables(reason: str, names: list[str]) -> Rule:
    return Rule(f"!(self in {names})", lambda name: name not in names, f"remove this variable: it {reason}")


_ARG_RULES = (
    Rule(
        "!self.matches(r'^(-[A-Za-z]|--[^=]*\\s|--([^A-Za-z]|$))')",
        lambda arg: not re.match(r"-[A-Za-z]|--[^=]*\s|--([^A-Za-z]|$)", arg),
        "write a flag in its long form, as --flag=value or as two items",
    ),
    *(_refuses_flags(*item) for item in _refusals(options.FLAGS).items()),
)
_VARIABLE_RULES = (
    Rule(
        "!self.startsWith('KVSCOPE_')",
        lambda name: not name.startswith("KVSCOPE_"),
        "remove this variable: names that start with KVSCOPE_ are set by kvscope",
    ),
    *(_refuses_variables(*item) for item in _refusals(options.VARIABLES).items()),
)
Arg = Annotated[str, Field(max_length=4096), *_ARG_RULES]
VariableName = Annotated[str, Field(max_length=128, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$"), *_VARIABLE_RULES]


class Variable(ApiModel):
    name: VariableName
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: Free | None = None
    """As in a container; only for a variable that is known to be harmless."""


_HARMLESS = sorted(name for name, option in options.VARIABLES.items() if option.verdict == "harmless")
_SEEN = Rule(
    f"!has(self.valueFrom) || (self.name in {_HARMLESS} || self.name.startsWith('{options.TELEMETRY}'))",
    lambda v: v.value_from is None or options.variable(v.name).verdict == "harmless",
    "valueFrom could change the computation unseen; give this variable a literal value",
)
_ONE_VALUE = Rule(
    "!(has(self.value) && has(self.valueFrom))",
    lambda v: v.value is None or v.value_from is None,
    "set value or valueFrom, not both",
)
_STARTS_WITH_FLAG = Rule(
    "size(self) == 0 || self[0].startsWith('--')",
    lambda args: not args or args[0].startswith("--"),
    "the first item must be a --flag; the model comes from modelRef",
)
_VALUED = [f"--{repeat}" for repeat in options.REPEATS if "=" in repeat]
_VALUED_NAMES = sorted({repeat.partition("=")[0] for repeat in _VALUED})
# CEL has no loop over a list's positions before Kubernetes 1.32.
_REPEATS_ITS_VALUE = Rule(
    f"{list(range(_MAX_ARGS))}.all(i, i >= size(self) || !(self[i].replace('_', '-') in {_VALUED_NAMES})"
    f" || (i + 1 < size(self) && self[i].replace('_', '-') + '=' + self[i + 1] in {_VALUED}))",
    lambda args: all(
        name not in _VALUED_NAMES or f"{name}={value}" in _VALUED
        for name, value in zip((arg.replace("_", "-") for arg in args), (*args[1:], ""), strict=False)
    ),
    f"kvscope sets these flags; remove the one whose value differs: {' '.join(_VALUED)}",
)
_TOO_OLD = f"0[.]({'|'.join(map(str, range(releases.OLDEST[1])))})[.][0-9]+"
_UNSUPPORTED = "|".join([_TOO_OLD, *(release.replace(".", "[.]") for release in releases.KNOWN_BAD)])
_SUPPORTED = Rule(
    f"!self.matches(r'{_MAKERS_TAG}({_UNSUPPORTED})([^0-9]|$)')",
    lambda image: not ((release := release_of(image)) and releases.why_unsupported(release)),
    f"kvscope does not run on this vLLM release; use {releases.SUPPORTED}"
    + "".join(f", but not {release}" for release in releases.KNOWN_BAD),
)
_DISTINCT = Rule(
    "self.all(a, self.exists_one(b, a.name == b.name))",
    lambda env: len({variable.name for variable in env}) == len(env),
    "each variable may be given once",
)


class Speculative(ApiModel):
    method: Word
    """vLLM's name for the method, such as `ngram`, `mtp`, `eagle`, `eagle3` or `draft_model`."""
    model_ref: Reference | None = None
    """The Model that drafts. Its content is part of the identity."""
    num_tokens: int = Field(ge=1, le=1024)
    """The tokens to draft in each step."""


_HAS_ITS_DRAFT = Rule(
    f"has(self.modelRef) || !(self.method in {list(speculation.NEED_A_MODEL)})",
    lambda s: s.model_ref or s.method not in speculation.NEED_A_MODEL,
    "this method needs a draft; declare it as a Model, and name that in modelRef",
)
_NO_IDLE_DRAFT = Rule(
    f"!has(self.modelRef) || !(self.method in {list(speculation.TAKE_NO_MODEL)})",
    lambda s: not s.model_ref or s.method not in speculation.TAKE_NO_MODEL,
    "this method uses no draft; remove modelRef",
)


class EngineSpec(ApiModel):
    image: Annotated[Image, _SUPPORTED] | None = None
    """A vLLM image, 0.32 or later. A tag is followed; the operator's default is kept until the next roll."""
    cert_secret_ref: Reference | None = None
    """A Secret whose `ca.crt` holds the certificates to trust when resolving the image's tag."""
    dtype: Literal["auto", "half", "float16", "bfloat16", "float", "float32"] = "auto"
    """The type of weights and activations."""
    kv_cache_dtype: Word = "auto"
    """The type of cached state, such as `fp8`."""
    quantization: Word | None = None
    """The quantization method; the model's own by default."""
    block_size: int | None = Field(None, ge=1, le=8192)
    """Tokens in a cache block; vLLM's choice by default."""
    tensor_parallel_size: int = Field(1, ge=1, le=64)
    """The GPUs over which each layer is split."""
    pipeline_parallel_size: int = Field(1, ge=1, le=64)
    """The stages into which the layers are split. An engine takes this times `tensorParallelSize` GPUs."""
    nodes: int = Field(1, ge=1, le=64)
    """The pods that make up one engine. They share its GPUs evenly; request one pod's in `resources`."""
    data_parallel_size: int = Field(1, ge=1, le=64)
    """Ranks, each with a pool of its own. They multiply the GPUs that an engine takes."""
    max_model_len: Length | None = None
    """The longest sequence, as `4096` or `32K`; `auto` for the longest that fits. The model's by default."""
    speculative: Annotated[Speculative, _HAS_ITS_DRAFT, _NO_IDLE_DRAFT] | None = None
    """Speculative decoding. Its other options go in `args`, as `--speculative-config`."""
    rewrites: tuple[Rewrite, ...] = Field((), max_length=8)
    """Changes to each request that take clients' noise out of its prompt. They are part of the identity."""
    max_loras: int = Field(0, ge=0, le=1024)
    """Adapters in one batch. Above zero, Adapters are served."""
    max_cpu_loras: int | None = Field(None, ge=1, le=4096)
    """Adapters kept in host memory; `maxLoras` by default."""
    max_lora_rank: Literal[1, 8, 16, 32, 64, 128, 256, 320, 512] = 16
    """The highest rank that an adapter may have."""
    args: Annotated[tuple[Arg, ...], Field(max_length=_MAX_ARGS), _STARTS_WITH_FLAG, _REPEATS_ITS_VALUE] = ()
    """More vLLM flags. All but those known to be harmless are part of the identity."""
    env: Annotated[tuple[Annotated[Variable, _SEEN, _ONE_VALUE], ...], Field(max_length=64), _DISTINCT] = ()
    """More variables. All but those known to be harmless are part of the identity."""

    @property
    def draft_name(self) -> str | None:
        return self.speculative.model_ref.name if self.speculative and self.speculative.model_ref else None


Engine = Annotated[
    EngineSpec,
    Rule(
        "!has(self.maxCpuLoras) || (self.maxLoras > 0 && self.maxCpuLoras >= self.maxLoras)",
        lambda e: e.max_cpu_loras is None or 0 < e.max_loras <= e.max_cpu_loras,
        "maxCpuLoras needs maxLoras, and must not be below it",
    ),
    Rule(
        "!has(self.nodes) || self.dataParallelSize > 1"
        " || self.tensorParallelSize * self.pipelineParallelSize % self.nodes == 0",
        lambda e: (
            e.data_parallel_size > 1 or e.tensor_parallel_size * e.pipeline_parallel_size % e.nodes == 0
        ),
        "nodes must divide tensorParallelSize times pipelineParallelSize; set pipelineParallelSize to nodes",
    ),
    Rule(
        "!has(self.nodes) || self.dataParallelSize == 1 || self.dataParallelSize % self.nodes == 0",
        lambda e: e.data_parallel_size == 1 or e.data_parallel_size % e.nodes == 0,
        "each pod holds whole ranks; set dataParallelSize to a multiple of nodes, or to 1",
    ),
]
