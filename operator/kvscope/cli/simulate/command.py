"""`kvscope simulate`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvscope.cli.errors import CliError
from kvscope.cli.group import CHECK

if TYPE_CHECKING:
    from kvscope_runtime.contract.bundle import Amount

_MOST_BLOCKS = 1 << 22


class Eviction(StrEnum):
    Adaptive = "Adaptive"
    LRU = "LRU"


def simulate(
    trace: Annotated[
        Path,
        typer.Argument(help="Mooncake's format: JSON lines with input_length and hash_ids.", metavar="TRACE"),
    ],
    block_size: Annotated[int, typer.Option(min=1, help="The tokens for which one hash id stands.")] = 512,
    blocks: Annotated[int, typer.Option(min=1, max=_MOST_BLOCKS, help="The cache's size, in blocks.")] = 4000,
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
        Path | None, typer.Option(dir_okay=False, help="Draw reuse against cache size: .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object in place of the table.")
    ] = False,
) -> None:
    """Replay a trace through stock LRU, kvscope and the offline optimum, to size a cache and budgets."""
    from kvscope.cli.simulate import report
    from kvscope.cli.simulate.compare import Comparison
    from kvscope.cli.simulate.model import ModelError, read_layers
    from kvscope.cli.simulate.trace import read_trace
    from kvscope_runtime.contract.bundle import Budget

    if plot and plot.suffix.lower() not in report.PLOT_FORMATS:
        raise typer.BadParameter(f"must end in one of {', '.join(report.PLOT_FORMATS)}", param_hint="--plot")
    if plot and not plot.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {plot.parent}", param_hint="--plot")
    budget = Budget(guaranteed=_amount(guaranteed, "guaranteed"), limit=_amount(limit, "limit"))
    try:
        layers = read_layers(model) if model else None
        prompts = read_trace(trace, block_size=block_size)
    except ModelError as error:
        raise CliError(str(error)) from None
    comparison = Comparison(
        prompts,
        block_size=block_size,
        tenants=tenants,
        eviction="LRU" if eviction is Eviction.LRU else "Adaptive",
        budget=budget,
        model=layers,
    )
    reuse = comparison.at(blocks)
    sizes = {min(max(int(blocks * 2**step), 1), _MOST_BLOCKS) for step in range(-3, 4)} if plot else ()
    curve = [reuse if size == blocks else comparison.at(size) for size in sorted(sizes)]
    if as_json:
        typer.echo(json.dumps(report.as_json(comparison, reuse, curve), indent=2))
    else:
        report.print_table(comparison, reuse, by_tenant=by_tenant)
    if plot:
        try:
            report.plot(comparison, curve, plot, chosen=blocks)
        except OSError as error:
            raise CliError(f"Cannot write {plot}: {error.strerror}.") from None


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
