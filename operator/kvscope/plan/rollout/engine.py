"""From a CacheNamespace's `engine` to identity inputs and vLLM's command line."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from kvscope.api.engine import EngineSpec, flag_name, release_of
from kvscope.plan.core.verdicts import Blocked, stalled
from kvscope_runtime.contract import engine_options as options
from kvscope_runtime.contract import engine_releases as releases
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
    needed = (flag for flag in flags if not options.only_repeats(flag.words[0][2:], flag.words[1:]))
    return sorted(needed, key=lambda flag: flag.name)


def check(engine: EngineSpec) -> None:
    """Repeats the CRD's refusals, and adds abbreviations, which vLLM's parser accepts."""
    for flag in extra_flags(engine):
        meant = [flag.name] if flag.name in options.FLAGS else sorted(options.FLAGS, key=len)
        for name in meant:
            if name.startswith(flag.name) and (reason := options.flag(name).reason):
                raise _invalid(f"spec.engine.args: remove --{flag.name}: --{name} {reason}")
    for variable in engine.env:
        option = options.variable(variable.name)
        if option.reason:
            raise _invalid(f"spec.engine.env: remove {variable.name}: it {option.reason}")
        if variable.value_from and option.verdict != "harmless":
            raise _invalid(f"spec.engine.env: give {variable.name} a literal value in place of valueFrom")
    if (release := release_of(engine.image or "")) and (why := releases.why_unsupported(release)):
        raise _invalid(f"spec.engine.image: vLLM {release} is not supported: {why}; use {releases.SUPPORTED}")


def doubts(engine: EngineSpec) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """What is allowed, since a newer vLLM may know it, but is more likely a mistake; each with its field."""
    unknown = f"is unknown to vLLM {releases.SUPPORTED}"
    for index, arg in enumerate(engine.args):
        if (name := flag_name(arg)) and not options.is_known_flag(name):
            near = options.nearest(name, options.FLAGS)
            yield ("args", index), f"--{name} {unknown}" + (f"; did you mean --{near}?" if near else "")
    for index, variable in enumerate(engine.env):
        if variable.name.startswith("VLLM_") and variable.name not in options.VARIABLES:
            near = options.nearest(variable.name, options.VARIABLES)
            yield ("env", index), f"{variable.name} {unknown}" + (f"; did you mean {near}?" if near else "")
    if (release := release_of(engine.image or "")) and not releases.is_reviewed(release):
        yield (
            ("image",),
            f"vLLM {release} is newer than {releases.SUPPORTED}, and will run as EngineUnreviewed",
        )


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
        if options.flag(flag.name).verdict != "harmless":
            uses.setdefault(flag.name, []).append(flag.words)
    inputs |= {identity.ARG + name: json.dumps(words) for name, words in uses.items()}
    return inputs | {
        identity.ENV + variable.name: variable.value or ""
        for variable in engine.env
        if options.variable(variable.name).verdict != "harmless"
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
