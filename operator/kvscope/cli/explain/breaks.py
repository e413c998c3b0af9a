"""Words for the part of a request that broke its prefix, and for the remedy."""

from kvscope.cli.explain.records import RequestRecord

_NAMES = {"system": "its system prompt", "tools": "its tools", "prompt": "its prompt", "input": "its input"}
_REWRITE = "add {} to the CacheNamespace's engine.rewrites, which changes the prompt and makes a new version"
_APPEND = "Have the client only append to a conversation. If it must trim it, have it trim much and seldom."
_CHANGES = {
    "start": (
        "{part} began differently and went on alike, as it does with a time or an id in front",
        "Move what varies to the end of the last message.",
    ),
    "whitespace": (
        "{part} differed only in white space at its ends",
        "Send the same characters each time; a text from a file often ends in a newline.",
    ),
    "inserted": ("{part} was added", _APPEND),
    "removed": ("something was taken out at {part}", _APPEND),
    "edited": ("{part} was changed", _APPEND),
    "order": (
        "its tools were the same, in another order",
        f"Send them in one order, or {_REWRITE.format('SortTools')}.",
    ),
    "key-order": (
        "its tools were the same, with their JSON keys in another order",
        f"Send the keys in one order, or {_REWRITE.format('SortToolKeys')}.",
    ),
    "strict": (
        "its tools differed only in `strict`, which the chat template prints",
        f"Send the same `strict` each time, or {_REWRITE.format('DropStrictFalse')}.",
    ),
    "system-message": (
        "{part} is a system message in mid-conversation, which was moved into the system prompt",
        f"Send it as the user's text, or on /v1/messages {_REWRITE.format('SystemRemindersAsUser')}.",
    ),
}
_OF_SYSTEM = "Keep the system prompt the same, and put what varies into the last message."
_OF_HEAD = {
    ("system", "edited"): ("its system prompt was changed", _OF_SYSTEM),
    ("system", "inserted"): ("it had a system prompt, where there was none", _OF_SYSTEM),
    ("system", "removed"): ("it had no system prompt", _OF_SYSTEM),
    ("tools", "edited"): (
        "a tool was added, removed or changed",
        "Send the same tools in every turn, also those that it does not need.",
    ),
}
_VARIANTS = {
    "strict": "strict",
    "key-order": "sortedKeys or toolsConfigMapKeyRef",
    "tools": "toolsConfigMapKeyRef",
    "reasoning_effort": "reasoningEffort",
    "chat_template_kwargs": "chatTemplateKwargs",
}
"""By the change or else the part, the field of a public prefix's variant that declares it."""


def cause_and_remedies(record: RequestRecord) -> tuple[str, list[str]]:
    """For a record whose `change` is set, and is not `new`."""
    part, change, prefix = record.changed or "", record.change or "", record.compared_with_prefix
    unknown = (f"{{part}} was changed in a way that this release does not know ({change})", "")
    what, remedy = _OF_HEAD.get((part, change)) or _CHANGES.get(change, unknown)
    if change == "edited" and part not in _NAMES and "[" not in part:
        what, remedy = "it had another {part}, which the chat template prints", f"Keep {part} the same."
    earlier = f"the public prefix {prefix}" if prefix else f"this caller's request {record.compared_with}"
    also = f" These differed too: {', '.join(record.also_changed)}." if record.also_changed else ""
    remedies = [remedy] if remedy else []
    if prefix and (field := _VARIANTS.get(change) or _VARIANTS.get(part)):
        remedies.insert(
            0, f"If callers send it so, add a variant with {field} to the public prefix {prefix}."
        )
    return f"Compared with {earlier}, {what.replace('{part}', _NAMES.get(part, part))}.{also}", remedies
