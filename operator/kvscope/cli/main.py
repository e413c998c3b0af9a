"""Builds the command line. Each command offers `register(app)`, and imports its work lazily."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvscope.cli import demo, operator, sandbox, validate
from kvscope.cli.actions import command as actions
from kvscope.cli.diff import command as diff
from kvscope.cli.explain import command as explain
from kvscope.cli.group import KubectlGroup
from kvscope.cli.history import command as history
from kvscope.cli.importing import command as importing
from kvscope.cli.key import command as key
from kvscope.cli.simulate import command as simulate
from kvscope.cli.status import command as status
from kvscope.cli.top import command as top
from kvscope.cli.usage import command as usage
from kvscope.cli.verify import command as verify

_COMMANDS = (
    *(actions, demo, diff, explain, history, importing, key, operator),
    *(sandbox, simulate, status, top, usage, validate, verify),
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"kvscope {version('kvscope')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Make vLLM's prefix cache safe to share.

    kubectl's -n, --context, --kubeconfig and -o json may stand before or after a command.
    """


def build() -> typer.Typer:
    app = typer.Typer(
        cls=KubectlGroup,
        callback=_root,
        no_args_is_help=True,
        context_settings={"help_option_names": ["--help", "-h"]},
        # Locals stay out of tracebacks because they may hold keys.
        pretty_exceptions_show_locals=False,
    )
    for command in _COMMANDS:
        command.register(app)
    return app


def main() -> None:
    # Under an ASCII locale, a name or a mark is spelled out, as stderr does already.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Usage lines and shell completion go by this name, also under `python -m`.
    plugin = "kubectl-kvscope"
    build()(prog_name=plugin if Path(sys.argv[0]).stem == plugin else "kvscope")
