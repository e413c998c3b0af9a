"""Answers kubectl when it completes `kubectl kvscope`."""

import sys

import typer
from typer._completion_classes import BashComplete

from kvscope.cli.main import build

# kubectl's directives: whether the shell may offer file names when nothing else fits.
_FILES, _NO_FILES = ":0", ":4"
_PATH_FLAGS = ("-f", "--filename", "--kubeconfig", "--dir", "--plot", "simulate")


def complete_for_kubectl() -> None:
    """The program `kubectl_complete-kvscope`: it is given the words so far, the unfinished one last."""
    *words, incomplete = sys.argv[1:] or [""]
    if words and words[-1] in _PATH_FLAGS and not incomplete.startswith("-"):
        print(_FILES)
        return
    shell = BashComplete(typer.main.get_command(build()), {}, "kvscope", "")
    print(*(item.value for item in shell.get_completions(words, incomplete)), _NO_FILES, sep="\n")
