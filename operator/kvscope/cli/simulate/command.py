"""`kvscope simulate`."""

import json
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvscope.cli.errors import CliError
from kvscope.cli.group import CHECK
from kvscope.cli.simulate import MOST_BLOCKS

if TYPE_CHECKING:
    from kvscope_runtime.contract.bundle import Amount

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_sizing = partial(typer.Option, rich_help_panel="Recommending")


class Eviction(StrEnum):
    Adaptive = "Adaptive"
    LRU = "LRU"


def simulate(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE",
            help="Saved logs whose records have fingerprints, or a trace in Mooncake's format; - for stdin.",
        ),
    ],
    block_size: Annotated[
        int | None,
        typer.Option(min=1, help="The tokens for which one of a trace's ids stands; 512 by default."),
    ] = None,
    blocks: Annotated[
        int | None,
        typer.Option(
            min=1, max=MOST_BLOCKS, help="The cache's size: as in the records, or 4000, by default."
        ),
    ] = None,
    offload_blocks: Annotated[
        int, typer.Option(min=0, max=MOST_BLOCKS, help="The size of a memory tier, in blocks.")
    ] = 0,
    cache: Annotated[
        str | None, typer.Option(metavar="[NAMESPACE/]NAME", help="Read only this CacheNamespace's records.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A model's folder, whose config.json gives its layers.")
    ] = None,
    tenants: Annotated[
        int, typer.Option(min=1, help="Tenants to deal conversations to, where a line has no `tenant`.")
    ] = 16,
    guaranteed: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="Each tenant's guarantee: a share (5%) or tokens.")
    ] = None,
    limit: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="Each tenant's limit: a share (25%) or tokens.")
    ] = None,
    eviction: Annotated[
        Eviction, typer.Option(case_sensitive=False, help="kvscope's eviction.")
    ] = Eviction.Adaptive,
    by_tenant: Annotated[bool, typer.Option("--by-tenant", help="Also print each tenant's reuse.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Draw reuse against each tier's size: .png, .svg or .pdf."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object in place of the table.")
    ] = False,
    recommend: Annotated[
        bool, _sizing("--recommend", help="Print sizes and budgets as YAML; with --blocks, a memory tier's.")
    ] = False,
    manifests: Annotated[
        list[Path] | None, _sizing(metavar="PATH", help="Your own resources, to set them in. Repeatable.")
    ] = None,
    token_bytes: Annotated[
        int | None,
        _sizing(min=1, help="What a cached token takes over all devices; from --model by default."),
    ] = None,
    devices: Annotated[
        int | None, _sizing(min=1, help="The devices that share a cache; from --manifests, or 1, by default.")
    ] = None,
) -> None:
    """Replay your traffic through stock LRU, kvscope and the offline optimum, to size a cache and budgets."""
    from kvscope.cli.output import say
    from kvscope.cli.simulate import report
    from kvscope.cli.simulate.compare import Comparison, Curves
    from kvscope.cli.simulate.model import ModelError, read_layers
    from kvscope.cli.simulate.traffic import read_traffic
    from kvscope_runtime.contract.bundle import Budget

    if plot and plot.suffix.lower() not in _PLOT_FORMATS:
        raise typer.BadParameter(f"must end in one of {', '.join(_PLOT_FORMATS)}", param_hint="--plot")
    if plot and not plot.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {plot.parent}", param_hint="--plot")
    if recommend:
        own = {
            "guaranteed": guaranteed,
            "limit": limit,
            "by-tenant": by_tenant,
            "json": as_json,
            "plot": plot,
        }
        _refuse(own | {"offload-blocks": offload_blocks}, "cannot be given with --recommend")
    else:
        _refuse({"manifests": manifests, "devices": devices}, "needs --recommend")
    budget = Budget(guaranteed=_amount(guaranteed, "guaranteed"), limit=_amount(limit, "limit"))
    try:
        layers = read_layers(model) if model else None
    except ModelError as error:
        raise CliError(str(error)) from None
    if layers and layers.kinds != ("full",) and (offload_blocks or (recommend and blocks)):
        raise CliError(
            "a memory tier is simulated only under full attention; "
            "for a rough figure, give the tier's size as --blocks, without --recommend"
        )
    token_bytes = token_bytes or (layers.token_bytes if layers else 0)
    traffic = read_traffic(paths, block_size=block_size, cache=cache)
    recorded = traffic.recorded
    for note in recorded.notes if recorded else ():
        say(("warning: ", "yellow"), note)
    comparison = Comparison(
        traffic.prompts,
        block_size=traffic.block_size,
        tenants=tenants,
        eviction="LRU" if eviction is Eviction.LRU else "Adaptive",
        budget=budget,
        model=layers,
    )
    if recommend:
        from kvscope.cli.simulate.recommendation import recommendation

        given = {"token_bytes": token_bytes, "devices": devices or 0, "blocks": blocks or 0}
        typer.echo(recommendation(comparison, traffic, manifests or (), **given), nl=False)
        return
    reuse = comparison.at(blocks or traffic.blocks, offload_blocks)
    curves = comparison.around(reuse) if plot else Curves()
    if as_json:
        typer.echo(json.dumps(report.as_json(comparison, reuse, curves, recorded), indent=2))
    else:
        report.print_table(comparison, reuse, recorded, by_tenant=by_tenant)
    if plot:
        from kvscope.cli.simulate.plot import plot as draw

        try:
            draw(comparison, reuse, curves, plot, token_bytes=token_bytes)
        except OSError as error:
            raise CliError(f"Cannot write {plot}: {error.strerror}.") from None


def _refuse(options: dict[str, object], why: str) -> None:
    if given := next((name for name, value in options.items() if value), None):
        raise typer.BadParameter(why, param_hint=f"--{given}")


def _amount(text: str | None, field: str) -> "Amount | None":
    """Takes what a SharingPolicy's budget takes."""
    from pydantic import ValidationError

    from kvscope.api import sharing_policy
    from kvscope.api.base import STRICT
    from kvscope_runtime.contract.bundle import Amount

    if text is None:
        return None
    try:
        sharing_policy.Budget.model_validate({field: text}, context=STRICT)
    except ValidationError as error:
        message = error.errors()[-1]["msg"].removeprefix("Value error, ")
        raise typer.BadParameter(message, param_hint=f"--{field}") from None
    size = sharing_policy.magnitude(text)
    return Amount(share=size / 100) if sharing_policy.is_share(text) else Amount(tokens=int(size))


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=CHECK)(simulate)
