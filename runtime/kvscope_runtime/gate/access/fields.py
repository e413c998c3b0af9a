"""The decision on every request field of every allowed route: allowed, scoped or refused.

A field is allowed when it only shapes the caller's own prompt, sampling or response. The prompt's tokens and
media are what the cache is keyed by, so no such field can reach another's state.
"""

from collections.abc import Set
from typing import Any

from kvscope_runtime.gate.access.errors import Refusal

SCOPED = frozenset({"model", "cache_salt", "request_id", "session_id"})
"""The engine sees these only within the caller's scope."""

REFUSED = {
    "kv_transfer_params": "it can replace the prompt and forge cached tokens",
    "ec_transfer_params": "it names encoder state outside the caller's scope",
    "vllm_xargs": "it reaches engine extensions unchecked",
    "prompt_embeds": "the engine would load a tensor file from the caller",
    "chat_template": "the template is part of the model's identity",
    "priority": "it would put one tenant ahead of the others",
    "previous_response_id": "the Responses store is off; send the conversation in `input`",
    "background": "the Responses store is off",
    "data": "it reaches an engine plugin unchecked",
}
IGNORED_BY_VLLM = {
    "conversation": "vLLM keeps no conversations, and would answer without the earlier turns; "
    "send them in `input`",
}
"""Refused on the routes that name them, since the answer would be wrong with nothing to show for it."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TRUNCATION = _names("truncate_prompt_tokens truncation_side add_special_tokens")
# vLLM itself refuses the two media arguments unless a flag allows them, and then hashes them with the item.
_TEMPLATE = _names("""
    messages add_generation_prompt continue_final_message chat_template_kwargs
    media_io_kwargs mm_processor_kwargs
""")
_GENERATION = _names("stream temperature top_p top_k watermarking mm_payload return_mm_kwargs")
_SAMPLING = _GENERATION | _names("""
    user seed stop stop_token_ids ignore_eos include_stop_str_in_output min_p logit_bias frequency_penalty
    presence_penalty repetition_penalty skip_special_tokens spaces_between_special_tokens structured_outputs
    thinking_token_budget
""")
_COMPLETING = (
    _SAMPLING
    | _TRUNCATION
    | _names("""
        n max_tokens min_tokens echo logprobs prompt_logprobs logprob_token_ids response_format stream_options
        stream_interval use_beam_search length_penalty allowed_token_ids bad_words repetition_detection
        return_token_ids return_tokens_as_token_ids return_token_offsets return_weight_versions
        routed_experts_prompt_start
    """)
)
_TOOLS = _names("tools tool_choice parallel_tool_calls include_reasoning top_logprobs")

COMPLETION = _COMPLETING | _names("prompt suffix")
CHAT = (
    _COMPLETING
    | _TEMPLATE
    | _TOOLS
    | _names("max_completion_tokens reasoning_effort documents return_prompt_text")
)
CHAT_BATCH = CHAT | _names("best_of early_stopping guided_decoding_backend")
# With the store off, vLLM accepts `store` and keeps nothing. It only echoes the `prompt_cache_*` fields.
RESPONSES = (
    _SAMPLING
    | _TOOLS
    | _names("""
        input instructions prompt previous_input_messages include text reasoning truncation max_output_tokens
        max_tool_calls metadata service_tier store safety_identifier enable_response_messages prompt_cache_key
        prompt_cache_options prompt_cache_retention chat_template_kwargs media_io_kwargs mm_processor_kwargs
        min_tokens
    """)
)
MESSAGES = _GENERATION | _names("""
    messages system max_tokens min_tokens stop_sequences tools tool_choice thinking output_config metadata
    chat_template_kwargs
""")
TOKENIZE = _TEMPLATE | _names("""
    prompt tokens tools documents reasoning_effort response_format add_special_tokens return_token_strs
""")
_ENCODING = _TRUNCATION | _names("user padding use_activation chat_template_kwargs mm_processor_kwargs")
POOLING = _ENCODING | _TEMPLATE | _names("input task dimensions encoding_format embed_dtype endianness")
SCORING = _ENCODING | _names("""
    query queries documents items text_1 text_2 data_1 data_2 instruction top_n return_documents
    max_tokens_per_query max_tokens_per_doc media_io_kwargs
""")


def undecided(declared: Set[str], *, allowed: Set[str]) -> frozenset[str]:
    """Which of the fields that an engine declares for a route nobody has decided on."""
    return frozenset(declared - allowed - SCOPED - REFUSED.keys())


def screen(body: dict[str, Any], *, allowed: Set[str], unknown: Set[str]) -> dict[str, Any]:
    """The body with only allowed and scoped fields; `body` itself when it has no others.

    A field that vLLM does not declare is dropped, as vLLM would ignore it. So is a refused one that asks for
    nothing (null, false, 0 or empty), which client libraries send by default. `unknown` fields are those that
    this vLLM declares and nobody has decided, or that it would ignore to the caller's harm.
    """
    others = body.keys() - allowed - SCOPED
    if not others:
        return body
    for name in sorted(others & (REFUSED.keys() | unknown)):
        if body[name]:
            reason = (REFUSED | IGNORED_BY_VLLM).get(name, "it is not known to keep tenants apart")
            message = f"kvscope refuses the field `{name}`: {reason}. Leave it out."
            raise Refusal(400, "field_refused", message, param=name)
    return {name: value for name, value in body.items() if name not in others}
