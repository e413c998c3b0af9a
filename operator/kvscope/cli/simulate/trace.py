"""Reads a trace in Mooncake's format: one JSON object a line, with `input_length` and `hash_ids`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError


class TraceError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: int
    blocks: tuple[int, ...]
    """Its whole blocks. Two prompts have the same number where they are equal up to that block's end."""
    tenant: str | None = None


class _Line(BaseModel):
    """A whole number may be written 7, 7.0 or "7", as exports from data frames have it."""

    input_length: Annotated[int, Field(ge=1)]
    hash_ids: list[Annotated[int | str, Field(union_mode="left_to_right")]]
    tenant: str | int | None = None


class Numbering:
    """Numbers each block by its id and all that precedes it, which not every trace's own ids do."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, object], int] = {}

    def chain(self, ids: Iterable[object]) -> tuple[int, ...]:
        numbers, parent = self._numbers, -1
        return tuple([parent := numbers.setdefault((parent, one), len(numbers)) for one in ids])


def read_trace(path: Path, *, block_size: int) -> list[Prompt]:
    numbering = Numbering()
    prompts = []
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for number, text in enumerate(lines, start=1):
                if text.strip():
                    line = _parse(text, block_size=block_size, where=f"{path}, line {number}")
                    blocks = numbering.chain(line.hash_ids[: line.input_length // block_size])
                    tenant = None if line.tenant is None else str(line.tenant)
                    prompts.append(Prompt(line.input_length, blocks, tenant))
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}.") from None
    if not prompts:
        raise TraceError(f"{path} has no requests. Each line should be a JSON object with hash_ids.")
    return prompts


def _parse(text: str, *, block_size: int, where: str) -> _Line:
    try:
        line = _Line.model_validate_json(text.strip())
    except ValidationError as error:
        raise TraceError(f"{where}: {_describe(error)}.") from None
    whole, needed = line.input_length // block_size, -(-line.input_length // block_size)
    # Some traces give the last, partial block an id and some do not.
    if not whole <= len(line.hash_ids) <= needed:
        raise TraceError(
            f"{where}: {line.input_length} tokens make {needed} blocks of {block_size}, but there are "
            f"{len(line.hash_ids)} hash_ids. Set --block-size to the tokens for which one id stands."
        )
    return line


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    if problem["type"] == "string_unicode":
        return "not UTF-8 text. Decompress the trace, or save it as UTF-8"
    if not problem["loc"]:
        return 'not a JSON object. Each line should look like {"input_length": 600, "hash_ids": [0, 1]}'
    return f"{problem['loc'][0]}: {problem['msg'].lower()}"
