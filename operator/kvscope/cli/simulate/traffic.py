"""Tells saved records from a trace, and reads whichever it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from kvscope.cli.errors import CliError
from kvscope.cli.files.logs import record_in
from kvscope.cli.simulate import MOST_BLOCKS
from kvscope.cli.simulate.records import Recorded, read_records
from kvscope.cli.simulate.trace import Prompt, lines_in, prompts_in

_BLOCK_SIZE, _BLOCKS = 512, 4000
_LONGEST_PREAMBLE = 100_000
"""The lines that a log may have before its first record."""


@dataclass(frozen=True)
class Traffic:
    prompts: list[Prompt]
    block_size: int
    recorded: Recorded | None = None

    @property
    def blocks(self) -> int:
        """What the pods had, less their public prefix."""
        if not (self.recorded and self.recorded.pool):
            return _BLOCKS
        return min(max((self.recorded.pool - self.recorded.public) // self.block_size, 1), MOST_BLOCKS)


def read_traffic(paths: Sequence[Path], *, block_size: int | None, cache: str | None) -> Traffic:
    lines = lines_in(paths)
    head, size = list(islice(lines, 1)), block_size or _BLOCK_SIZE
    if not head:
        raise CliError(f"{paths[0]} has no requests. Give a trace, or a log with records.")
    try:
        prompts_in(head, block_size=size)
    except CliError:
        first = next(
            (text for _, text in islice(chain(head, lines), _LONGEST_PREAMBLE) if record_in(text)), None
        )
        if first is None:
            raise
    else:
        if cache:
            raise CliError("--cache chooses among records, and this is a trace; leave it out")
        return Traffic(prompts_in(chain(head, lines), block_size=size), size)
    recorded = read_records(chain([first], (text for _, text in lines)), cache=cache)
    if block_size not in (None, recorded.block_size):
        raise CliError(f"the records' blocks have {recorded.block_size} tokens; leave out --block-size")
    return Traffic(recorded.prompts, recorded.block_size, recorded)
