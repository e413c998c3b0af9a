"""What kvscope knows of vLLM's flags and variables: refused, harmless, or (all the rest) identity."""


def _table(reasons: dict[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in reasons.items() for name in names.split()}


REFUSED_FLAGS = _table(
    {
        "has a field of its own in the CacheNamespace, Model or Adapter": """
            dtype kv-cache-dtype quantization block-size tensor-parallel-size max-model-len enable-lora
            no-enable-lora max-loras max-cpu-loras max-lora-rank kv-cache-memory-bytes shutdown-timeout
            served-model-name model tokenizer revision code-revision tokenizer-revision hf-config-path
            hf-token chat-template lora-modules default-mm-loras api-key ssl-certfile ssl-keyfile
        """,
        "is set by kvscope, which needs it to isolate callers": """
            host port uds root-path middleware scheduler-cls enable-prefix-caching no-enable-prefix-caching
            prefix-caching-hash-algo no-enable-prompt-tokens-details
        """,
        "could change the computation unseen": """
            config enable-sleep-mode weight-transfer-config allowed-local-media-path
        """,
        "would let state or requests pass around the gate": """
            kv-transfer-config kv-events-config kv-offloading-size kv-offloading-backend ec-transfer-config
            ec-events-config aux-output-config mm-tensor-refs-config grpc grpc-port headless tokens-only
            enable-scale-out tool-server
        """,
        "would write prompts to the log": "enable-log-requests enable-log-outputs",
        "starts several servers or engines in one pod; use replicas": """
            api-server-count data-parallel-size data-parallel-size-local data-parallel-rank
            data-parallel-start-rank data-parallel-external-lb data-parallel-hybrid-lb
            data-parallel-multi-port-external-lb enable-elastic-ep nnodes
        """,
    }
)

# These change speed, logging or how a response is laid out, but not the state that given tokens compute.
HARMLESS_FLAGS = frozenset(
    """
    gpu-memory-utilization device-memory-utilization num-gpu-blocks-override max-num-seqs
    max-num-batched-tokens max-num-queued-reqs max-num-queued-tokens scheduling-policy async-scheduling
    no-async-scheduling stream-interval watermark max-logprobs max-parallel-loading-workers
    safetensors-load-strategy use-tqdm-on-load no-use-tqdm-on-load enable-auto-tool-choice tool-call-parser
    reasoning-parser response-role enable-prompt-tokens-details enable-force-include-usage
    enable-request-id-headers enable-server-load-tracking sse-keep-alive-interval disable-log-stats
    log-level uvicorn-log-level disable-uvicorn-access-log disable-access-log-for-endpoints
    disable-fastapi-docs otlp-traces-endpoint collect-detailed-traces kv-cache-metrics enable-mfu-metrics
    allowed-origins allowed-methods allowed-headers allowed-media-domains ssl-ciphers
    """.split()  # noqa: SIM905
)

REFUSED_VARIABLES = _table(
    {
        "is set by kvscope, which needs it to run its runtime on pinned files": """
            PYTHONPATH PYTHONHOME HF_HUB_OFFLINE TRANSFORMERS_OFFLINE VLLM_USE_MODELSCOPE
            VLLM_MODEL_REDIRECT_PATH PROMETHEUS_MULTIPROC_DIR
        """,
        "is a credential; only the fetcher may hold one, through the source's secretRef": """
            HF_TOKEN HUGGING_FACE_HUB_TOKEN
        """,
        "would let state or requests pass around the gate": """
            VLLM_API_KEY VLLM_USE_RUST_FRONTEND VLLM_SERVER_DEV_MODE VLLM_ENABLE_RESPONSES_API_STORE
            VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_LORA_RESOLVER_CACHE_DIR VLLM_LORA_RESOLVER_HF_REPO_LIST
            VLLM_MEDIA_CACHE VLLM_USE_SIMPLE_KV_OFFLOAD VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
            VLLM_SKIP_MODEL_NAME_VALIDATION VLLM_DP_SIZE
        """,
        "would write prompts to the log": "VLLM_DEBUG_LOG_API_SERVER_RESPONSE VLLM_REQUEST_BODY_LOG_LEVEL",
    }
)

_HARMLESS_VARIABLES = frozenset(
    """
    VLLM_LOGGING_LEVEL VLLM_LOGGING_COLOR VLLM_LOGGING_PREFIX VLLM_LOG_STATS_INTERVAL VLLM_NO_USAGE_STATS
    VLLM_DO_NOT_TRACK DO_NOT_TRACK VLLM_HOST_IP VLLM_HTTP_TIMEOUT_KEEP_ALIVE VLLM_ENGINE_READY_TIMEOUT_S
    VLLM_WORKER_MULTIPROC_METHOD VLLM_ENABLE_V1_MULTIPROCESSING VLLM_CPU_OMP_THREADS_BIND OMP_NUM_THREADS
    NCCL_DEBUG NCCL_DEBUG_SUBSYS NCCL_SOCKET_IFNAME GLOO_SOCKET_IFNAME NO_COLOR
    HTTP_PROXY HTTPS_PROXY NO_PROXY
    """.split()  # noqa: SIM905
)
_TELEMETRY = "OTEL_"

HARMLESS_VARIABLE_CEL = (
    f"(self.name in {sorted(_HARMLESS_VARIABLES)} || self.name.startsWith('{_TELEMETRY}'))"
)


def is_harmless_variable(name: str) -> bool:
    return name in _HARMLESS_VARIABLES or name.startswith(_TELEMETRY)
