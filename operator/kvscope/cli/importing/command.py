"""`kvscope import`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kvscope.cli import options
from kvscope.cli.errors import CliError
from kvscope.cli.group import CHECK
from kvscope.cli.options import Format

_STYLES = {"left out": "yellow", "changed": "yellow", "check": "cyan", "to do": "bold"}


def import_(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[-- vllm serve MODEL FLAGS...]", show_default=False)
    ] = None,
    paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--filename", "-f", help="A Deployment, script, Compose or config file; - for stdin. Repeatable."
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="For the resources; from the model's by default.")] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A variable that vLLM was started with. Repeatable."),
    ] = None,
    accelerator: Annotated[
        str | None, typer.Option(metavar="RESOURCE", help="What pods ask for, such as amd.com/gpu; or none.")
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Print the resources that serve what a vLLM command or Deployment serves. Needs no cluster.

    What cannot carry over is named on stderr. Keys and tokens are never printed.
    """
    from kvscope.cli.files.writing import as_yaml
    from kvscope.cli.importing import inputs, resources
    from kvscope.cli.output import line, show, show_json

    if not (words or paths):
        raise CliError("give `-- vllm serve MODEL FLAGS...`, or -f FILE")
    if not all("=" in pair for pair in env or ()):
        raise CliError("--env takes NAME=VALUE")
    values = {key: value for key, _, value in (pair.partition("=") for pair in env or ())}
    try:
        # Whatever the locale, since that decides how Python reads its arguments.
        words = [os.fsencode(word).decode(errors="replace") for word in words or ()]
        servers = inputs.servers(words, paths or (), values)
    except RecursionError:
        raise CliError("the scripts or variables nest without end; give the command itself") from None
    results = resources.imported(servers, name=name, namespace=namespace, accelerator=accelerator)
    objects = [manifest for result in results for manifest in result.objects]
    if output is Format.json:
        show_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        print(as_yaml(objects), end="", flush=True)
    for result in results:
        notes = sorted(result.notes, key=lambda note: list(_STYLES).index(note.level))
        whose = f"{result.name}: " if len(results) > 1 else ""
        lines = (line(whose, (f"{n.level}: ", _STYLES[n.level]), f"{n.subject}: {n.text}") for n in notes)
        show(lines, err=True)


def register(app: typer.Typer) -> None:
    # Without `--`, everything from `vllm` on is still the command's.
    app.command("import", rich_help_panel=CHECK, context_settings={"allow_interspersed_args": False})(import_)
