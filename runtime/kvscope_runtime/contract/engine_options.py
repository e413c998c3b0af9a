"""What kvscope knows of vLLM's flags and variables, from the table in `engine_options.toml`."""

import difflib
import math
import tomllib
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any, Literal, NamedTuple

TELEMETRY = "OTEL_"


class Option(NamedTuple):
    verdict: Literal["refused", "reserved", "harmless", "identity"]
    reason: str = ""
    """Why no spec may have it; empty if one may."""


def _options(groups: list[dict[str, Any]]) -> dict[str, Option]:
    return {
        name: Option(group["verdict"], group.get("reason", ""))
        for group in groups
        for name in group["names"].split()
    }


_TABLE = tomllib.loads(files(__package__).joinpath("engine_options.toml").read_text(encoding="utf-8"))
_UNLISTED = Option("identity")

VARIABLES = _options(_TABLE["variables"])
FLAGS = _options(_TABLE["flags"])
"""By name, without the leading dashes."""
FLAGS |= {
    name.replace("no-enable-", "disable-"): FLAGS[name] for name in FLAGS if name.startswith("no-enable-")
}
REPEATS: tuple[str, ...] = tuple(_TABLE["repeats"]["flags"].split())
PATH_FLAGS: tuple[str, ...] = tuple(_TABLE["paths"]["flags"].split())

_SYNTAX = {part: names.split() for part, names in _TABLE["syntax"].items()}
SHORT: dict[str, str] = dict(pair.split("=") for pair in _SYNTAX["short"])
NEVER_OFF: list[str] = _SYNTAX["never-off"]
FIELDS: dict[str, str] = _TABLE["import"]["fields"]
GONE_KEYS: list[str] = _TABLE["import"]["gone-keys"].split()
RENAMED: dict[str, str] = _TABLE["import"]["renamed"]
NOT_IMPORTED: dict[str, str] = {
    name: group["reason"] for group in _TABLE["import"]["left-out"] for name in group["names"].split()
}


def flag(name: str) -> Option:
    return FLAGS.get(name, _UNLISTED)


def variable(name: str) -> Option:
    return Option("harmless") if name.startswith(TELEMETRY) else VARIABLES.get(name, _UNLISTED)


def only_repeats(name: str, values: Sequence[str]) -> bool:
    """Whether this flag asks for what kvscope sets anyway."""
    return "=".join((name, *values)) in REPEATS


def is_known_flag(name: str) -> bool:
    """In any of the spellings that vLLM gives a switch."""
    plain = name.removeprefix("no-")
    head, _, rest = plain.partition("-")
    opposite = {"enable": f"disable-{rest}", "disable": f"enable-{rest}"}.get(head)
    return name in FLAGS or plain in FLAGS or opposite in FLAGS


def most_values(name: str) -> float:
    """An unknown flag may take any number."""
    is_switch = name in _SYNTAX["switches"] or name.startswith(("enable-", "disable-", "no-"))
    if is_switch and name not in _SYNTAX["valued"]:
        return 0
    return math.inf if name in _SYNTAX["lists"] or name not in FLAGS else 1


def nearest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, known, n=1, cutoff=0.7)), None)
