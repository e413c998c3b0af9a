"""`kvscope demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the sandbox up, and print commands to try.")
    ] = False,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            help="The sandbox's folder.",
            show_default="a temporary one; with --keep, ~/.cache/kvscope/sandbox",
            file_okay=False,
        ),
    ] = None,
) -> None:
    """See kvscope at work on real Kubernetes and vLLM, without root, Docker or a GPU."""
    from kvscope.sandbox.demo.run import run_demo

    run_demo(folder=folder, keep=keep)


def register(app: typer.Typer) -> None:
    app.command()(demo)
