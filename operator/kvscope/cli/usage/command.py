"""`kvscope usage`."""

import os
import time
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvscope.cli import options
from kvscope.cli.errors import CliError
from kvscope.cli.group import LOOK

if TYPE_CHECKING:
    from kvscope.cli.usage.prometheus import Prometheus

_URL, _TOKEN = "KVSCOPE_PROMETHEUS", "KVSCOPE_PROMETHEUS_TOKEN"


class Form(StrEnum):
    text = "text"
    json = "json"
    csv = "csv"


def usage(
    name: options.Cache = None,
    since: Annotated[
        str, typer.Option(metavar="WHEN", help="An age such as 30d, or a time such as 2026-11-01 (UTC).")
    ] = "30d",
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Now by default.")] = None,
    prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help=f"${_URL} by default. ${_TOKEN} is its Bearer token.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="Sent to Prometheus. Repeatable.")
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificates to trust for Prometheus.")
    ] = None,
    logs: Annotated[
        list[Path] | None,
        typer.Option("--filename", "-f", help="Saved records: a log, a folder, or - for stdin. Repeatable."),
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="All by default.")
    ] = None,
    output: Annotated[
        Form, typer.Option("--output", "-o", help="For people, programs or spreadsheets.")
    ] = Form.text,
) -> None:
    """Sum each tenant's requests, tokens and cache held, from Prometheus or saved records."""
    from kvscope.cli.output import say, show, show_json
    from kvscope.cli.usage.period import Period, stamp
    from kvscope.cli.usage.tally import draw, write_csv

    period = Period.of(since, until, now=time.time())
    if logs and prometheus:
        raise CliError("give --prometheus or -f, not both")
    if logs:
        from kvscope.cli.usage.records import tally_records

        tally = tally_records(logs, period, namespace=namespace, cache=name)
    else:
        from kvscope.cli.usage.prometheus import tally_prometheus

        with closing(_connect(prometheus or os.environ.get(_URL), header or [], ca_file)) as server:
            tally = tally_prometheus(server, period, namespace=namespace, cache=name)
    rows = tally.rows()
    for warning in tally.warnings:
        say(("warning: ", "yellow"), warning)
    if output is Form.json:
        about = {"since": stamp(period.start), "until": stamp(period.end), "warnings": tally.warnings}
        show_json({**about, "usage": rows})
    elif output is Form.csv:
        write_csv(rows)
    else:
        show(draw(rows, period))


def _connect(url: str | None, lines: list[str], ca_file: Path | None) -> "Prometheus":
    import ssl

    from kvscope.cli.usage.prometheus import Prometheus

    if not url:
        raise CliError(f"name a source: --prometheus URL or ${_URL}, or saved records with -f")
    if not all(":" in line for line in lines):
        raise CliError("--header must be written as 'NAME: VALUE'")
    headers = {name.strip(): value.strip() for name, value in (line.split(":", 1) for line in lines)}
    if token := os.environ.get(_TOKEN, "").strip():
        headers["Authorization"] = f"Bearer {token}"
    try:
        return Prometheus(
            url, headers=headers, trust=not ca_file or ssl.create_default_context(cafile=ca_file)
        )
    except OSError as error:
        raise CliError(f"cannot use {ca_file}: {error.strerror}; give certificates in PEM") from None


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=LOOK)(usage)
