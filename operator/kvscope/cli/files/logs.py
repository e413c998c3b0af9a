"""Reads saved logs and traces a line at a time, compressed or not."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kvscope.cli.errors import CliError
from kvscope.cli.files.documents import opened

LONGEST_LINE = 1 << 24
"""In characters. A million tokens in blocks of 16, each named by a SHA-256, take a quarter of it."""
_UNPACKERS: dict[str, Callable[..., Any]] = {".xz": lzma.open, ".gz": gzip.open, ".bz2": bz2.open}
# Room for what kubectl, stern or a container runtime puts first, but not for the head of a line of vLLM's.
_RECORD = re.compile(r'\s*(?:[^\s{(]+\s+){0,3}(\{.*"event": ?"kvscope\.(?:request|held)".*)', re.DOTALL)


def files_in(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        yield from sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]


def lines_of(path: Path, *, newline: str | None = "\n") -> Iterator[tuple[int, str]]:
    """Each that is not blank, with its number. In a log, a lone CR is a caller's text and ends no line."""
    suffix = path.suffix.lower()
    with opened(path) as raw:
        unpacked = _UNPACKERS[suffix](raw) if suffix in _UNPACKERS else raw
        file = io.TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape", newline)
        try:
            for number, text in enumerate(iter(lambda: file.readline(LONGEST_LINE + 2), ""), start=1):
                if len(text.removesuffix("\n").removesuffix("\r")) > LONGEST_LINE:
                    raise CliError(
                        f"{path}, line {number}: longer than {LONGEST_LINE:,} characters. "
                        "Put each request on a line of its own."
                    )
                if not text.isspace():
                    yield number, text
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            if isinstance(error, OSError) and error.strerror:
                raise
            raise CliError(
                f"Cannot decompress {path}: {error}. Copy it again, or rename it if it is no {suffix} file."
            ) from None
        finally:
            file.detach()  # Or it would close stdin.


def record_in(line: str) -> str | None:
    """The JSON of the record that a line of a saved log holds."""
    # Logs that were joined have a byte-order mark where each began.
    match = _RECORD.match(line.removeprefix("\ufeff"))
    return match[1] if match else None
