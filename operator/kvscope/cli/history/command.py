"""`kvscope history`."""

import typer

from kvscope.cli import options
from kvscope.cli.cluster.target import Target
from kvscope.cli.group import LOOK
from kvscope.cli.options import Format


def history(
    name: options.Cache = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """List each version, and why it rolled."""
    from kvscope.cli.cluster.connection import Cluster, run
    from kvscope.cli.history.rolls import HistoryView, draw, history_of
    from kvscope.cli.output import paragraphs, show, show_json

    async def read(cluster: Cluster) -> list[HistoryView]:
        world = await cluster.world("Pod", "ControllerRevision")
        return [history_of(cache, world) for cache in cluster.caches(world, name)]

    histories = run(Target(namespace, context, kubeconfig), read)
    if output is Format.json:
        show_json({"cacheNamespaces": histories})
    else:
        show(paragraphs(map(draw, histories)))


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=LOOK)(history)
