"""Reads a trace in Mooncake's format: one JSON object a line, with `input_length` and `hash_ids`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from kvscope.cli.errors import CliError
from kvscope.cli.files.logs import files_in, lines_of

_TOOL_CALLS = ("tool_calls", "function_call", "tool_use")
"""As OpenAI's API has said it, now and formerly, and as Anthropic's does."""


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: int
    blocks: tuple[int, ...]
    """Its whole blocks. Two prompts have the same number where they are equal up to that block's end."""
    tenant: str | None = None
    at: float = 0.0
    """Seconds since the trace began. Never less than those of the prompt before."""
    calls_tool: bool = False
    pool: str = ""
    """The pod and rank that served it."""


class _Line(BaseModel):
    """A whole number may be written 7, 7.0 or "7", as exports from data frames have it."""

    input_length: Annotated[int, Field(ge=1)]
    hash_ids: list[Annotated[int | str, Field(union_mode="left_to_right")]]
    tenant: str | int | None = None
    timestamp: Annotated[
        Annotated[float, Field(gt=-(2**63), lt=2**63)] | datetime | None, Field(union_mode="left_to_right")
    ] = None
    finish_reason: object = None

    @property
    def seconds(self) -> float | None:
        if isinstance(self.timestamp, datetime):
            return (
                self.timestamp - datetime(1970, 1, 1, tzinfo=self.timestamp.tzinfo and UTC)
            ).total_seconds()
        return None if self.timestamp is None else self.timestamp / 1000


class Numbering:
    """Numbers each block by its id and all that precedes it, which not every trace's own ids do."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, object], int] = {}

    def chain(self, ids: Iterable[object]) -> tuple[int, ...]:
        numbers, parent = self._numbers, -1
        return tuple([parent := numbers.setdefault((parent, one), len(numbers)) for one in ids])


def read_trace(path: Path, *, block_size: int) -> list[Prompt]:
    return prompts_in(lines_in([path]), block_size=block_size)


def lines_in(paths: Sequence[Path]) -> Iterator[tuple[str, str]]:
    """Each after the words that say where it is."""
    for path in files_in(paths):
        for number, text in lines_of(path, newline=None):
            yield f"{path}, line {number}", text


def prompts_in(lines: Iterable[tuple[str, str]], *, block_size: int) -> list[Prompt]:
    numbering, prompts = Numbering(), []
    start, at = None, 0.0
    for where, text in lines:
        line = _parse(text, block_size=block_size, where=where)
        blocks = numbering.chain(line.hash_ids[: line.input_length // block_size])
        tenant = None if line.tenant is None else str(line.tenant)
        if (seconds := line.seconds) is not None:
            start = seconds if start is None else start
            at = max(at, round(seconds - start, 3))
        prompts.append(Prompt(line.input_length, blocks, tenant, at, line.finish_reason in _TOOL_CALLS))
    # A trace in which no time passes gets a request each second.
    return prompts if at else [replace(prompt, at=float(index)) for index, prompt in enumerate(prompts)]


def _parse(text: str, *, block_size: int, where: str) -> _Line:
    try:
        line = _Line.model_validate_json(text.strip())
    except ValidationError as error:
        raise CliError(f"{where}: {_describe(error)}.") from None
    whole, needed = line.input_length // block_size, -(-line.input_length // block_size)
    # Some traces give the last, partial block an id and some do not.
    if not whole <= len(line.hash_ids) <= needed:
        raise CliError(
            f"{where}: {line.input_length} tokens make {needed} blocks of {block_size}, but there are "
            f"{len(line.hash_ids)} hash_ids. Set --block-size to the tokens for which one id stands."
        )
    return line


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    if problem["type"] == "string_unicode":
        return "not UTF-8 text. Save it as UTF-8, and if it is compressed, end its name in .xz, .gz or .bz2"
    if not problem["loc"]:
        return 'not a JSON object. Each line should look like {"input_length": 600, "hash_ids": [0, 1]}'
    if problem["loc"][0] == "timestamp":
        return "timestamp: should be milliseconds, or a time such as 2026-01-31T12:00:00Z"
    return f"{problem['loc'][0]}: {problem['msg'].lower()}"
