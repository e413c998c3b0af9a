"""`kvscope top`."""

import sys
from typing import Annotated

import typer

from kvscope.cli import options
from kvscope.cli.cluster.target import Target
from kvscope.cli.group import LOOK
from kvscope.cli.options import Format


def top(
    name: options.Cache = None,
    once: Annotated[
        bool, typer.Option("--once", help="Print one table, as in a pipe or with -o json.")
    ] = False,
    window: Annotated[
        str | None,
        options.duration_option(
            "Count the traffic of this long a time, and not all since the pods started. --once waits for it."
        ),
    ] = None,
    interval: Annotated[str, options.duration_option("How often the table is drawn anew.")] = "2s",
    direct: Annotated[
        bool, typer.Option("--direct", help="Call the pods' addresses, and not through the API server.")
    ] = False,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Watch each tenant's reuse, and what it holds against its budget."""
    import asyncio

    from kvscope.cli.cluster.connection import Cluster, run
    from kvscope.cli.output import paragraphs, show, show_json
    from kvscope.cli.top.meter import Meter, require_metrics, watch
    from kvscope.cli.top.usage import draw

    seconds = options.duration(window) if window else None

    async def work(cluster: Cluster) -> None:
        meter = Meter(cluster, name, window=seconds, direct=direct)
        if sys.stdout.isatty() and not once and output is Format.text:
            await watch(meter, interval=options.duration(interval))
        usages = await meter.read()
        require_metrics(usages)
        if seconds:
            await asyncio.sleep(seconds)
            usages = await meter.read()
            require_metrics(usages)
        if output is Format.json:
            show_json({"cacheNamespaces": usages})
        else:
            show(paragraphs(map(draw, usages)))

    run(Target(namespace, context, kubeconfig), work)


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=LOOK)(top)
