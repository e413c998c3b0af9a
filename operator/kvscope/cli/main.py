"""Builds the command line from the modules in `commands`."""

import importlib
import pkgutil

import typer

from kvscope.cli import commands


def build() -> typer.Typer:
    # Locals stay out of tracebacks because they may hold keys.
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_show_locals=False)

    @app.callback()
    def kvscope() -> None:
        """Make vLLM's prefix cache safe to share."""

    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    build()()
