"""Which conversation a request belongs to, from the request alone: its session's name, or else its opening.

It reads a body that vLLM has not validated yet, so any shape must give some answer.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

OPENING_CHARACTERS = 1024
OPENING_TOKENS = 256
"""A plain prompt has no first message, so its opening is a fixed length."""

_PROMPTS = ("prompt", "input", "query", "queries", "text_1", "data_1")


def conversation_of(path: str, body: Mapping[str, Any], *, header: str) -> str:
    """A digest that every turn of one conversation has. `header` is its `X-Session-ID`."""
    metadata = body.get("metadata")
    user = metadata.get("user_id") if isinstance(metadata, dict) else None
    names = (header, body.get("prompt_cache_key"), body.get("session_id"), user)
    name = next((name for name in names if name and isinstance(name, str)), None)
    digest = hashlib.sha256(b"session" if name else b"opening")
    for text in (name,) if name else _opening(path, body):
        digest.update(text.encode(errors="surrogatepass"))
    return digest.hexdigest()


def _opening(path: str, body: Mapping[str, Any]) -> Iterator[str]:
    chat = _first_of_batch(body.get("input" if path == "/v1/responses" else "messages"), list)
    if chat is None:
        prompt = _first_of_batch(next(filter(None, map(body.get, _PROMPTS)), ""), str, list)
        is_tokens = isinstance(prompt, list)
        yield json.dumps(prompt[:OPENING_TOKENS]) if is_tokens else _text(prompt)[:OPENING_CHARACTERS]
        return
    yield from _content(body.get("system") or body.get("instructions"))
    for message in chat if isinstance(chat, list) else [chat]:
        # The Responses API takes a first turn as plain text, and later ones as a list.
        yield from _content(message.get("content") if isinstance(message, dict) else message)
        if not isinstance(message, dict) or message.get("role") == "user":
            return


def _first_of_batch(value: Any, *kinds: type) -> Any:
    return value[0] if isinstance(value, list) and value and isinstance(value[0], kinds) else value


def _content(content: object) -> Iterator[str]:
    return map(_text, content if isinstance(content, list) else [content or ""])


def _text(part: object) -> str:
    """Clients write one text as a string or as a block, and move `cache_control` along with each turn."""
    if isinstance(part, dict):
        part = part.get("text") or {name: value for name, value in part.items() if name != "cache_control"}
    return part if isinstance(part, str) else json.dumps(part, sort_keys=True)
