"""The opt-in changes to a request that take a client's noise out of its prompt.

Each changes what the model reads, so they are named by the identity and by nothing else. A body has not been
validated yet: whatever has an unexpected shape is left for vLLM to refuse.
"""

from collections.abc import Mapping
from typing import Any

from kvscope_runtime.contract import identity
from kvscope_runtime.gate.access.errors import Unfit

Json = dict[str, Any]


class Rewrites:
    def __init__(self, inputs: Mapping[str, str]) -> None:
        """`inputs` are the identity's."""
        self._names = frozenset(filter(None, inputs.get(identity.REWRITES, "").split(",")))
        if unknown := sorted(self._names - set(identity.REWRITE_NAMES)):
            raise Unfit(
                f"This runtime is older than the rewrite {unknown[0]}. "
                "Remove runtime.image from the CacheNamespace, or set it to the operator's image."
            )

    def request(self, path: str, request: Json) -> Json:
        """`request` itself if none applies."""
        if not self._names:
            return request
        if isinstance(tools := request.get("tools"), list) and (tidy := self.tools(tools)) is not tools:
            request = {**request, "tools": tidy}
        if "SystemRemindersAsUser" in self._names and path.startswith("/v1/messages"):
            messages = request.get("messages")
            if isinstance(messages, list) and (moved := _reminders_as_user(messages)) != messages:
                request = {**request, "messages": moved}
        return request

    def tools(self, tools: list[Any]) -> list[Any]:
        if "DropStrictFalse" in self._names:
            tools = [_without_strict_false(tool) for tool in tools]
        if "SortToolKeys" in self._names:
            tools = with_sorted_keys(tools)
        if "SortTools" in self._names:
            tools = sorted(tools, key=lambda tool: str(function_of(tool).get("name")))
        return tools


def function_of(tool: Any) -> Json:
    """Chats nest a tool's definition, and the Responses and Messages APIs do not."""
    if not isinstance(tool, dict):
        return {}
    nested = tool.get("function")
    return nested if isinstance(nested, dict) else tool


def with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_sorted_keys(value[key]) for key in sorted(value)}
    return [with_sorted_keys(item) for item in value] if isinstance(value, list) else value


def with_strict(tool: Any, strict: bool | None) -> Any:
    if not (function := function_of(tool)):
        return tool
    changed = {key: value for key, value in function.items() if key != "strict"}
    changed |= {} if strict is None else {"strict": strict}
    return changed if function is tool else {**tool, "function": changed}


def _without_strict_false(tool: Any) -> Any:
    function = function_of(tool)
    if function.get("type") == "namespace" and isinstance(function.get("tools"), list):
        return {**tool, "tools": [_without_strict_false(each) for each in function["tools"]]}
    return with_strict(tool, None) if function.get("strict") is False else tool


def is_billing_header(text: object) -> bool:
    """Claude Code's, which differs in each request. vLLM leaves it out of system text."""
    return isinstance(text, str) and text.startswith("x-anthropic-billing-header")


def _reminders_as_user(messages: list[Any]) -> list[Any]:
    """A reminder joins the user's turn beside it, since many templates want the roles to alternate."""
    if not all(isinstance(each, dict) and isinstance(each.get("content"), str | list) for each in messages):
        return messages
    result: list[Json] = []
    turn: Json | None = None  # The user's latest message, unless the assistant has spoken since.
    started = reminded = False
    for message in messages:
        role, blocks = message.get("role"), _blocks(message["content"])
        if role == "system" and started:
            added = [each for each in blocks if _is_text(each) and not is_billing_header(each.get("text"))]
            # Only a system message may add or remove tools, and it prints nothing where it stands.
            if rest := [each for each in blocks if not _is_text(each)]:
                result.append({**message, "content": rest})
            if not added:
                continue
        elif role == "user" and reminded:
            added = blocks
        else:
            result.append(dict(message))
            turn, reminded = result[-1] if role == "user" else None, False
            started = started or role != "system"
            continue
        if turn is None:
            result.append(turn := {"role": "user", "content": []})
        if not reminded:
            turn["content"], reminded = list(_blocks(turn["content"])), True
        turn["content"] += added
    return result


def _blocks(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _is_text(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "text"
