"""Seeded requests that combine the allowed fields, with ordinary and odd values."""

import random

from kvscope_runtime.gate.access import routes

NAN, INFINITY = float("nan"), float("inf")
PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
ODD = [
    *(None, True, False, 0, -1, 2**31, 2**63 - 1, 2**63, -(2**63), 2**64, 10**30, 1e-46, 1e39, NAN, INFINITY),
    *("", "2", "\x00", "\ud83d", "é" * 200, [], [[]], [-1], [258, 259], [2**31], [""], ["\ud83d"], {}, [{}]),
]
SCHEMAS = [
    {"type": "object", "properties": {"a": {"enum": ["x", 1, None]}}, "required": ["a"]},
    {"type": "string", "pattern": "a^b\\q$c"},
    {"type": "integer", "multipleOf": 3},
    {"type": "integer", "minimum": 5, "maximum": 1},
    {"type": "array", "minItems": 2**40},
    {"type": "string", "maxLength": 0},
    {"const": "\x00"},
    {"enum": []},
    {"$ref": "#"},
    {"allOf": [{"type": "string"}, {"type": "null"}]},
    {},
]
GRAMMARS = [
    *({"json": schema} for schema in SCHEMAS),
    *({"regex": regex} for regex in ("[a-c]+", "", "(", "a{0}", "[^\\s\\S]", "(?=a)b", "é")),
    *({"choice": choice} for choice in (["a", "b"], [""], ["\x00"], ['"\\'])),
    *({"grammar": text} for text in ('root ::= "a"', "root ::= root", 'root ::= ""', 'start: "a"', "?")),
    *({"structural_tag": tag} for tag in ("{}", "[]", '{"structures": [], "triggers": []}')),
    {"json_object": True},
    {"json_object": True, "whitespace_pattern": "(", "disable_any_whitespace": True},
]
TEXTS = ["hello world", "a", "hello " * 30, "é😀<|im_end|>"]
TOKENS = [[97], [258], [0, 97, 258], list(range(259)), [97] * 129, [97] * 1025]
CONVERSATIONS = [
    *([{"role": "user", "content": text}] for text in TEXTS),
    [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
    [{"role": "user", "content": [{"type": "text", "text": "a"}]}],
]
TOOLS = {
    "/v1/responses": lambda schema: {"type": "function", "name": "f", "parameters": schema, "strict": True},
    "/v1/messages": lambda schema: {"name": "f", "input_schema": schema, "strict": True},
}
SWITCHES = """
    stream echo ignore_eos use_beam_search include_stop_str_in_output skip_special_tokens return_token_ids
    spaces_between_special_tokens add_special_tokens return_tokens_as_token_ids return_token_offsets store
    add_generation_prompt continue_final_message parallel_tool_calls include_reasoning return_prompt_text
    return_token_strs watermarking return_mm_kwargs early_stopping enable_response_messages
"""
VALUES = {
    **{name: [True, True, False] for name in SWITCHES.split()},
    "n": [1, 2, 2, 3],
    "best_of": [1, 2],
    "temperature": [0, 1, 1, 2, 1e-6, 0.01],
    "top_p": [1, 0.5, 1e-30, 1e-46],
    "top_k": [-1, 1, 5, 259, 2**31, 2**63 - 1],
    "min_p": [0.1, 1, 1e-46],
    "seed": [0, 7, -2, 2**63 - 1, -(2**63)],
    "frequency_penalty": [-2, 2],
    "presence_penalty": [-2, 2],
    "repetition_penalty": [1.2, 1e-46, 1e-38, 1e39, 1e308],
    "length_penalty": [0, -5, 1e308],
    "min_tokens": [1, 3],
    "logprobs": [0, 1, 20, True, -1],
    "top_logprobs": [0, 1, 20, -1],
    "prompt_logprobs": [0, 1, 1, 20, -1],
    "logprob_token_ids": [[97], [97, 97], [0, 258], list(range(128))],
    "logit_bias": [{"97": 100}, {"97": NAN}, {"258": -INFINITY}, dict.fromkeys(map(str, range(259)), -100)],
    "allowed_token_ids": TOKENS,
    "stop_token_ids": TOKENS,
    "bad_words": [["a"], ["a", "hello world"], [" "], ["a" * 256] * 2, [c * 250 for c in "abcdefgh"]],
    "stop": ["a", ["a", "é"], "x" * 256],
    "stop_sequences": [["a"], list("abcdefgh")],
    "truncate_prompt_tokens": [-1, 0, 1, 5],
    "truncation_side": ["left", "right"],
    "truncation": ["auto"],
    "stream_interval": [1, 3, 2**31, 2**63],
    "stream_options": [{"include_usage": True, "continuous_usage_stats": True}],
    "thinking_token_budget": [0, 2, -1],
    "routed_experts_prompt_start": [0, 1],
    "repetition_detection": [
        {"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 2},
        {"max_pattern_size": 1024, "min_count": 2**63},
    ],
    "structured_outputs": GRAMMARS,
    "response_format": [
        {"type": "json_object"},
        *({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}} for schema in SCHEMAS),
    ],
    "text": [{"format": {"type": "json_schema", "name": "s", "schema": schema}} for schema in SCHEMAS],
    "output_config": [{"format": {"type": "json_schema", "schema": schema}} for schema in SCHEMAS],
    "tool_choice": ["auto", "required", "none", {"type": "any"}, {"type": "function", "name": "f"}],
    "include": [["message.output_text.logprobs"]],
    "chat_template_kwargs": [{"enable_thinking": False}, {"tokenize": True}, {"return_dict": True}],
    "reasoning_effort": ["low"],
    "suffix": ["b"],
}
# The sampler is where fields meet, so these come up more often.
FAVOURITES = ("n", "temperature", "prompt_logprobs", "logprobs", "min_tokens", "structured_outputs", "stream")
PATHS = [
    *["/v1/completions"] * 6,
    *["/v1/chat/completions"] * 3,
    *("/v1/chat/completions/batch", "/v1/responses", "/v1/messages"),
]
RARE_PATHS = ["/tokenize", "/detokenize", "/v1/messages/count_tokens"]
LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def odd_request(seed, *, models):
    """A path and a body. Most are valid, and none generates more than a few tokens."""
    draw = random.Random(seed)
    path = draw.choice(RARE_PATHS if draw.random() < 0.05 else PATHS)
    allowed = sorted(routes.ALLOWED[path].fields - set(LENGTHS))
    body = {"model": draw.choice(models), **_prompt(draw, path)}
    known = [name for name in allowed if name in VALUES]
    names = [name for name in FAVOURITES if name in allowed and draw.random() < 0.2]
    for name in names + draw.sample(known, draw.randint(0, min(4, len(known)))):
        body[name] = draw.choice(VALUES[name])
    if "tools" in allowed and ("tool_choice" in body or draw.random() < 0.1):
        tool = TOOLS.get(path, lambda s: {"type": "function", "function": {"name": "f", "parameters": s}})
        body["tools"] = [tool(draw.choice(SCHEMAS))]
    if draw.random() < 0.3:
        body[draw.choice(known if draw.random() < 0.6 else allowed)] = draw.choice(ODD)
    return path, body | dict.fromkeys(LENGTHS, draw.choice([1, 3, 3, 6]))


def _prompt(draw, path):
    if path in ("/v1/completions", "/tokenize"):
        return {"prompt": draw.choice([*TEXTS, *TEXTS, TEXTS, [97, 98], [[97], [258, 0]]])}
    if path == "/detokenize":
        return {"tokens": draw.choice(TOKENS)}
    if path.endswith("/batch"):
        return {"messages": draw.sample(CONVERSATIONS, 2)}
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]}]
    conversation = image if draw.random() < 0.03 else draw.choice(CONVERSATIONS)
    return {"input" if path == "/v1/responses" else "messages": conversation}
