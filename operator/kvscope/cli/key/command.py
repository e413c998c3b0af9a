"""`kvscope key create`."""

from typing import Annotated

import typer

from kvscope.cli import options
from kvscope.cli.cluster.target import Target
from kvscope.cli.group import ACT, KubectlGroup
from kvscope.cli.options import Format


def create(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", autocompletion=options.names_of("Tenant"))],
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="Who will hold it, such as backend; a new name by default."
        ),
    ] = None,
    secret: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The Secret for it; the Tenant's first, or TENANT-keys, by default."
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="End the key of that name. The cache stays.")
    ] = False,
    manifest: Annotated[
        bool, typer.Option("--manifest", help="Print a Secret to seal and commit, and touch no cluster.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Also change what a GitOps tool manages.")] = False,
    wait: options.Wait = True,
    timeout: options.Timeout = "2m",
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Make an API key for a Tenant. The key, and nothing else, goes to stdout."""
    import secrets

    from kvscope.cli.cluster.connection import Cluster, run
    from kvscope.cli.key import keys
    from kvscope.cli.output import say, show_json

    if replace and (manifest or not name):
        raise typer.BadParameter("needs --name, and cannot go with --manifest", param_hint="--replace")
    entry = name or f"key-{secrets.token_hex(3)}"
    if manifest:
        _print_manifest(tenant, entry=entry, secret=secret, namespace=namespace, output=output)
        return

    async def work(cluster: Cluster) -> None:
        stored = await keys.store(cluster, tenant, entry=entry, secret=secret, replace=replace, force=force)
        key = stored.key
        # Before the wait, so that a time-out does not lose it.
        if output is Format.json:
            show_json(key)
        else:
            print(key.key, flush=True)
        say(f"Stored as {entry} in Secret {key.secret}. kvscope will not show it again.")
        if stored.attached:
            say(f"Tenant {tenant} now names that Secret. Add this to its file too: {key.reference}")
        if wait:
            admission = await keys.wait_until_accepted(cluster, stored, timeout=options.duration(timeout))
            say(("✓ ", "green"), f"Tenant {tenant} has the key: {admission}")

    run(Target(namespace, context, kubeconfig), work)


def _print_manifest(
    tenant: str, *, entry: str, secret: str | None, namespace: str | None, output: Format
) -> None:
    import re

    import yaml

    from kvscope.cli.key.keys import NewKey
    from kvscope.cli.output import say, show_json

    # A Secret of its own, since applying it over another would drop that one's keys.
    key = NewKey(tenant, secret or f"{tenant}-{re.sub('[^a-z0-9]+', '-', entry.lower()).strip('-')}", entry)
    if output is Format.json:
        show_json(key.manifest(namespace))
    else:
        print(yaml.safe_dump(key.manifest(namespace), sort_keys=False), end="", flush=True)
    say(f"Encrypt this Secret before you commit it, and add to the spec of Tenant {tenant}: {key.reference}")


def register(app: typer.Typer) -> None:
    group = typer.Typer(cls=KubectlGroup, no_args_is_help=True, help="Make API keys for Tenants.")
    group.command()(create)
    app.add_typer(group, name="key", rich_help_panel=ACT)
