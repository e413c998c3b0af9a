"""Reads `engine.args` as vLLM's parser would."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from kvscope.api.engine import EngineSpec, flag_name
from kvscope_runtime.contract import engine_options as options


class ExtraFlag(NamedTuple):
    name: str
    words: tuple[str, ...]
    """The flag, spelled with dashes and without its value, and then its values."""


def extra_flags(engine: EngineSpec) -> list[ExtraFlag]:
    """Sorted by name, and pods get them so: reordering or respelling `args` then changes nothing."""
    flags: list[ExtraFlag] = []
    for arg in engine.args:
        name = flag_name(arg)
        if name is not None:
            head, equals, value = arg.partition("=")
            spelled = f"--{name}{head[len(name) + 2 :]}"
            flags.append(ExtraFlag(name, (spelled, value) if equals else (spelled,)))
        elif flags:
            flags[-1] = ExtraFlag(flags[-1].name, (*flags[-1].words, arg))
    needed = (flag for flag in flags if not options.only_repeats(flag.words[0][2:], flag.words[1:]))
    return sorted(needed, key=lambda flag: flag.name)


def uses_of(name: str, flags: Sequence[ExtraFlag]) -> list[ExtraFlag]:
    """Also those that abbreviate it."""
    return [f for f in flags if f.name == name or (name.startswith(f.name) and f.name not in options.FLAGS)]


def value_of(name: str, flags: Sequence[ExtraFlag]) -> str | None:
    return next((flag.words[1] for flag in reversed(uses_of(name, flags)) if flag.words[1:]), None)


def keys_of(name: str, flags: Sequence[ExtraFlag]) -> dict[str, object]:
    """Of a flag that takes a JSON object, whole or as `--flag.key=value`. The pod refuses bad JSON."""
    found: dict[str, object] = {}
    for head, *values in (flag.words for flag in uses_of(name, flags)):
        text = values[0] if values else ""
        value: object = text
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
        if "." in head:
            found[head.split(".")[1].removesuffix("+")] = value
        elif isinstance(value, dict):
            found |= value
    return {key.replace("-", "_"): value for key, value in found.items()}
