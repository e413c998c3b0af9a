"""Reads a request's JSON body. Each limit is checked before the work that it protects."""

import asyncio
import json
from typing import Any

from kvscope_runtime.gate.access.asgi import Receive
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.access.shares import Holding

MAX_BYTES = 64 << 20
MAX_MARKS = 2_000_000
"""Commas and opening brackets: an upper bound on the values that a parser would have to build."""
MAX_DEPTH = 64
MAX_CONTAINERS = 65_536
MAX_STRINGS = 400_000
MAX_TEXT = 512
MAX_PAUSE = 20.0
MAX_SECONDS = 120.0
LIGHT_BYTES = 32 << 10
LIGHT_BRACKETS = 64

CLIENT_LEFT = 499


async def read(receive: Receive, holding: Holding, *, announced: int) -> bytes:
    chunks: list[bytes] = []
    size = counted = 0
    clock = asyncio.get_running_loop().time
    deadline, more = clock() + MAX_SECONDS, True
    while (expected := max(size, announced)) <= MAX_BYTES:
        if expected > counted:
            holding.take("bytes", expected - counted)
            counted = expected
        if not more:
            return b"".join(chunks)
        try:
            async with asyncio.timeout_at(min(deadline, clock() + MAX_PAUSE)):
                message = await receive()
        except TimeoutError:
            remedy = f"Send it within {MAX_SECONDS:.0f} s, with no pause of {MAX_PAUSE:.0f} s."
            raise Refusal(408, "body_timeout", f"The body did not arrive in time. {remedy}") from None
        if message["type"] == "http.disconnect":
            raise Refusal(CLIENT_LEFT, "client_left", "The client left before its body arrived.")
        chunks.append(message.get("body", b""))
        size, more = size + len(chunks[-1]), message.get("more_body", False)
    raise Refusal(413, "body_too_large", f"The body is over {MAX_BYTES >> 20} MiB. Send less in one request.")


def weight(raw: bytes) -> int:
    """1 for a body that vLLM prepares within some milliseconds, and more in proportion."""
    head = raw[: 16 * LIGHT_BYTES]
    return 1 + max(len(raw) // LIGHT_BYTES, (head.count(b"{") + head.count(b"[")) // LIGHT_BRACKETS)


def parse(raw: bytes) -> dict[str, Any]:
    brackets = raw.count(b"[") + raw.count(b"{")
    if len(raw) > MAX_MARKS and brackets + raw.count(b",") > MAX_MARKS:
        message = f"The body has over {MAX_MARKS:,} commas and brackets. Send less in one request."
        raise Refusal(413, "body_too_large", message)
    if len(raw) > 2 * MAX_STRINGS and _strings(raw) > MAX_STRINGS:
        message = f"The body has over {MAX_STRINGS:,} keys and strings. Send less in one request."
        raise Refusal(413, "body_too_large", message)
    try:
        body = json.loads(raw.decode("utf-8-sig"))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Refusal(400, "body_invalid", f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(body, dict):
        raise Refusal(400, "body_invalid", "The body must be a JSON object.")
    if brackets > MAX_DEPTH:
        _check_shape(body)
    return body


def text(body: dict[str, Any], name: str) -> str:
    """A field that the gate itself acts on; empty when absent."""
    value = body.get(name)
    if value is not None and not (isinstance(value, str) and len(value) <= MAX_TEXT):
        message = f"`{name}` must be a string of at most {MAX_TEXT} characters."
        raise Refusal(400, "body_invalid", message, param=name)
    return value or ""


def _strings(raw: bytes) -> int:
    """An upper bound, which is exact where it matters."""
    if (most := raw.count(b'"') // 2) <= MAX_STRINGS:
        return most
    return most - raw.replace(b"\\\\", b"").count(b'\\"') // 2


def _check_shape(body: dict[str, Any]) -> None:
    level: list[Any] = [body]
    containers = 0
    for _ in range(MAX_DEPTH):
        containers += len(level)
        if containers > MAX_CONTAINERS:
            message = f"The body has over {MAX_CONTAINERS:,} objects and arrays. Send less in one request."
            raise Refusal(413, "body_too_large", message)
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> Refusal:
    return Refusal(400, "body_too_deep", f"The body nests deeper than {MAX_DEPTH} levels. Flatten it.")
