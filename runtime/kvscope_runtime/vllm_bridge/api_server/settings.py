"""vLLM's flags and variables: those that kvscope refuses, those that it sets, and the check of the identity.

The operator refuses by name, from the same table, when a spec is applied. Here they are judged as vLLM has
parsed them, so no spelling, abbreviation or default of the image gets by.
"""

import os
from argparse import Namespace
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from kvscope_runtime.contract import engine_options as options
from kvscope_runtime.contract import features, identity, speculation
from kvscope_runtime.contract.bundle import Bundle
from kvscope_runtime.contract.files import content_digest
from kvscope_runtime.contract.pod import NEEDS_FLAG, SERVING_PORT
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.vllm_bridge.api_server import link, named_files
from kvscope_runtime.vllm_bridge.compat import hooks, releases, tier_settings, wire
from kvscope_runtime.vllm_bridge.compat.patches import Patches

WORKER_EXTENSION = "kvscope_runtime.vllm_bridge.worker.extension.Extension"
_OFF = ("", "0", "false")

DEFAULT_VARIABLES = {
    # That front end runs no Python middleware, and vLLM may come to choose it by itself.
    "VLLM_USE_RUST_FRONTEND": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # vLLM's watch on a TLS certificate ends with the first file that the kubelet replaces. Polling goes on.
    "WATCHFILES_FORCE_POLLING": "true",
    # A redirect would lead away from the allowed domains.
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
    # Compiled grammars are cached by schema alone, so timing would tell which schemas others have used.
    "VLLM_XGRAMMAR_CACHE_MB": "0",
    # Its warnings quote the caller's grammar, past Python's logging.
    "LLGUIDANCE_LOG_LEVEL": "0",
}
# To vLLM, no list means every host, the pod's own admin port included. It quotes the list when it refuses.
NO_MEDIA_DOMAINS = ["none: send a data URL, or ask for the host to be added to --allowed-media-domains"]

_IDENTITY_FLAGS = {
    identity.DTYPE: "dtype",
    identity.KV_CACHE_DTYPE: "kv_cache_dtype",
    identity.QUANTIZATION: "quantization",
    identity.BLOCK_SIZE: "block_size",
    identity.TENSOR_PARALLEL_SIZE: "tensor_parallel_size",
    identity.NODES: "nnodes",
    identity.DATA_PARALLEL_SIZE: "data_parallel_size",
    identity.MAX_MODEL_LEN: "max_model_len",
    identity.MAX_LORA_RANK: "max_lora_rank",
}
# Without their fields, these may be among `engine.args`.
_OPTIONAL_FLAGS = {
    identity.SPECULATIVE_METHOD: "spec_method",
    identity.SPECULATIVE_TOKENS: "spec_tokens",
    identity.PIPELINE_PARALLEL_SIZE: "pipeline_parallel_size",
}


def prepare_environment(variables: MutableMapping[str, str]) -> None:
    """Must come before vLLM is imported."""
    for name, value in variables.items():
        option = options.variable(name)
        if option.verdict == "refused" and value.lower() not in _OFF:
            raise Unfit(f"The variable {name} {option.reason}. Remove it from engine.env, or from the image.")
    for name, value in DEFAULT_VARIABLES.items():
        variables.setdefault(name, value)


def new_parser() -> Any:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return _cli().make_arg_parser(FlexibleArgumentParser())


def parse(flags: Sequence[str]) -> Namespace:
    """vLLM's arguments, with those that differ from their defaults listed in `kvscope_given`."""

    def refuse(message: str) -> NoReturn:
        given = (flag[2:].partition("=")[0].partition(".")[0] for flag in flags if flag.startswith("--"))
        near = (options.nearest(name, options.FLAGS) for name in given if not options.is_known_flag(name))
        hints = "".join(f" Did you mean --{name}?" for name in near if name)
        raise Unfit(f"vLLM does not take these flags: {message}.{hints} Correct engine.args.")

    if any(flag.partition("=")[0] == "--config" for flag in flags):
        raise Unfit("--config could change the computation unseen. List the flags in engine.args.")
    flags = _without_needs(flags)
    parser = new_parser()
    parser.error = refuse
    args: Namespace = parser.parse_args(list(flags))
    defaults = vars(parser.parse_args([]))
    args.kvscope_given = {name for name, value in vars(args).items() if value != defaults.get(name)}
    for dest in sorted(args.kvscope_given):
        value = getattr(args, dest)
        name = ("no-" if value is False else "") + dest.removesuffix("_tag").replace("_", "-")
        repeats = options.only_repeats(name, () if value is True else (str(value),))
        if options.flag(name).verdict == "refused" and not repeats:
            raise Unfit(f"--{name} {options.flag(name).reason}. Remove it from engine.args.")
    drafting = _speculative_config(args)
    if (draft := speculation.unpinned_draft(drafting)) is not None:
        raise Unfit(f"engine.args names the draft {draft!r}, which is not pinned; {speculation.REMEDY}.")
    _check_isolation(hash_algorithm=args.prefix_caching_hash_algo, drafting=drafting)
    return args


def _without_needs(flags: Sequence[str]) -> list[str]:
    needs = {flag: flag.partition("=")[2] for flag in flags if flag.startswith(f"{NEEDS_FLAG}=")}
    if lacking := sorted(set(needs.values()) - set(features.ALL)):
        raise Unfit(
            f"This runtime is older than the feature {lacking[0]}. "
            "Remove runtime.image from the CacheNamespace, or set it to the operator's image."
        )
    return [flag for flag in flags if flag not in needs]


def _speculative_config(args: Namespace) -> dict[str, Any]:
    given = args.speculative_config or {}
    if not isinstance(given, dict):
        raise Unfit("--speculative-config must be a JSON object. Correct engine.args.")
    shorthands = {"method": args.spec_method, "model": args.spec_model}
    config = {key.replace("-", "_"): value for key, value in given.items()}
    return config | {key: value for key, value in shorthands.items() if value is not None}


def check_identity(args: Namespace, inputs: Mapping[str, str]) -> None:
    declared = {key: name for key, name in _OPTIONAL_FLAGS.items() if key in inputs}
    for key, name in (_IDENTITY_FLAGS | declared).items():
        value = getattr(args, name)
        if str(value) != inputs[key] if key in inputs else name in args.kvscope_given:
            raise Unfit(
                f"vLLM was given {name}={value}, but the identity has {key}={inputs.get(key, 'unset')}. "
                "Change it in the CacheNamespace, and let nothing else edit the pod."
            )


def complete(args: Namespace, bundle: Bundle, *, store: StoreView, scratch: Path, host: str) -> None:
    """Adds what kvscope decides. Prefix caching keeps vLLM's default: on wherever the model allows it."""
    from vllm.logger import configure_logging_from_args

    version = bundle.version
    named_files.locate(args, version, store)
    args.model = str(store.folder(content_digest(version.model)))
    if version.draft is not None:
        args.spec_model = str(store.folder(content_digest(version.draft)))
    if version.tokenizer is not None:
        args.tokenizer = str(store.folder(content_digest(version.tokenizer)))
    if version.chat_template is not None:
        template = scratch / "chat_template.jinja"
        template.write_text(version.chat_template, encoding="utf-8")
        args.chat_template = str(template)
    args.served_model_name = list(bundle.served_names)
    args.host, args.port = host, SERVING_PORT
    args.scheduler_cls = link.SCHEDULER_CLS
    args.prefix_caching_hash_algo = args.prefix_caching_hash_algo or "sha256"
    args.enable_prompt_tokens_details = True
    args.allowed_media_domains = args.allowed_media_domains or NO_MEDIA_DOMAINS
    # The record replaces the access log, which would print query strings and any key in them.
    args.disable_uvicorn_access_log = True
    os.environ[wire.ENV_USER_EXTENSION] = args.worker_extension_cls or ""
    args.worker_extension_cls = WORKER_EXTENSION
    if args.data_parallel_size > 1 and args.nnodes == 1:
        os.environ[wire.ENV_LOCAL_RANKS] = "1"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # If vLLM's offloading does not fit, the scheduler finds the same, and reports the tiers as off.
    if (memory := tier_settings.memory_bytes()) and not Patches().misfit(hooks.OFFLOAD):
        engine_bytes = memory * args.nnodes // args.data_parallel_size
        args.kv_transfer_config = tier_settings.transfer_config(engine_bytes)
    if args.enable_lora:
        # An adapter's NaN must end its own request, and never the engine.
        os.environ |= {"VLLM_COMPUTE_NANS_IN_LOGITS": "1", "VLLM_RAISE_ON_LOGIT_NANS": "0"}
    del args.kvscope_given
    configure_logging_from_args(args)
    try:
        _cli().validate_parsed_serve_args(args)
    except (TypeError, ValueError) as error:
        raise Unfit(f"vLLM does not take these flags: {error}. Correct engine.args.") from error


def check_engine(config: Any, inputs: Mapping[str, str]) -> None:
    """Judges the `VllmConfig` that the engine runs, after the platform and the model have had their say."""
    events = config.kv_events_config
    for what, is_on in {
        "a KV connector": tier_settings.has_foreign_connector(config),
        "an encoder-cache connector": config.ec_transfer_config is not None,
        "KV events": events is not None and events.enable_kv_cache_events,
    }.items():
        if is_on:
            raise Unfit(f"The engine has {what} on, past the gate. Remove what enables it from `engine`.")
    drafting = config.speculative_config
    _check_isolation(
        hash_algorithm=config.cache_config.prefix_caching_hash_algo,
        drafting=vars(drafting) if drafting else {},
    )
    # The block size is left out: vLLM rounds it up to suit a hybrid model's state.
    for key, value in {
        identity.TENSOR_PARALLEL_SIZE: config.parallel_config.tensor_parallel_size,
        identity.DATA_PARALLEL_SIZE: config.parallel_config.data_parallel_size,
        identity.MAX_MODEL_LEN: config.model_config.max_model_len,
        identity.DTYPE: str(config.model_config.dtype).removeprefix("torch."),
    }.items():
        declared = inputs.get(key, str(value))
        # A length of -1 leaves it to vLLM.
        if {"half": "float16", "float": "float32", "-1": str(value)}.get(declared, declared) != str(value):
            raise Unfit(f"The engine runs with {value}, but {key} is {declared}. Set it to {value}.")


def _check_isolation(*, hash_algorithm: str | None, drafting: Mapping[str, Any]) -> None:
    if not (hash_algorithm or "sha256").startswith("sha256"):
        raise Unfit(f"Block hashes by {hash_algorithm} can collide. Remove --prefix-caching-hash-algo.")
    if drafting.get("method") == "suffix" and drafting.get("suffix_decoding_max_cached_requests") != 0:
        raise Unfit(
            "Suffix decoding drafts from other tenants' responses. "
            "Set suffix_decoding_max_cached_requests to 0 in --speculative-config."
        )


def _cli() -> Any:
    return releases.module("vllm.entrypoints.common.cli_args", "vllm.entrypoints.launchers.cli_args")
