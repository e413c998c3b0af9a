"""`kvscope diff`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvscope.cli import options
from kvscope.cli.cluster.target import Target
from kvscope.cli.errors import NO, CliError, NoCluster
from kvscope.cli.group import CHECK
from kvscope.cli.options import Format

if TYPE_CHECKING:
    from kvscope.cli.files.validation import Declared


class Effect(StrEnum):
    change = "change"
    roll = "roll"
    cold = "cold"
    sharing = "sharing"
    problem = "problem"
    unknown = "unknown"
    never = "never"


def diff(
    paths: options.Files,
    prune: Annotated[
        bool, typer.Option("--prune", help="Take kvscope objects that the files lack to be deleted.")
    ] = False,
    fail_on: Annotated[
        list[Effect] | None,
        typer.Option(help="Exit with 1 for this effect only, and not for any change. Repeatable."),
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Contact no hub, store or registry, and need no cluster.")
    ] = False,
    against: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="Compare with these earlier files, and contact nothing. Repeatable."
        ),
    ] = None,
    timeout: Annotated[str, options.duration_option("How long one source may take to resolve.")] = "1m",
    recursive: options.Recursive = True,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Show what files would roll, whose cache would go cold, and who would newly share.

    Writes nothing. Like kubectl diff, exits with 1 if there are changes, and with 2 on an error.
    """
    import asyncio

    from kvscope.cli.cluster.connection import checked_name, run
    from kvscope.cli.diff import compare, report, text
    from kvscope.cli.output import paragraphs, show, show_json

    objects, limit = _read(paths, namespace, warn=True), options.duration(timeout)
    default = checked_name(namespace or "default", "namespace")
    if against:
        earlier = _read(against, namespace, warn=False)
        diffs = asyncio.run(compare.with_files(earlier, objects, namespace=default, prune=prune))
    else:
        try:
            diffs = run(
                Target(namespace, context, kubeconfig),
                lambda cluster: compare.with_cluster(
                    cluster, objects, prune=prune, offline=offline, timeout=limit
                ),
            )
        except NoCluster as error:
            if not offline:
                raise
            diffs = asyncio.run(compare.with_files((), objects, namespace=default, prune=prune))
            cause = str(error).rpartition(";")[0]
            message = f"{cause}, so everything is taken as new; give the applied files with --against"
            for each in diffs:
                each.unknown.insert(0, report.Unknown(message, (*report.NEW_CONTENT, "sharing")))
    effects = {effect for each in diffs for effect in each.effects}
    if output is Format.json:
        show_json({"effects": sorted(effects), "namespaces": diffs})
    else:
        show(paragraphs(map(text.draw, diffs)))
    failing = set(fail_on or [Effect.change])
    raise typer.Exit(NO if any(each.possible_effects & failing for each in diffs) else 0)


def _read(paths: list[Path], namespace: str | None, *, warn: bool) -> "list[Declared]":
    from kvscope.cli.files import validation
    from kvscope.cli.output import count, say, show

    files = validation.validate(paths)
    validation.require_objects(files)
    if files.problems:
        show(map(str, files.problems), err=True)
        raise CliError(f"the files have {count(len(files.problems), 'problem')}; fix that first")
    for warning in files.warnings if warn else ():
        say(("warning: ", "yellow"), str(warning))
    for declared in files.objects:
        if namespace and declared.namespace not in (None, namespace):
            message = f"is {declared.namespace}, and -n says {namespace}; leave out -n"
            raise CliError(str(declared.document.problem(("metadata", "namespace"), message)))
    return files.objects


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=CHECK)(diff)
