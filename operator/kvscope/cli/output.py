"""Everything that commands print passes through here, so that no one's text is read as markup or escapes."""

import json
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic.alias_generators import to_camel
from rich.console import Console
from rich.text import Text

Part = str | tuple[str, str] | Text
"""Plain text, text with its style, or what `line` has already made safe."""

_PROSE_WIDTH = 110


def printable(text: str) -> str:
    """Spells out control characters, line breaks and marks that reorder text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def line(*parts: Part) -> Text:
    result = Text()
    for part in parts:
        if isinstance(part, Text):
            result.append_text(part)
        else:
            text, style = (part, "") if isinstance(part, str) else part
            result.append(printable(text), style)
    return result


def show(lines: Iterable[Part], *, err: bool = False) -> None:
    """The terminal wraps long lines, so that pipes and copied commands get them whole."""
    Console(stderr=err, soft_wrap=True).print(Text("\n").join(map(line, lines)))


def say(*parts: Part) -> None:
    """Progress and notes go to stderr, and leave stdout to the result."""
    show([line(*parts)], err=True)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=_fields), flush=True)


def _fields(report: Any) -> dict[str, Any]:
    return {to_camel(name): value for name, value in vars(report).items()}


def table(header: Sequence[str], rows: Iterable[Sequence[Part]], *, right: Sequence[str] = ()) -> list[Text]:
    """In kubectl's manner. `right` names the columns of numbers."""
    cells = [[line((name, "bold")) for name in header], *([line(cell) for cell in row] for row in rows)]
    for name, column in zip(header, zip(*cells, strict=True), strict=True):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("right" if name in right else "left", width)
    lines = [Text("   ").join(row) for row in cells]
    for row in lines:
        row.rstrip()
    return lines


@dataclass
class Branch:
    label: Text
    children: list["Branch"] = field(default_factory=list)

    def lines(self) -> list[Text]:
        lines = [self.label]
        for child in self.children:
            first, rest = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            lines += [line((rest if i else first, "dim"), text) for i, text in enumerate(child.lines())]
        return lines


def paragraphs(blocks: Iterable[Sequence[Part]]) -> list[Part]:
    """With an empty line between those that are not empty."""
    return [part for block in blocks if block for part in ("", *block)][1:]


def section(title: Part, texts: Sequence[str]) -> list[Part]:
    """Sentences under a title, wrapped between words."""
    width = min(shutil.get_terminal_size().columns, _PROSE_WIDTH) if sys.stdout.isatty() else _PROSE_WIDTH
    wrapper = textwrap.TextWrapper(width, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    return [title, *(row for text in texts for row in wrapper.wrap(printable(text)))] if texts else []


def terms(fields: dict[str, Any]) -> list[str]:
    """Each field with its value, such as `offload.limit 25%`."""
    found = []
    for name, value in fields.items():
        found += (
            [f"{name}.{term}" for term in terms(value)] if isinstance(value, dict) else [f"{name} {value}"]
        )
    return found


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def age(timestamp: str) -> str:
    return span(time.time() - datetime.fromisoformat(timestamp).timestamp())


def abridged(text: str) -> str:
    """Cuts commits and digests to twelve digits. JSON has them whole."""
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,52}\b", r"\1", text)
