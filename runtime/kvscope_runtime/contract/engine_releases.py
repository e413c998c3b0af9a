"""Which vLLM releases kvscope runs on: all from a floor, but for those known to be bad.

A release newer than the last reviewed one runs if its hooks prove themselves, and its pods say that it is
unreviewed.
"""

import re

OLDEST = (0, 32)
REVIEWED = (0, 36)
"""The newest series whose flags, variables, routes and fields have all been decided."""
KNOWN_BAD: dict[str, str] = {}
"""By release, such as `0.37.1`: what it does that kvscope cannot guard."""

SUPPORTED = "{}.{} to {}.{}".format(*OLDEST, *REVIEWED)
REMEDY = f"Set engine.image to vLLM {SUPPORTED}, or upgrade kvscope."


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def why_unsupported(version: str) -> str | None:
    if numbers(version)[:2] < OLDEST:
        return "it is older than {}.{}".format(*OLDEST)
    return KNOWN_BAD.get(".".join(map(str, numbers(version))))


def is_reviewed(version: str) -> bool:
    return numbers(version)[:2] <= REVIEWED
