"""vLLM's flags and variables: those that kvscope refuses, those that it sets, and the check of the identity.

The operator refuses the same by name, when a spec is applied. Here they are judged as vLLM has parsed them,
so no spelling, abbreviation or default of the image gets by.
"""

from argparse import Namespace
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from kvscope_runtime.contract import identity
from kvscope_runtime.contract.bundle import Bundle
from kvscope_runtime.contract.files import content_digest
from kvscope_runtime.contract.pod import SERVING_PORT
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.vllm_bridge.api_server import link
from kvscope_runtime.vllm_bridge.compat import releases

_AROUND = "would let requests or state pass around the gate"
_LOGS = "would write prompts to the log"

REFUSED_FLAGS = {
    "is set by kvscope": """
        model model_tag tokenizer chat_template served_model_name hf_config_path host port uds api_key
        middleware scheduler_cls lora_modules default_mm_loras
    """,
    "could change the computation unseen": "config allowed_local_media_path enable_sleep_mode",
    "would run a caller's own template or tensors": "trust_request_chat_template enable_prompt_embeds",
    _AROUND: """
        grpc grpc_port headless kv_transfer_config kv_events_config kv_offloading_size ec_transfer_config
        api_server_count data_parallel_size
    """,
    _LOGS: "enable_log_requests enable_log_outputs",
}
REFUSED_VARIABLES = {
    _AROUND: """
        VLLM_API_KEY VLLM_USE_RUST_FRONTEND VLLM_SERVER_DEV_MODE VLLM_ENABLE_RESPONSES_API_STORE
        VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_MEDIA_CACHE VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
        VLLM_USE_SIMPLE_KV_OFFLOAD
    """,
    _LOGS: "VLLM_DEBUG_LOG_API_SERVER_RESPONSE",
    "would hide kvscope's metrics": "PROMETHEUS_MULTIPROC_DIR",
}
DEFAULT_VARIABLES = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # vLLM's watch on a TLS certificate ends with the first file that the kubelet replaces. Polling goes on.
    "WATCHFILES_FORCE_POLLING": "true",
    # A redirect would lead away from the allowed domains.
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
    # Compiled grammars are cached by schema alone, so timing would tell which schemas others have used.
    "VLLM_XGRAMMAR_CACHE_MB": "0",
}
# To vLLM, no list means every host, the pod's own admin port included. It quotes the list when it refuses.
NO_MEDIA_DOMAINS = ["none: send a data URL, or ask for the host to be added to --allowed-media-domains"]

_IDENTITY_FLAGS = {
    identity.DTYPE: "dtype",
    identity.KV_CACHE_DTYPE: "kv_cache_dtype",
    identity.QUANTIZATION: "quantization",
    identity.BLOCK_SIZE: "block_size",
    identity.TENSOR_PARALLEL_SIZE: "tensor_parallel_size",
    identity.MAX_MODEL_LEN: "max_model_len",
    identity.MAX_LORA_RANK: "max_lora_rank",
}


def prepare_environment(variables: MutableMapping[str, str]) -> None:
    """Must come before vLLM is imported."""
    for reason, names in REFUSED_VARIABLES.items():
        for name in names.split():
            if variables.get(name, "") not in ("", "0"):
                raise Unfit(f"The variable {name} {reason}. Remove it from engine.env, or from the image.")
    for name, value in DEFAULT_VARIABLES.items():
        variables.setdefault(name, value)


def parse(flags: Sequence[str]) -> Namespace:
    """vLLM's arguments, with those that differ from their defaults listed in `kvscope_given`."""
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise Unfit(f"vLLM does not take these flags: {message}. Correct engine.args.")

    if any(flag.partition("=")[0] == "--config" for flag in flags):
        raise Unfit("--config could change the computation unseen. List the flags in engine.args.")
    parser = _cli().make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse
    args: Namespace = parser.parse_args(list(flags))
    defaults = vars(parser.parse_args([]))
    args.kvscope_given = {name for name, value in vars(args).items() if value != defaults.get(name)}
    for reason, names in REFUSED_FLAGS.items():
        for name in args.kvscope_given.intersection(names.split()):
            raise Unfit(f"--{name.replace('_', '-')} {reason}. Remove it from engine.args.")
    _check_isolation(hash_algorithm=args.prefix_caching_hash_algo, speculation=args.speculative_config or {})
    return args


def check_identity(args: Namespace, inputs: Mapping[str, str]) -> None:
    for key, name in _IDENTITY_FLAGS.items():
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
    args.model = str(store.folder(content_digest(version.model)))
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
    if args.enable_lora and releases.mixes_up_adapters():
        if args.worker_extension_cls:
            raise Unfit("kvscope needs --worker-extension-cls on this build. Remove it from engine.args.")
        args.worker_extension_cls = "kvscope_runtime.vllm_bridge.worker.cpu_lora.Extension"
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
        "a KV connector": config.kv_transfer_config is not None,
        "an encoder-cache connector": config.ec_transfer_config is not None,
        "KV events": events is not None and events.enable_kv_cache_events,
    }.items():
        if is_on:
            raise Unfit(f"The engine has {what} on, which {_AROUND}. Remove what enables it from `engine`.")
    speculation = config.speculative_config
    _check_isolation(
        hash_algorithm=config.cache_config.prefix_caching_hash_algo,
        speculation=vars(speculation) if speculation else {},
    )
    # The block size is left out: vLLM rounds it up to suit a hybrid model's state.
    for key, value in {
        identity.TENSOR_PARALLEL_SIZE: config.parallel_config.tensor_parallel_size,
        identity.MAX_MODEL_LEN: config.model_config.max_model_len,
        identity.DTYPE: str(config.model_config.dtype).removeprefix("torch."),
    }.items():
        declared = inputs.get(key, str(value))
        if {"half": "float16", "float": "float32"}.get(declared, declared) != str(value):
            raise Unfit(f"The engine runs with {value}, but {key} is {declared}. Set it to {value}.")


def _check_isolation(*, hash_algorithm: str | None, speculation: Mapping[str, Any]) -> None:
    if not (hash_algorithm or "sha256").startswith("sha256"):
        raise Unfit(f"Block hashes by {hash_algorithm} can collide. Remove --prefix-caching-hash-algo.")
    if speculation.get("method") == "suffix" and speculation.get("suffix_decoding_max_cached_requests") != 0:
        raise Unfit(
            "Suffix decoding drafts from other tenants' responses. "
            "Set suffix_decoding_max_cached_requests to 0 in --speculative-config."
        )


def _cli() -> Any:
    return releases.module("vllm.entrypoints.common.cli_args", "vllm.entrypoints.launchers.cli_args")
