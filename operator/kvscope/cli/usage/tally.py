"""The sums that both sources fill, and their three forms."""

import csv
import re
import sys
from collections import defaultdict
from dataclasses import astuple, dataclass, field, fields
from typing import Literal, NamedTuple

from kvscope.cli.output import Part, printable, table
from kvscope.cli.usage.period import Period, stamp

Quantity = Literal["requests", "prompt", "cached", "output", "token-seconds"]

_MONTHS = "jan|january|feb|february|mar|march|apr|april|may|jun|june|jul|july|aug|august|sep|sept|september"
_MONTHS += "|oct|october|nov|november|dec|december"
_NOT_READ_AS_TEXT = re.compile(rf"[^a-z]|(true|false)$|({_MONTHS})[-./ ]?[0-9]", re.IGNORECASE)


class Payer(NamedTuple):
    namespace: str
    cache_namespace: str
    group: str = ""
    """A Group holds its cache as one, so that is no member's."""
    tenant: str = ""

    @classmethod
    def of_scope(cls, namespace: str, cache_namespace: str, scope: str) -> "Payer":
        if scope.startswith("group/"):
            return cls(namespace, cache_namespace, group=scope.removeprefix("group/"))
        return cls(namespace, cache_namespace, tenant=scope.removeprefix("tenant/"))


@dataclass(frozen=True)
class Row:
    namespace: str
    cache_namespace: str
    tenant: str | None
    group: str | None
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    held_token_hours: float


@dataclass
class Tally:
    sums: defaultdict[Payer, defaultdict[Quantity, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    warnings: list[str] = field(default_factory=list)
    """Why the sums may be short."""

    def rows(self) -> list[Row]:
        return [
            Row(
                payer.namespace,
                payer.cache_namespace,
                payer.tenant or None,
                payer.group or None,
                requests=round(sums["requests"]),
                prompt_tokens=round(sums["prompt"]),
                cached_tokens=round(sums["cached"]),
                output_tokens=round(sums["output"]),
                held_token_hours=round(sums["token-seconds"] / 3600, 3),
            )
            for payer, sums in sorted(self.sums.items())
            if any(sums.values())
        ]


def draw(rows: list[Row], period: Period) -> list[Part]:
    numbers = ("REQUESTS", "PROMPT", "CACHED", "OUTPUT", "HELD (TOKEN-HOURS)")
    cells = (
        [
            *(row.namespace, row.cache_namespace, row.tenant or f"group/{row.group}"),
            *(f"{n:,}" for n in (row.requests, row.prompt_tokens, row.cached_tokens, row.output_tokens)),
            f"{row.held_token_hours:,.1f}",
        ]
        for row in rows
    )
    title = f"From {stamp(period.start)} to {stamp(period.end)}"
    if not rows:
        return [f"{title}: no usage"]
    return [title, *table(("NAMESPACE", "CACHE", "TENANT", *numbers), cells, right=numbers)]


def write_csv(rows: list[Row]) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(each.name for each in fields(Row))
    for row in rows:
        writer.writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in astuple(row))


def _as_text(name: str) -> str:
    """A spreadsheet ignores quotes: it takes `007` for a number, `may-1` for a date and `=` for code."""
    return "'" * bool(_NOT_READ_AS_TEXT.match(name)) + printable(name)
