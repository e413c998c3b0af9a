"""Builds the command line from the modules in `commands`."""

import importlib
import pkgutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvscope.cli import commands
from kvscope.cli.group import KubectlGroup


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
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    # Usage lines and shell completion go by this name, also under `python -m`.
    plugin = "kubectl-kvscope"
    build()(prog_name=plugin if Path(sys.argv[0]).stem == plugin else "kvscope")
