"""The allow-list of routes. Whatever is not in `ALLOWED` never reaches vLLM.

`REFUSED` only adds a reason to the answer, and lets a test find a route that nobody has decided.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from kvscope_runtime.gate.access import fields
from kvscope_runtime.gate.access.errors import Refusal

HEALTH = "/health"
MODELS = "/v1/models"


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    fields: frozenset[str] = frozenset()
    """Those that pass unchanged. `fields.SCOPED` and `fields.REFUSED` hold for every route."""
    batched: tuple[str, ...] = ()
    """The fields that may list several prompts."""
    refused: frozenset[str] = frozenset()
    """Of `fields.IGNORED_BY_VLLM`."""


_POOLING = Route("POST", fields.POOLING, ("input",))
_SCORING = Route(
    "POST", fields.SCORING, ("queries", "documents", "items", "text_1", "text_2", "data_1", "data_2")
)

ALLOWED = {
    HEALTH: Route("GET"),
    MODELS: Route("GET"),
    "/version": Route("GET"),
    "/v1/chat/completions": Route("POST", fields.CHAT),
    "/v1/chat/completions/batch": Route("POST", fields.CHAT_BATCH, ("messages",)),
    "/v1/completions": Route("POST", fields.COMPLETION, ("prompt",)),
    "/v1/responses": Route("POST", fields.RESPONSES, refused=frozenset({"conversation"})),
    "/v1/messages": Route("POST", fields.MESSAGES),
    "/v1/messages/count_tokens": Route("POST", fields.MESSAGES),
    "/tokenize": Route("POST", fields.TOKENIZE),
    "/detokenize": Route("POST", fields.TOKENIZE),
    **dict.fromkeys(("/v1/embeddings", "/classify", "/pooling"), _POOLING),
    **dict.fromkeys(("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"), _SCORING),
}

REFUSED = {
    "it picks an API by the shape of the body; call that API's own route": "/invocations",
    "its requests are not isolated between tenants": """
        /cohere/v2/chat /v2/embed /v1/audio/transcriptions /v1/audio/translations /v1/realtime
        /generative_scoring /v1/decisions /v1/systemone
    """,
    "it serves disaggregated deployments, whose parts trust each other's input": """
        /inference/v1/generate /inference/v1/render_fingerprint /v1/*/render /v1/*/derender /kv_event_sources
    """,
    "the Responses store has no owners, so it is off; send the conversation in `input`": "/v1/responses/*",
    "adapters are declared as Adapter resources": """
        /v1/load_lora_adapter /v1/unload_lora_adapter /adapters /adapters/*
    """,
    "it shows what all tenants do; metrics and probes are on the admin port": """
        /metrics /load /ping /ready /readyz /health_generate /server_info /tokenizer_info
    """,
    "it describes routes that are not served": "/openapi.json /docs /docs/oauth2-redirect /redoc /static",
    "it controls the engine for all tenants": """
        /abort_requests /inference/v1/abort_requests /collective_rpc /pause /resume /is_paused
        /sleep /wake_up /is_sleeping
        /release_kv_cache_memory /reset_prefix_cache /reset_mm_cache /reset_encoder_cache
        /start_profile /stop_profile /scale_elastic_ep /is_scaling_elastic_ep /get_world_size
        /init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update
        /start_draft_weight_update /update_weights /finish_weight_update /update_weight_version
        /weight_checker /weight_info /checkpoint/prepare /checkpoint/restore /checkpoint/status
        /fault_tolerance/apply /fault_tolerance/status /v1/fault_tolerance/apply /v1/fault_tolerance/status
    """,
}

ABSENT = {
    "/v1/responses/input_tokens": "Count with /tokenize or /v1/messages/count_tokens",
    "/v1/responses/compact": "Have the client summarize the conversation with an ordinary request",
    "/v1/conversations": "Send the conversation in `input`",
}
"""OpenAI's routes that no reviewed vLLM has, with remedies. If a release adds one, it counts as undecided."""


def reason_refused(path: str) -> str | None:
    if path in ABSENT:
        return None
    for reason, patterns in REFUSED.items():
        if any(fnmatchcase(path, pattern) for pattern in patterns.split()):
            return reason
    return None


def find(method: str, path: str) -> Route:
    route = ALLOWED.get(path)
    if route is None:
        if reason := reason_refused(path):
            raise Refusal(403, "route_refused", f"kvscope does not serve this route: {reason}.")
        if remedy := ABSENT.get(path):
            message = f"No release of vLLM that kvscope has reviewed has this route. {remedy}."
            raise Refusal(404, "route_unknown", message)
        raise Refusal(404, "route_unknown", f"No such route. These are served: {', '.join(ALLOWED)}.")
    if method != route.method:
        raise Refusal(405, "method_not_allowed", f"{path} takes {route.method}.")
    return route
