"""The ways in which a request may open with a public prefix: as declared, and as each of its variants."""

from typing import Any

from kvscope_runtime.contract.bundle import PrefixVariant, PublicPrefix
from kvscope_runtime.gate.prompts.rewrites import Json, Rewrites, with_sorted_keys, with_strict


def openings(prefix: PublicPrefix, rewrites: Rewrites) -> list[Json]:
    """Chat requests with only their system message, as vLLM would get them. The declared one is first."""
    return [_opening(prefix, variant, rewrites) for variant in (PrefixVariant(), *prefix.variants)]


def _opening(prefix: PublicPrefix, variant: PrefixVariant, rewrites: Rewrites) -> Json:
    tools: list[Any] = list(prefix.tools if variant.tools is None else variant.tools)
    if variant.strict is not None:
        tools = [with_strict(tool, variant.strict) for tool in tools]
    if variant.sorted_keys:
        tools = with_sorted_keys(tools)
    fields = {
        "messages": [{"role": "system", "content": prefix.system}],
        "tools": rewrites.tools(tools),
        "reasoning_effort": variant.reasoning_effort,
        "chat_template_kwargs": variant.chat_template_kwargs,
    }
    return {name: value for name, value in fields.items() if value}
