"""The options that commands share, spelled as kubectl spells them. Cheap to import, as `--help` needs."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from kvscope.cli.cluster.target import Target

KUBECTL_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig", "-o", "--output")
"""Each takes a value, and may stand before the command as well as after it."""

_PANEL = "As in kubectl"


class Format(StrEnum):
    text = "text"
    json = "json"


def names_of(*kinds: str) -> Callable[[typer.Context, str], list[str]]:
    """Completes the names of live objects, as `kind/name` if there are several kinds."""

    def complete(ctx: typer.Context, incomplete: str) -> list[str]:
        from kvscope.cli.cluster.names import live_names

        target = Target(*(ctx.params.get(name) for name in ("namespace", "context", "kubeconfig")))
        return [name for name in live_names(target, kinds) if name.startswith(incomplete)]

    return complete


def _kubectl(*flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, rich_help_panel=_PANEL, **settings)


Namespace = Annotated[
    str | None, _kubectl("--namespace", "-n", metavar="NAME", help="The context's namespace by default.")
]
Context = Annotated[
    str | None, _kubectl("--context", metavar="NAME", help="The kubeconfig's context to use.")
]
Kubeconfig = Annotated[
    Path | None, _kubectl("--kubeconfig", metavar="FILE", help="$KUBECONFIG or ~/.kube/config by default.")
]
Output = Annotated[Format, _kubectl("--output", "-o", help="For people or for programs.")]

Cache = Annotated[
    str | None,
    typer.Argument(
        metavar="[NAME]", help="A CacheNamespace; all by default.", autocompletion=names_of("CacheNamespace")
    ),
]
Files = Annotated[
    list[Path],
    typer.Option(
        "--filename", "-f", help="A file, a folder with its subfolders, or - for stdin. Repeatable."
    ),
]
Recursive = Annotated[bool, typer.Option("--recursive", "-R", hidden=True)]
"""Always so, and accepted because kubectl needs it."""


def duration(text: str) -> float:
    """In seconds, from what a spec's durations may be."""
    from pydantic import TypeAdapter, ValidationError

    from kvscope.api.base import STRICT, Period, seconds

    try:
        return seconds(TypeAdapter(Period).validate_python(text, context=STRICT))
    except ValidationError:
        raise typer.BadParameter("must be a duration of 1s or more, such as 30s or 1h30m") from None


def _checked_duration(ctx: typer.Context, text: str | None) -> str | None:
    if text is not None and not ctx.resilient_parsing:
        duration(text)
    return text


def duration_option(text: str) -> Any:
    return typer.Option(metavar="DURATION", callback=_checked_duration, help=text)


Wait = Annotated[bool, typer.Option(help="Return only once it is in force.")]
Timeout = Annotated[str, duration_option("How long to wait.")]
