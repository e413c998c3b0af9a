"""An agent's requests in each API, and the noise that real clients add to them."""

import random

from hypothesis import strategies as st

APIS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
_WORDS = "read the file then run tests and report what failed never guess a path keep each change small"
_NAMES = "role content type text system user function strict tools effort parameters"
_KEYS = st.sampled_from(_NAMES.split())
JSON = st.recursive(
    _KEYS | st.booleans() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner),
    max_leaves=12,
)


def prose(seed, characters):
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=characters))[: characters - 1] + "."


def tools(count):
    """In OpenAI's format for chats, with keys in no sorted order."""

    def tool(number):
        path = {"type": "string", "description": prose(100 + number, 30)}
        schema = {"type": "object", "properties": {"path": path, "line": {"type": "integer"}}}
        function = {"name": f"tool_{number}", "description": prose(200 + number, 60), "parameters": schema}
        return {"type": "function", "function": function}

    return [tool(number) for number in range(count)]


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [*map(reversed_keys, value)] if isinstance(value, list) else value


def with_strict(tools, strict):
    return [tool | {"function": tool["function"] | {"strict": strict}} for tool in tools]


def body_for(path, turns, *, system="", tools=None, effort=None, **fields):
    """The user and the assistant take `turns` in turn. One that is a dict is a message, and takes no turn."""
    roles = iter(("user", "assistant") * len(turns))
    messages = [each if isinstance(each, dict) else {"role": next(roles), "content": each} for each in turns]
    functions = [tool["function"] for tool in tools or ()]
    if path == "/v1/completions":
        body = {"prompt": system + "".join(turns), "max_tokens": 1}
    elif path == "/v1/responses":
        body = {"instructions": system, "input": messages, "max_output_tokens": 1}
        body |= {"tools": [{"type": "function"} | each for each in functions]}
        body |= {"reasoning": effort and {"effort": effort}}
    elif path == "/v1/messages":
        renamed = [{"input_schema" if k == "parameters" else k: v for k, v in f.items()} for f in functions]
        body = {"system": system, "messages": messages, "max_tokens": 1, "tools": renamed}
        body |= {"output_config": effort and {"effort": effort}}
    else:
        opening = [{"role": "system", "content": system}] if system else []
        body = {"messages": opening + messages, "max_tokens": 1, "tools": tools, "reasoning_effort": effort}
    return {name: value for name, value in body.items() if value} | fields
