"""Sums saved records. They are exact, and overlapping copies of a log count once."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter, ValidationError

from kvscope.cli.errors import NO, CliError
from kvscope.cli.files.logs import files_in, lines_of, record_in
from kvscope.cli.output import count
from kvscope.cli.usage.period import Period
from kvscope.cli.usage.tally import Payer, Tally

Count = Annotated[int, Field(ge=0, lt=2**63)]


class _Record(BaseModel):
    time: AwareDatetime
    pod: str
    namespace: str
    cache_namespace: str


class _Request(_Record):
    event: Literal["kvscope.request"]
    request_id: str
    engine_request_id: str = ""
    tenant: str = ""
    prompt_tokens: Count | None = None
    matched_tokens: Count = 0
    output_tokens: Count | None = None


class _Held(_Record):
    event: Literal["kvscope.held"]
    seconds: float = Field(gt=0, allow_inf_nan=False)
    scope: str
    token_seconds: Count


_EITHER = TypeAdapter[_Request | _Held](Annotated[_Request | _Held, Field(discriminator="event")])


def tally_records(
    paths: Sequence[Path], period: Period, *, namespace: str | None, cache: str | None
) -> Tally:
    tally, uncounted = Tally(), 0
    for record in _distinct(paths, tally.warnings):
        if namespace not in (None, record.namespace) or cache not in (None, record.cache_namespace):
            continue
        time = record.time.timestamp()
        if isinstance(record, _Held):
            inside = min(time, period.end) - max(time - record.seconds, period.start)
            sums = tally.sums[Payer.of_scope(record.namespace, record.cache_namespace, record.scope)]
            sums["token-seconds"] += record.token_seconds * max(inside, 0) / record.seconds
        elif record.tenant and period.start < time <= period.end:
            sums = tally.sums[Payer(record.namespace, record.cache_namespace, tenant=record.tenant)]
            sums["output"] += record.output_tokens or 0
            if record.prompt_tokens is not None:
                sums["requests"] += 1
                sums["prompt"] += record.prompt_tokens
                sums["cached"] += record.matched_tokens
                uncounted += record.output_tokens is None
    if uncounted:
        tally.warnings.append(
            f"the output tokens of {count(uncounted, 'request')} are missing, as its pod did not count them"
        )
    return tally


def _distinct(paths: Sequence[Path], warnings: list[str]) -> Iterator[_Request | _Held]:
    seen: set[bytes] = set()
    for path in files_in(paths):
        damaged, found = [], False
        for number, line in lines_of(path):
            if not (text := record_in(line)):
                continue
            try:
                record = _EITHER.validate_json(text)
            except ValidationError:
                damaged.append(number)
                continue
            found = True
            own = record.scope if isinstance(record, _Held) else record.engine_request_id or record.request_id
            name = repr((record.namespace, record.pod, record.time.timestamp(), own))
            if (key := hashlib.blake2b(name.encode(), digest_size=12).digest()) not in seen:
                seen.add(key)
                yield record
        if damaged:
            warnings.append(
                f"{path}: left out {count(len(damaged), 'damaged record')}, from line {damaged[0]}"
            )
        elif not found:
            warnings.append(f"{path} has no record")
    if not seen:
        raise CliError("no record was found; give the engine's log as plain text, a record a line", code=NO)
