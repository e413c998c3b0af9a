"""`kvscope rotate`, `reconcile`, `approve` and `rollback`."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from kvscope.cli import options
from kvscope.cli.cluster.target import Target
from kvscope.cli.errors import NO, CliError
from kvscope.cli.group import ACT
from kvscope.cli.options import Format

if TYPE_CHECKING:
    from kvscope.api.cache_namespace_status import Pending

_ROTATABLE = ("Tenant", "SharingPolicy", "CacheNamespace")
_ALL = ("Model", "Adapter", *_ROTATABLE)
_SHORTEST_DIGEST = 12


def rotate(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="KIND/NAME",
            help="A tenant, sharingpolicy or cachenamespace.",
            autocompletion=options.names_of(*_ROTATABLE),
        ),
    ],
    wait: options.Wait = True,
    timeout: options.Timeout = "2m",
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Retire and erase cached state; -o json gives a receipt. No pod restarts."""
    from kvscope.cli.actions import requests, rotation
    from kvscope.cli.cluster.connection import Cluster, run

    async def work(cluster: Cluster) -> requests.Done:
        resource = await requests.find(cluster, words, _ROTATABLE)
        return await rotation.rotate(cluster, resource, timeout=options.duration(timeout) if wait else None)

    run(Target(namespace, context, kubeconfig), work).print(as_json=output is Format.json)


def reconcile(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="KIND/NAME", help="Such as model/smol.", autocompletion=options.names_of(*_ALL)
        ),
    ],
    wait: options.Wait = True,
    timeout: options.Timeout = "5m",
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Check a source or an image's tag now, and not at the next interval."""
    from kvscope.cli.actions import requests
    from kvscope.cli.cluster.connection import Cluster, run

    async def work(cluster: Cluster) -> requests.Done:
        resource = await requests.find(cluster, words, _ALL)
        return await requests.reconcile(
            cluster, resource, timeout=options.duration(timeout) if wait else None
        )

    run(Target(namespace, context, kubeconfig), work).print(as_json=output is Format.json)


def approve(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]",
            help="A CacheNamespace; by default, the one that waits.",
            autocompletion=options.names_of("CacheNamespace"),
        ),
    ] = None,
    digest: Annotated[
        str | None, typer.Option("--digest", metavar="DIGEST", help="Approve only if this is what waits.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Approve whatever waits, without asking.")] = False,
    wait: options.Wait = True,
    timeout: options.Timeout = "1h",
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Show what waits under rollout.approval: Manual, and approve exactly that."""
    from kvscope.cli.actions import requests
    from kvscope.cli.cluster.connection import run
    from kvscope.cli.output import abridged, line, show

    target = Target(namespace, context, kubeconfig)
    cache, pending = run(target, lambda cluster: requests.pending_in(cluster, name))
    heading = line("CacheNamespace ", (cache.name, "bold"), f" waits for approval of {pending.digest}")
    show([heading, *(f"  {abridged(change)}" for change in pending.changes)], err=True)
    _confirm(pending, digest=digest, yes=yes)
    limit = options.duration(timeout) if wait else None
    done = run(target, lambda cluster: requests.approve(cluster, cache, pending.digest, timeout=limit))
    done.print(as_json=output is Format.json)


def _confirm(pending: "Pending", *, digest: str | None, yes: bool) -> None:
    if digest is not None:
        digits = digest.strip().removeprefix("sha256:")
        if len(digits) < _SHORTEST_DIGEST:
            raise CliError(f"--digest needs {_SHORTEST_DIGEST} digits or more")
        if not pending.digest.startswith(f"sha256:{digits}"):
            raise CliError(f"that is not {digest}, so nothing was approved; review it again", code=NO)
    elif not yes:
        if not sys.stdin.isatty():
            raise CliError(
                "nothing was approved, since there is no terminal to ask at; give --digest or --yes"
            )
        typer.confirm("Approve?", abort=True, err=True)


def rollback(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="A CacheNamespace.", autocompletion=options.names_of("CacheNamespace")
        ),
    ],
    to: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="A version on record; the one before by default.")
    ] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Take the pin off, and follow the spec again.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what to commit.")] = False,
    wait: options.Wait = True,
    timeout: options.Timeout = "1h",
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = Format.text,
) -> None:
    """Pin a CacheNamespace to an earlier version, and say what to commit under GitOps."""
    from kvscope.cli.actions.rollback import choose, outcome, pin
    from kvscope.cli.cluster.connection import Cluster, run
    from kvscope.cli.output import abridged, line, show, show_json

    if undo and to:
        raise CliError("give --to or --undo, not both")

    async def work(cluster: Cluster) -> None:
        cache, pinning = await choose(cluster, name, to=to, undo=undo)
        change = (
            "unpinned" if undo else f"pinned to version {pinning.pinned_version} ({pinning.model_revision})"
        )
        confirmed, message = False, abridged(f"{'would be ' if dry_run else ''}{change}")
        if not dry_run:
            await pin(cluster, cache, pinning)
        # Before the wait, which may take long enough for a sync to undo the pin.
        show(pinning.advice(), err=output is Format.json)
        if wait and not dry_run:
            confirmed, message = await outcome(cluster, cache, pinning, timeout=options.duration(timeout))
        if output is Format.json:
            show_json(replace(pinning, confirmed=confirmed, message=message))
        else:
            show([line(("✓ ", "green") if confirmed else "", f"CacheNamespace {name}: {message}")])

    run(Target(namespace, context, kubeconfig), work)


def register(app: typer.Typer) -> None:
    for command in (approve, reconcile, rollback, rotate):
        app.command(rich_help_panel=ACT)(command)
