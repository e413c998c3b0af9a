"""`kvscope status`."""

from typing import Annotated

import typer

from kvscope.cli import options
from kvscope.cli.cluster.target import Target
from kvscope.cli.errors import NO
from kvscope.cli.group import LOOK
from kvscope.cli.options import Format


def status(
    name: options.Cache = None,
    everywhere: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Look in every namespace.")
    ] = False,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Show what is wrong, then the models, scopes, versions and pods.

    Exits with 1 if something is not Ready.
    """
    from kvscope.cli.cluster.connection import Cluster, run
    from kvscope.cli.output import say, show, show_json
    from kvscope.cli.status.report import gather
    from kvscope.cli.status.text import draw

    async def report_on(cluster: Cluster) -> bool:
        report = await gather(cluster, name, everywhere=everywhere)
        if output is Format.json:
            show_json(report)
        elif lines := draw(report, namespaces=everywhere):
            show(lines)
        elif everywhere:
            say("No kvscope resources found.")
        else:
            say(f"No kvscope resources in namespace {cluster.namespace}. Choose another with -n, or try -A.")
        return report.ready

    raise typer.Exit(0 if run(Target(namespace, context, kubeconfig), report_on) else NO)


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=LOOK)(status)
