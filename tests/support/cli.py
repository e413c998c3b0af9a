"""The command line, run in this process so that each call need not import it anew."""

import json
from functools import cache

from typer.testing import CliRunner

from kvscope.cli.main import build

_app = cache(build)


def kvscope(*arguments, stdin=None, code=0):
    """Checks the exit code, and gives the result with its `stdout` and `stderr`."""
    result = CliRunner().invoke(_app(), list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


class Plugin:
    """`kvscope` in the cluster and namespace of a `Kubectl`."""

    def __init__(self, kubectl):
        self._flags = ["--kubeconfig", kubectl.kubeconfig, "-n", kubectl.namespace]

    def __call__(self, *arguments, **options):
        return kvscope(*self._flags, *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "-o", "json", **options).stdout)


def as_stream(*objects):
    return "\n---\n".join(map(json.dumps, objects))
