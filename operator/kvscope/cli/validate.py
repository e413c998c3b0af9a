"""`kvscope validate`."""

import typer

from kvscope.cli import options
from kvscope.cli.errors import NO
from kvscope.cli.group import CHECK
from kvscope.cli.options import Format


def validate(
    paths: options.Files,
    recursive: options.Recursive = True,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Check files as the API server and the operator would, without a cluster.

    Exits with 1 if one of them would be refused.
    """
    from kvscope.cli.files import validation
    from kvscope.cli.output import count, line, show, show_json

    result = validation.validate(paths)
    validation.require_objects(result)
    valid = [f"{declared.kind} {declared.name}" for declared in result.objects]
    if output is Format.json:
        found = {"problems": result.problems, "warnings": result.warnings, "skipped": result.skipped}
        show_json({"valid": not result.problems, "objects": valid, **found})
    else:
        skipped = f" Skipped {count(result.skipped, 'document')} of other kinds." if result.skipped else ""
        verdict = (f"{count(len(valid), 'object')} valid.", "green")
        if result.problems:
            verdict = (f"{count(len(result.problems), 'problem')}; {verdict[0]}", "bold red")
        warnings = (line(("warning: ", "yellow"), str(warning)) for warning in result.warnings)
        show([*map(str, result.problems), *warnings, line(verdict, skipped)])
    raise typer.Exit(NO if result.problems else 0)


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=CHECK)(validate)
