"""The period that a report covers."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from kvscope.cli.errors import CliError

_UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"([0-9]{1,6})([wdhms])"


@dataclass(frozen=True)
class Period:
    """After `start`, and up to `end`, so that two periods that meet count nothing twice."""

    start: float
    end: float

    @classmethod
    def of(cls, since: str, until: str | None, *, now: float) -> "Period":
        start = _moment("--since", since, now)
        end = min(_moment("--until", until, now), now) if until else now
        if not 0 <= start < end:
            raise CliError("--since must lie after 1970, and before both --until and the present")
        return cls(round(start, 3), round(end, 3))


def stamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _moment(flag: str, text: str, now: float) -> float:
    if re.fullmatch(f"({_PART})+", text):
        return now - sum(int(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise CliError(
            f"{flag} must be an age such as 30d, or a time such as 2026-11-01 or 2026-11-01T08:00+01:00"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
