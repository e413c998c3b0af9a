"""The limits on one request's fields. Each lies above real use, and below what would hold up other callers.

A value of the wrong type passes here, for vLLM to refuse.
"""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from kvscope_runtime.gate.access.errors import Refusal

MAX_WIDTH = 4096
MAX_CHOICES = 1024
MAX_MESSAGES = 16_384
MAX_BATCH_TEXT = 32 << 20
MAX_WORD = 256
MAX_PATTERN = 1024
MAX_ITEM_COUNTS = 1_000_000
MAX_PROPERTY_COUNTS = 20_000
# Past the last three, vLLM's second model runner raises in the worker, which ends the engine.
# It has room for 128 stop tokens, the model's own among them.
MAX_ITEMS = {
    "tools": 1024,
    "stop": 64,
    "stop_sequences": 64,
    "bad_words": 1024,
    "logit_bias": 1024,
    "allowed_token_ids": 1024,
    "stop_token_ids": 100,
}
_WORDS = ("stop", "stop_sequences", "bad_words")
# These are arguments of the tokenizer, not variables of the template, and can pad a prompt to any length.
_TOKENIZER_ARGUMENTS = frozenset({"padding", "max_length", "tokenizer_kwargs"})
_LIMITED = frozenset({*MAX_ITEMS, "repetition_detection", "chat_template_kwargs"})
_REPEATS = re.compile(r'm(?:in|ax)(Items|Properties)\\*"[\s\\nrt]*:[\s\\nrt]*([0-9][0-9.eE+]*)')
_ESCAPED_LETTER = re.compile(r"\\u00([4-7][0-9a-fA-F])")
_CONVERSATIONS = ("messages", "input", "previous_input_messages")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio_url", "input_audio", "video_url")
_MEDIA_KEYS = ("source", "image_url", "audio_url", "input_audio", "video_url")


def max_text(context: int) -> int:
    """Bytes of one prompt. A token of prose or code has about four."""
    return (1 << 20) + 8 * context


def too_large(what: str, limit: int, remedy: str, *, param: str | None = None) -> Refusal:
    message = f"The request has over {limit:,} {what}. {remedy}."
    return Refusal(413, "request_too_large", message, param=param)


def check(request: dict[str, Any], *, batched: tuple[str, ...], size: int, context: int) -> tuple[int, int]:
    """Returns how many prompts it has, and how many choices or beams for each.

    `batched` are the route's fields that may list prompts, and `size` is the body's.
    """
    batches = {name: request[name] for name in batched if _is_batch(request.get(name))}
    prompts, choices = max(map(len, batches.values()), default=1), _whole(request.get("n"))
    if choices > MAX_CHOICES:
        raise too_large("choices", MAX_CHOICES, "Lower `n`", param="n")
    if prompts * choices > MAX_WIDTH:
        raise too_large("prompts times choices", MAX_WIDTH, "Split it into several")
    if not _LIMITED.isdisjoint(request):
        _check_parameters(request)
    if size > MAX_MESSAGES:
        _check_messages(request)
    if size * prompts > max_text(context):
        _check_text(request, batches, prompts=prompts, limit=max_text(context))
    return prompts, choices


def check_repeats(schema: str) -> None:
    """llguidance unrolls counts of items, and xgrammar makes a rule for each property at each count.

    Neither has a bound on its time or memory, and neither can be interrupted.
    """
    found = _REPEATS.findall(_ESCAPED_LETTER.sub(lambda match: chr(int(match[1], 16)), schema))
    if sum(_whole(count) for kind, count in found if kind == "Items") > MAX_ITEM_COUNTS:
        raise too_large("as the sum of `minItems` and `maxItems`", MAX_ITEM_COUNTS, "Lower or omit them")
    keys = schema.count(":")
    if keys * sum(min(_whole(count), keys) for kind, count in found if kind != "Items") > MAX_PROPERTY_COUNTS:
        what = "as a schema's keys times its `minProperties` and `maxProperties`"
        raise too_large(what, MAX_PROPERTY_COUNTS, "Lower or omit them")


def _is_batch(value: object) -> bool:
    """A list that starts with a token id is one prompt, however pydantic would come to read it as one."""
    return isinstance(value, list) and len(value) > 1 and not isinstance(value[0], (int, float))


def _whole(value: Any) -> int:
    """As pydantic reads it, to which `"8"` and `8.0` are 8."""
    try:
        return 1 if value is None else max(int(float(value)), 1)
    except OverflowError:
        return sys.maxsize
    except (TypeError, ValueError):
        return 1


def _check_parameters(request: dict[str, Any]) -> None:
    for name, limit in MAX_ITEMS.items():
        if isinstance(items := request.get(name), (list, dict)) and len(items) > limit:
            raise too_large(f"entries in `{name}`", limit, "Send fewer", param=name)
    for name in _WORDS:
        words = request.get(name)
        for word in words if isinstance(words, list) else (words,):
            if isinstance(word, str) and len(word) > MAX_WORD:
                raise too_large(f"characters in an entry of `{name}`", MAX_WORD, "Shorten it", param=name)
    detection = request.get("repetition_detection")
    if isinstance(detection, dict) and _whole(detection.get("max_pattern_size")) > MAX_PATTERN:
        raise too_large("tokens in `max_pattern_size`", MAX_PATTERN, "Lower it", param="repetition_detection")
    variables = request.get("chat_template_kwargs")
    if isinstance(variables, dict) and (names := _TOKENIZER_ARGUMENTS & variables.keys()):
        message = f"kvscope refuses `{min(names)}` in `chat_template_kwargs`: it can pad. Leave it out."
        raise Refusal(400, "field_refused", message, param="chat_template_kwargs")


def _check_messages(request: dict[str, Any]) -> None:
    if sum(1 for _ in _messages([request.get(name) for name in _CONVERSATIONS])) > MAX_MESSAGES:
        raise too_large("messages", MAX_MESSAGES, "Shorten the conversation")


def _messages(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    elif isinstance(value, list) and value and not isinstance(value[0], int):
        for each in value:
            yield from _messages(each)


def _check_text(request: dict[str, Any], batches: dict[str, Any], *, prompts: int, limit: int) -> None:
    """A tokenizer takes some hundred times its text in memory. What prompts share, it reads for each."""
    shared = sum(_text(value, name) for name, value in request.items() if name not in batches)
    own = [[_text(prompt, name) for prompt in batch] for name, batch in batches.items()]
    if shared + sum(map(max, own)) > limit:
        raise too_large("bytes of text for one prompt", limit, "Shorten it to the model's context")
    if shared * prompts + sum(map(sum, own)) > max(limit, MAX_BATCH_TEXT):
        raise too_large("bytes of text in all", max(limit, MAX_BATCH_TEXT), "Split it into several")


def _text(value: object, name: str) -> int:
    whole = len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace"))
    return whole if name in ("tools", "chat_template_kwargs") else whole - sum(map(_media, _messages(value)))


def _media(message: dict[str, Any]) -> int:
    """The encoded images, sounds and videos in a message or a tool's result, which no tokenizer reads."""
    size = 0
    for part in _messages([message.get("content"), message.get("output")]):
        if part.get("type") not in _MEDIA_PARTS:
            size += _media(part)
            continue
        for source in map(part.get, _MEDIA_KEYS):
            encoded = source.get("url") or source.get("data") if isinstance(source, dict) else source
            size += len(encoded) if isinstance(encoded, str) else 0
    return size
