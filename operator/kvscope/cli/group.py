"""A group of commands that behaves as kubectl's do: flags may come first, and an error is one line."""

from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from kvscope.cli.errors import CliError
from kvscope.cli.options import KUBECTL_FLAGS

LOOK = "Look"
CHECK = "Check files"
ACT = "Act"
"""The headings in `--help`."""
_ORDER = (
    *("status", "history", "explain", "top", "usage", "verify"),
    *("import", "validate", "diff", "simulate", "rotate"),
)
NOT_IN_IMAGE = {"matplotlib": "matplotlib", "numpy": "numpy", "rattler": "py-rattler", "uv": "uv"}
"""By module, the packages that manifests/Dockerfile leaves out."""


class KubectlGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, command_first(args))

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except CliError as error:
            _fail(error)
        except ModuleNotFoundError as error:
            package = NOT_IN_IMAGE.get((error.name or "").partition(".")[0])
            if package is None:
                raise
            remedy = "run it where pip has installed kvscope with its dependencies"
            _fail(CliError(f"this command needs {package}, which the image leaves out; {remedy}"))

    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(self.commands, key=lambda name: _ORDER.index(name) if name in _ORDER else len(_ORDER))


def _fail(error: CliError) -> NoReturn:
    from kvscope.cli.output import say

    say(("error: ", "bold red"), str(error))
    raise typer.Exit(error.code) from None


def command_first(args: list[str]) -> list[str]:
    """Moves the leading kubectl flags behind the command, which is where they are declared."""
    end = 0
    while end < len(args):
        word = args[end]
        if word in KUBECTL_FLAGS:
            end += 2
        elif word.partition("=")[0] in KUBECTL_FLAGS or word[:2] in KUBECTL_FLAGS:
            end += 1
        else:
            break
    flags, rest = args[:end], args[end:]
    if not rest or rest[0].startswith("-"):
        return [_detached(word) for word in rest]
    # What follows `--` is another program's.
    own = rest.index("--") if "--" in rest else len(rest)
    return [*(_detached(word) for word in (rest[0], *flags, *rest[1:own])), *rest[own:]]


def _detached(word: str) -> str:
    """kubectl reads `-o=json` as `-o json`; Click would keep the sign as part of the value."""
    return word[:2] + word[3:] if word[:3] in ("-n=", "-o=", "-f=") and word[3:] else word
