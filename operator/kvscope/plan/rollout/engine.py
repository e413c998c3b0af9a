"""From a CacheNamespace's `engine` to identity inputs and vLLM's command line."""

import json
from collections.abc import Iterator

from kvscope.api.engine import AUTO_LENGTH, MAX_LENGTH, EngineSpec, flag_name, release_of, tokens_in
from kvscope.api.model import ResolvedModel
from kvscope.plan.core.lookups import files_of
from kvscope.plan.core.stored import Version
from kvscope.plan.core.verdicts import Blocked, stalled
from kvscope.plan.rollout import spanning, speculation
from kvscope.plan.rollout.flags import extra_flags, keys_of, value_of
from kvscope_runtime.contract import engine_options as options
from kvscope_runtime.contract import engine_releases as releases
from kvscope_runtime.contract import features, identity
from kvscope_runtime.contract.files import holds, part_of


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
    if (length := _length(engine)) not in (None, AUTO_LENGTH) and length not in range(1, MAX_LENGTH + 1):
        raise _invalid(
            f"spec.engine.maxModelLen: that is {length:,} tokens; give 1 to {MAX_LENGTH:,}, or auto"
        )
    for mistake in (*speculation.mistakes(engine), *spanning.mistakes(engine)):
        raise _invalid(mistake)


def check_against(engine: EngineSpec, model: ResolvedModel) -> None:
    if model.chat_template is not None and value_of("chat-template", extra_flags(engine)) is not None:
        raise _invalid("spec.engine.args: remove --chat-template, or the Model's chatTemplate")
    if mistake := speculation.missing_draft(engine, files_of(model)):
        raise _invalid(mistake)


def needed_to_start(engine: EngineSpec, version: Version) -> Iterator[str]:
    """The features without which a runtime would start some other engine than the identity describes."""
    model, flags = version.model, extra_flags(engine)
    pinned = [*files_of(model), *(files_of(model.tokenizer) if model.tokenizer else ())]
    named = [value_of(name, flags) for name in options.PATH_FLAGS]
    nested = keys_of("structured-outputs-config", flags).get("reasoning_parser_plugin")
    if engine.data_parallel_size > 1:
        yield features.RANKS
    if engine.rewrites:
        yield features.REWRITES
    if engine.nodes > 1:
        yield features.GROUPS
    if version.draft:
        yield features.DRAFT_MODELS
    if any(part_of(file.path) is None for file in model.files):
        yield features.INCLUDED_FILES
    if value_of("chat-template", flags) or any(holds(pinned, str(name)) for name in (*named, nested) if name):
        yield features.NAMED_FILES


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
    if folder := speculation.draft_folder(engine):
        yield (
            ("speculative",),
            f"has no modelRef, so it needs vLLM 0.36 and {folder}/ in the Model's source.include",
        )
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
        identity.TENSOR_PARALLEL_SIZE: _several(engine.tensor_parallel_size),
        identity.PIPELINE_PARALLEL_SIZE: _several(engine.pipeline_parallel_size),
        identity.NODES: _several(engine.nodes),
        identity.DATA_PARALLEL_SIZE: _several(engine.data_parallel_size),
        identity.MAX_MODEL_LEN: _length(engine),
        identity.SPECULATIVE_METHOD: engine.speculative and engine.speculative.method,
        identity.SPECULATIVE_TOKENS: engine.speculative and engine.speculative.num_tokens,
        identity.REWRITES: ",".join(sorted(set(engine.rewrites))) or None,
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
        "pipeline-parallel-size": _several(engine.pipeline_parallel_size),
        "nnodes": _several(engine.nodes),
        "data-parallel-size": _several(engine.data_parallel_size),
        "max-model-len": _length(engine),
        "spec-method": engine.speculative and engine.speculative.method,
        "spec-tokens": engine.speculative and engine.speculative.num_tokens,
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


def _several(count: int) -> int | None:
    return count if count > 1 else None


def _length(engine: EngineSpec) -> int | None:
    return None if engine.max_model_len is None else tokens_in(engine.max_model_len)


def _invalid(message: str) -> Blocked:
    return Blocked(stalled("InvalidSpec", message))
