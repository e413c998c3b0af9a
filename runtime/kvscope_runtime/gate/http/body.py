"""Reads a request's JSON body. Each limit is checked before the work that it protects."""

import json
from typing import Any

from kvscope_runtime.gate.access.asgi import Receive
from kvscope_runtime.gate.access.errors import Refusal

MAX_BYTES = 64 << 20
MAX_MARKS = 2_000_000
"""Commas and opening brackets: an upper bound on the values that a parser would have to build."""
MAX_DEPTH = 64
MAX_TEXT = 512

CLIENT_LEFT = 499


async def read(receive: Receive, *, announced: int) -> bytes:
    chunks, size = [], 0
    while max(size, announced) <= MAX_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Refusal(CLIENT_LEFT, "client_left", "The client left before its body arrived.")
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size <= MAX_BYTES and not message.get("more_body"):
            return b"".join(chunks)
    raise Refusal(413, "body_too_large", f"The body is over {MAX_BYTES >> 20} MiB. Send less in one request.")


def parse(raw: bytes) -> dict[str, Any]:
    brackets = raw.count(b"[") + raw.count(b"{")
    if len(raw) > MAX_MARKS and brackets + raw.count(b",") > MAX_MARKS:
        message = f"The body has over {MAX_MARKS:,} commas and brackets. Send less in one request."
        raise Refusal(413, "body_too_large", message)
    try:
        body = json.loads(raw.decode("utf-8-sig"))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Refusal(400, "body_invalid", f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(body, dict):
        raise Refusal(400, "body_invalid", "The body must be a JSON object.")
    if brackets > MAX_DEPTH and _nests_too_deep(body):
        raise _too_deep()
    return body


def text(body: dict[str, Any], name: str) -> str:
    """A field that the gate itself acts on; empty when absent."""
    value = body.get(name)
    if value is not None and not (isinstance(value, str) and len(value) <= MAX_TEXT):
        message = f"`{name}` must be a string of at most {MAX_TEXT} characters."
        raise Refusal(400, "body_invalid", message, param=name)
    return value or ""


def _nests_too_deep(body: dict[str, Any]) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return False
    return True


def _too_deep() -> Refusal:
    return Refusal(400, "body_too_deep", f"The body nests deeper than {MAX_DEPTH} levels. Flatten it.")
