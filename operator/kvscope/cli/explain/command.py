"""`kvscope explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvscope.cli import options
from kvscope.cli.cluster.target import Target
from kvscope.cli.errors import NO, TROUBLE, CliError
from kvscope.cli.group import LOOK
from kvscope.cli.options import Format

if TYPE_CHECKING:
    from kvscope.cli.explain.records import Search

_MOST_SHOWN = 5


def explain(
    request_id: Annotated[str, typer.Argument(metavar="REQUEST_ID", help="The response's X-Request-Id.")],
    cache: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Search only this CacheNamespace's pods.",
            autocompletion=options.names_of("CacheNamespace"),
        ),
    ] = None,
    log: Annotated[
        Path | None,
        typer.Option("--filename", "-f", help="Search a saved log, or - for stdin, in place of the pods."),
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Say why a request hit or missed the cache, and what would help.

    Exits with 1 if there is no record of it.
    """
    from kvscope.cli.cluster.connection import run
    from kvscope.cli.explain import explanation, records
    from kvscope.cli.output import paragraphs, say, show, show_json

    wanted = request_id.strip()
    if log:
        found = _search_file(log, wanted)
    else:
        found = run(Target(namespace, context, kubeconfig), lambda c: records.search(c, wanted, cache=cache))
        _require_record(found, wanted)
    told = [
        (record, explanation.explain(record, replicas=found.replicas(record.cache_namespace)))
        for record in sorted(found.records, key=lambda record: record.time)
    ]
    if output is Format.json:
        show_json({"requests": [{**vars(e), "record": r.model_dump(exclude_unset=True)} for r, e in told]})
        return
    if len(told) > 1:
        say(f"{len(told)} requests had this id. The last {min(len(told), _MOST_SHOWN)} follow, oldest first.")
    show(paragraphs(explanation.draw(*each) for each in told[-_MOST_SHOWN:]))


def _search_file(log: Path, request_id: str) -> "Search":
    from kvscope.cli.explain.records import Search, records_in
    from kvscope.cli.files.logs import files_in, lines_of

    lines = (line for path in files_in([log]) for _, line in lines_of(path))
    found = Search(list(records_in(lines, request_id, prefixed=True)))
    if not found.records:
        raise CliError(
            f"{log} has no record of request {request_id}; it must hold the engine's lines", code=NO
        )
    return found


def _require_record(found: "Search", request_id: str) -> None:
    from kvscope.cli.output import count

    if found.records:
        return
    if found.unread:
        raise CliError(
            f"no record of request {request_id}, but a log was unreadable: {found.unread[0]}", code=TROUBLE
        )
    raise CliError(
        f"no record of request {request_id} in the logs of {count(len(found.pods), 'pod')}; "
        "check the id and -n, or give a saved log with -f if its pod is gone or its log has rotated",
        code=NO,
    )


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=LOOK)(explain)
