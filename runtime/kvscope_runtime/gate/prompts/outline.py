"""A request as hashes of its parts, the same for chats, Responses and Messages.

The hashes are Python's own, and never leave the process. A body has not been validated yet, so any part may
have any shape.
"""

import json
import marshal
from array import array
from typing import Any, NamedTuple

from kvscope_runtime.gate.prompts.rewrites import Json, function_of, is_billing_header

START = 128
"""The characters that count as a text's start."""
SAMPLE = 384
_END = 24

SETTINGS = ("reasoning_effort", "thinking", "chat_template_kwargs", "documents", "tool_choice")
"""The other fields that a template may print."""
_FIELDS = {
    "/v1/chat/completions": "messages",
    "/v1/messages": "messages",
    "/v1/responses": "input",
    "/v1/completions": "prompt",
}
_SYSTEM = ("system", "developer")
_UNPRINTED = frozenset({"role", "content", "type", "id", "status", "cache_control"})
_MEDIA = ("image", "input_image", "input_audio", "audio", "video", "file", "input_file", "document")
_sorted_json = json.JSONEncoder(sort_keys=True).encode


class System(NamedTuple):
    whole: int
    trimmed: int
    start: int
    end: int


class Tools(NamedTuple):
    """From what matters most to the model to what matters least."""

    content: int
    order: int
    strict: int
    key_order: int


class Outline(NamedTuple):
    """What is remembered of a request."""

    head: int
    """All that comes before the conversation: `system`, `tools` and `settings`."""
    system: System | None
    tools: Tools | None
    settings: tuple[int, ...]
    messages: "array[int]"
    """Those after the system prompt."""
    start: int
    """Of the first of them."""
    last_reminder: int
    """The place among them of the last system message, or -1."""


class Sketch(NamedTuple):
    """An outline, with what is needed only until its request has been compared."""

    outline: Outline
    field: str
    offset: int
    """How many items of `field` are the system prompt."""
    sizes: list[int]
    """In characters: the head's, and then each message's."""
    system_sample: str
    first_sample: str

    def name(self, index: int) -> str:
        """Of a message, as its caller would find it in the body."""
        return self.field if self.offset < 0 else f"{self.field}[{self.offset + index}]"


def sketch(path: str, request: Json) -> Sketch | None:
    field = _FIELDS.get(path, "")
    items, offset = request.get(field), 0
    if isinstance(items, str):
        items, offset = [{"role": "user", "content": items}], -1
    elif field == "prompt" or not isinstance(items, list):
        return None
    system = _text(request.get("system") or request.get("instructions"))
    hashes, sizes, first, last_reminder = array("q"), [0], "", -1
    leading = []
    for item in items:
        message = item if isinstance(item, dict) else {}
        if message.get("role") in _SYSTEM:
            if not hashes:
                leading.append(_text(message.get("content")))
                continue
            last_reminder = len(hashes)
        if not hashes:
            first = _text(message.get("content"))
        digest, size = _message(message)
        hashes.append(digest)
        sizes.append(size)
    if leading:
        system, offset = "".join((system, *leading)), len(leading)
    tools, size = _tools(listed) if isinstance(listed := request.get("tools"), list) and listed else (None, 0)
    sizes[0] = size + len(system)
    parts = System(*map(hash, (system, system.strip(), system[:START], system[-_END:]))) if system else None
    settings = _settings(request)
    head = hash((parts or 0, tools or 0, settings))
    outline = Outline(head, parts, tools, settings, hashes, hash(first[:START]), last_reminder)
    return Sketch(outline, field, offset, sizes, system[:SAMPLE], first[:SAMPLE])


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    texts = (
        (each.get("text") for each in content if isinstance(each, dict)) if isinstance(content, list) else ()
    )
    return "".join(text for text in texts if isinstance(text, str) and not is_billing_header(text))


def _message(message: Json) -> tuple[int, int]:
    """Its hash and size. Clients move `cache_control` about, and spell a lone text in two ways."""
    content, role = message.get("content"), str(message.get("role"))
    if len(message) == 2 and isinstance(content, str):
        return hash((role, content)), len(content)
    pieces: list[str | bytes] = []
    size = 0
    for block in content if isinstance(content, list) else [content] if content else ():
        if not isinstance(block, dict):
            block = {"text": block}
        text = block.get("text")
        pieces.append(text if isinstance(text, str) else _printed(block))
        size += 0 if str(block.get("type")).startswith(_MEDIA) else len(pieces[-1])
    if any(value for name, value in message.items() if name not in _UNPRINTED):
        pieces.append(_bytes([(name, value) for name, value in message.items() if name not in _UNPRINTED]))
        size += len(pieces[-1])
    return hash((role, *pieces)), size


def _printed(block: Json) -> bytes:
    return _bytes([item for item in block.items() if item[0] != "cache_control"])


def _bytes(value: Any) -> bytes:
    """The quickest encoding that keeps the order of keys. Later versions depend on reference counts."""
    return marshal.dumps(value, 2)


def _tools(tools: list[Any]) -> tuple[Tools, int]:
    """vLLM itself fixes the order of a tool's own keys, but not of those in its schema."""
    texts, stricts, schemas = [], [], []
    for function in map(function_of, tools):
        schema = function.get("parameters") or function.get("input_schema") or function.get("tools")
        about = [function.get(name) or None for name in ("name", "description", "defer_loading")]
        texts.append(_sorted_json([*about, schema]))
        stricts.append(function.get("strict"))
        schemas.append(schema)
    order = tuple(map(hash, texts))
    hashes = Tools(hash(tuple(sorted(order))), hash(order), hash(_bytes(stricts)), hash(_bytes(schemas)))
    return hashes, sum(map(len, texts))


def _settings(request: Json) -> tuple[int, ...]:
    """As `SETTINGS`; empty if none is set."""
    get = request.get
    values = (
        get("reasoning_effort") or _inner(get("reasoning") or get("output_config"), "effort"),
        _inner(get("thinking"), "type"),
        get("chat_template_kwargs"),
        get("documents"),
        bool(get("tools")) and (_inner(get("tool_choice"), "type") or get("tool_choice")) == "none",
    )
    return tuple(hash(_sorted_json(each)) if each else 0 for each in values) if any(values) else ()


def _inner(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None
