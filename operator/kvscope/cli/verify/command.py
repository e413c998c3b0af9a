"""`kvscope verify`."""

import json
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from kvscope.cli import group, options

_COULD_NOT_RUN = 2


class Dtype(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


class TierChoice(StrEnum):
    memory = "memory"
    disk = "disk"


def _caller(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Callers (repeat these)")


def _where(text: str, *flags: str) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel="Connection")


def verify(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAMESPACE", help="A CacheNamespace.", autocompletion=options.names_of("CacheNamespace")
        ),
    ] = None,
    key_file: Annotated[
        list[Path] | None, _caller("A key or token; give two or more scopes.", "FILE")
    ] = None,
    key_env: Annotated[list[str] | None, _caller("The same, from a variable.", "NAME")] = None,
    peer_file: Annotated[list[Path] | None, _caller("A key that must share with the first.", "FILE")] = None,
    peer_env: Annotated[list[str] | None, _caller("The same, from a variable.", "NAME")] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
    output: options.Output = options.Format.text,
    direct: Annotated[bool, _where("Call pods at their addresses, not by port-forward.", "--direct")] = False,
    url: Annotated[str | None, _where("Check this server instead, with no cluster.")] = None,
    ca_file: Annotated[Path | None, _where("Certificates to trust, as PEM.")] = None,
    tls_server_name: Annotated[str | None, _where("The name on the server's certificate.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A model or adapter; the first listed by default.")
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Picks the tolerance; the spec's by default.")] = None,
    tolerance: Annotated[float | None, typer.Option(min=0, help="Replaces the dtype's tolerance.")] = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=64, max=1 << 17, help="About how long prompts are.")
    ] = 1024,
    trials: Annotated[int, typer.Option(min=20, max=10_000, help="Timed pairs for each pod.")] = 100,
    pools: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="The ranks, or routed pods, behind --url; the spec's by default."),
    ] = None,
    tier: Annotated[
        list[TierChoice] | None,
        typer.Option(help="A tier to check behind --url; a pod's own are known. Repeatable."),
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds for each request.")] = 120,
    as_json: Annotated[bool, typer.Option("--json", help="The same as -o json.")] = False,
) -> None:
    """Check a live deployment: hits in a scope, none across, equal logprobs, and no leak through timing.

    Exits with 0 on a pass, 1 on a failure, 2 if it could not run, and 3 if a check was inconclusive.
    """
    from rich.console import Console
    from rich.progress import Progress

    from kvscope.cli.verify import run
    from kvscope.cli.verify.cluster import Deployment
    from kvscope.cli.verify.credentials import Callers, read_credentials
    from kvscope.cli.verify.errors import VerifyError
    from kvscope.cli.verify.replica import Endpoint, target_at, trusting

    as_json = as_json or output is options.Format.json
    try:
        callers = Callers(
            read_credentials(key_file or (), key_env or (), option="--key"),
            read_credentials(peer_file or (), peer_env or (), option="--peer"),
        )
        targets: list[AbstractContextManager[Endpoint]]
        routers = None
        if url:
            tiers = tuple(each.value for each in TierChoice if each in (tier or ()))
            targets = [nullcontext(target_at(url, server_name=tls_server_name, tiers=tiers))]
            declared, closed = "auto", frozenset(tiers)
        elif tier:
            raise VerifyError("--tier is for --url; a CacheNamespace's tiers are checked without it")
        elif name:
            flags = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
            found = Deployment(name, kubectl_flags=[f"--{flag}={to}" for flag, to in flags.items() if to])
            reach = partial(found.reach, direct=direct, server_name=tls_server_name)
            targets = [reach(pod) for pod in found.pods]
            routers = None if found.routers is None else [reach(pod) for pod in found.routers]
            declared, closed, pools = found.dtype, found.closed_tiers, pools or found.ranks
        else:
            raise VerifyError("name a CacheNamespace, or give --url")
        settings = run.Options(
            model=model,
            dtype=dtype.value if dtype else declared,
            tolerance=tolerance,
            prompt_tokens=prompt_tokens,
            trials=trials,
            pools=pools or 1,
            closed_tiers=closed,
            timeout=timeout,
            tls=trusting(ca_file),
        )
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Verifying", total=trials * len(targets))
            results = run.verify(targets, callers, settings, on_trial=lambda: progress.advance(task))
            if routers is not None:
                results.append(run.verify_router(routers, callers, settings))
    except VerifyError as error:
        if as_json:
            typer.echo(json.dumps({"verdict": "error", "error": str(error)}, indent=2))
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(_COULD_NOT_RUN) from None
    if as_json:
        typer.echo(json.dumps(run.as_json(results), indent=2))
    else:
        run.print_table(results)
    raise typer.Exit(run.EXIT_CODES[run.verdict_of(results)])


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=group.LOOK)(verify)
