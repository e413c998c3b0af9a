"""From a CacheNamespace's `engine` to identity inputs and vLLM's command line."""

import json
from typing import NamedTuple

from kvscope.api import engine_options as options
from kvscope.api.engine import EngineSpec, flag_name
from kvscope.plan.core.verdicts import Blocked, stalled
from kvscope_runtime.contract import identity


class Flag(NamedTuple):
    name: str
    words: tuple[str, ...]
    """The flag, spelled with dashes and without its value, and then its values."""


def extra_flags(engine: EngineSpec) -> list[Flag]:
    """Sorted by name, and pods get them so: reordering or respelling `args` then changes nothing."""
    flags: list[Flag] = []
    for arg in engine.args:
        name = flag_name(arg)
        if name is not None:
            head, equals, value = arg.partition("=")
            spelled = f"--{name}{head[len(name) + 2 :]}"
            flags.append(Flag(name, (spelled, value) if equals else (spelled,)))
        elif flags:
            flags[-1] = Flag(flags[-1].name, (*flags[-1].words, arg))
    return sorted(flags, key=lambda flag: flag.name)


def check(engine: EngineSpec) -> None:
    """Repeats the CRD's refusals, and adds abbreviations, which vLLM's parser accepts."""
    for flag in extra_flags(engine):
        if flag.name in options.HARMLESS_FLAGS:
            continue
        meant = (name for name in sorted(options.REFUSED_FLAGS, key=len) if name.startswith(flag.name))
        if refused := next(meant, None):
            reason = options.REFUSED_FLAGS[refused]
            raise _invalid(f"spec.engine.args: remove --{flag.name}: --{refused} {reason}")
    for variable in engine.env:
        if reason := options.REFUSED_VARIABLES.get(variable.name, ""):
            raise _invalid(f"spec.engine.env: remove {variable.name}: it {reason}")
        if variable.value_from and not options.is_harmless_variable(variable.name):
            raise _invalid(f"spec.engine.env: give {variable.name} a literal value in place of valueFrom")


def identity_inputs(engine: EngineSpec, *, image: str) -> dict[str, str]:
    settings = {
        identity.IMAGE: image.rpartition("@")[2],
        identity.DTYPE: engine.dtype,
        identity.KV_CACHE_DTYPE: engine.kv_cache_dtype,
        identity.QUANTIZATION: engine.quantization,
        identity.BLOCK_SIZE: engine.block_size,
        identity.TENSOR_PARALLEL_SIZE: engine.tensor_parallel_size
        if engine.tensor_parallel_size > 1
        else None,
        identity.MAX_MODEL_LEN: engine.max_model_len,
        identity.MAX_LORA_RANK: engine.max_lora_rank if engine.max_loras else None,
    }
    inputs = {name: str(value) for name, value in settings.items() if value not in (None, "auto")}
    uses: dict[str, list[tuple[str, ...]]] = {}
    for flag in extra_flags(engine):
        if flag.name not in options.HARMLESS_FLAGS:
            uses.setdefault(flag.name, []).append(flag.words)
    inputs |= {identity.ARG + name: json.dumps(words) for name, words in uses.items()}
    return inputs | {
        identity.ENV + variable.name: variable.value or ""
        for variable in engine.env
        if not options.is_harmless_variable(variable.name)
    }


def command_line(engine: EngineSpec) -> list[str]:
    settings = {
        "dtype": engine.dtype,
        "kv-cache-dtype": engine.kv_cache_dtype,
        "quantization": engine.quantization,
        "block-size": engine.block_size,
        "tensor-parallel-size": engine.tensor_parallel_size,
        "max-model-len": engine.max_model_len,
    }
    args = []
    if engine.max_loras:
        args.append("--enable-lora")
        settings["max-loras"] = engine.max_loras
        settings["max-cpu-loras"] = engine.max_cpu_loras
        settings["max-lora-rank"] = engine.max_lora_rank
    args += [f"--{name}={value}" for name, value in settings.items() if value is not None]
    for flag in extra_flags(engine):
        args += ["=".join(flag.words)] if len(flag.words) == 2 else flag.words
    return args


def _invalid(message: str) -> Blocked:
    return Blocked(stalled("InvalidSpec", message))
