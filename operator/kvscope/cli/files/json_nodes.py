"""JSON with the line of each value. YAML's parser refuses some JSON, such as an escaped emoji."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

_SPACE = re.compile(r"[ \t\r\n]*")
_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[\[\]{}\n]|[^\s"\[\]{},:]+')
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")
_TAGS = {str: "str", int: "int", float: "float", bool: "bool", type(None): "null"}


def compose(text: str) -> list[yaml.Node]:
    """One node for each value in a row of them, as `jq` prints it. Raises `JSONDecodeError`."""
    decoder, at = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        at = decoder.raw_decode(text, space.end())[1]
    return list(_nodes(_tokens(text)))


def _tokens(text: str) -> Iterator[tuple[str, Any]]:
    mark = yaml.Mark("", 0, 0, 0, None, 0)
    for found in _TOKEN.finditer(text):
        if found[0] == "\n":
            mark = yaml.Mark("", 0, mark.line + 1, 0, None, 0)
        else:
            yield found[0], mark


def _nodes(tokens: Iterator[tuple[str, Any]]) -> Iterator[yaml.Node]:
    """Up to the bracket that closes them."""
    for token, mark in tokens:
        if token in "]}":
            return
        if token == "[":
            yield yaml.SequenceNode("tag:yaml.org,2002:seq", list(_nodes(tokens)), mark)
        elif token == "{":
            items = list(_nodes(tokens))
            yield yaml.MappingNode(
                "tag:yaml.org,2002:map", list(zip(items[::2], items[1::2], strict=True)), mark
            )
        else:
            value = json.loads(token)
            # As Go's decoder does, and so kubectl.
            text = _HALF_A_PAIR.sub("\N{REPLACEMENT CHARACTER}", value) if isinstance(value, str) else token
            yield yaml.ScalarNode(f"tag:yaml.org,2002:{_TAGS[type(value)]}", text, mark)
