"""Completes names from the cluster, and answers kubectl when it completes `kubectl kvscope`."""

import asyncio
import sys
from collections.abc import Sequence

import typer
from typer._completion_classes import BashComplete

from kvscope.cli.errors import CliError
from kvscope.cli.options import Target

_PATIENCE = 3.0
# kubectl's directives: whether the shell may offer file names when nothing else fits.
_FILES, _NO_FILES = ":0", ":4"
_PATH_FLAGS = ("-f", "--filename", "--kubeconfig", "--dir", "--plot", "simulate")


def live_names(target: Target, kinds: Sequence[str]) -> list[str]:
    """Nothing when the cluster cannot be asked: an error would land in the middle of the user's line."""
    from kvscope.cli.cluster import Cluster, run

    async def ask(cluster: Cluster) -> list[str]:
        async with asyncio.timeout(_PATIENCE):
            return [
                (f"{kind.lower()}/" if len(kinds) > 1 else "") + item["metadata"]["name"]
                for kind in kinds
                for item in await cluster.list(kind)
            ]

    try:
        return run(target, ask)
    except (CliError, TimeoutError):
        return []


def complete_for_kubectl() -> None:
    """The program `kubectl_complete-kvscope`: it is given the words so far, the unfinished one last."""
    from kvscope.cli.main import build

    *words, incomplete = sys.argv[1:] or [""]
    if words and words[-1] in _PATH_FLAGS and not incomplete.startswith("-"):
        print(_FILES)
        return
    shell = BashComplete(typer.main.get_command(build()), {}, "kvscope", "")
    print(*(item.value for item in shell.get_completions(words, incomplete)), _NO_FILES, sep="\n")
