"""`kvscope sandbox up` and `down`."""

from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[
    Path | None,
    typer.Option(
        "--dir", help="The sandbox's folder.", show_default="~/.cache/kvscope/sandbox", file_okay=False
    ),
]


def up(folder: Folder = None) -> None:
    """Start a fresh cluster with the operator in it, and leave it running."""
    from kvscope.sandbox.sandbox import Sandbox
    from kvscope.sandbox.terminal import Terminal

    sandbox = Sandbox(folder)
    with Terminal() as terminal:
        terminal.start(sandbox, outlive=True)
        terminal.show_usage(sandbox, "kubectl get kvscope")


def down(folder: Folder = None) -> None:
    """End a sandbox and every process in it."""
    from kvscope.sandbox.sandbox import Sandbox

    sandbox = Sandbox(folder)
    typer.echo("The sandbox is down." if sandbox.down() else f"No sandbox is running in {sandbox.folder}.")


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Run a local cluster that needs no root, Docker or GPU.")
    group.command()(up)
    group.command()(down)
    app.add_typer(group, name="sandbox")
