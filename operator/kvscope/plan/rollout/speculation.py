"""Checks `engine.speculative`, and the flags in `engine.args` that configure the same thing."""

from collections.abc import Iterator, Sequence

from kvscope.api.engine import EngineSpec
from kvscope.plan.rollout.flags import extra_flags, keys_of, value_of
from kvscope_runtime.contract import speculation
from kvscope_runtime.contract.files import File, holds

# Each sets one key of --speculative-config. Guides for earlier releases of vLLM have --speculative-model.
SHORTHANDS = {
    "spec-method": "method",
    "spec-tokens": "num_speculative_tokens",
    "spec-model": "model",
    "speculative-model": "model",
}


def mistakes(engine: EngineSpec) -> Iterator[str]:
    given, spec = _given(engine), engine.speculative
    if (draft := speculation.unpinned_draft(given)) is not None:
        yield f"spec.engine.args: the draft {draft!r} would not be pinned; {speculation.REMEDY}"
    if spec and (twice := [key for key in SHORTHANDS.values() if key in given]):
        yield f"spec.engine.args: engine.speculative sets the speculative option {twice[0]}; remove it here"
    if engine.draft_name and given.get("subfolder"):
        yield "spec.engine.args: remove the speculative option subfolder; set the draft's source.subPath"
    method = spec.method if spec else None
    if method == "suffix" and given.get("suffix_decoding_max_cached_requests") != 0:
        yield (
            "spec.engine.args: suffix decoding drafts from other tenants' responses; "
            "add --speculative-config.suffix_decoding_max_cached_requests=0"
        )


def draft_folder(engine: EngineSpec) -> str | None:
    """The folder of the target's own files in which vLLM would look for the draft."""
    spec = engine.speculative
    if spec is None or spec.model_ref:
        return None
    if folder := _given(engine).get("subfolder"):
        return str(folder)
    return spec.method if spec.method in speculation.MAY_USE_A_FOLDER else None


def missing_draft(engine: EngineSpec, model: Sequence[File]) -> str | None:
    if (folder := draft_folder(engine)) is None or holds(model, folder):
        return None
    return (
        f"spec.engine.speculative: there is no modelRef, and no folder {folder!r} among the Model's files; "
        f"{speculation.REMEDY}"
    )


def _given(engine: EngineSpec) -> dict[str, object]:
    flags = extra_flags(engine)
    whole = {flag.name for flag in flags if "speculative-config".startswith(flag.name)}
    others = [flag for flag in flags if flag.name not in whole]
    values = ((key, value_of(name, others)) for name, key in SHORTHANDS.items())
    return keys_of("speculative-config", flags) | {key: value for key, value in values if value is not None}
