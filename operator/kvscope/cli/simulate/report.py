"""A comparison as a table, as JSON and as a picture."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvscope.cli.output import count
from kvscope.cli.simulate.compare import Comparison, Reuse
from kvscope.cli.simulate.records import Recorded

PLOT_FORMATS = (".png", ".svg", ".pdf")
_MOST_TENANTS = 20

_LABELS = {
    "unisolated": "Stock LRU, no isolation",
    "stock": "Stock LRU, salted per tenant",
    "kvscope": "kvscope",
    "optimal": "Offline optimum, salted",
}


def as_json(
    comparison: Comparison, reuse: Reuse, curve: Sequence[Reuse], recorded: Recorded | None
) -> dict[str, object]:
    summary: dict[str, object] = {name: getattr(reuse, name) for name in _LABELS} | {
        "isolation_cost": None if reuse.unisolated is None else reuse.unisolated - reuse.stock,
        "blocks": reuse.blocks,
        "block_size": comparison.block_size,
        "requests": comparison.requests,
        "prompt_tokens": comparison.prompt_tokens,
        "tenants": len(reuse.by_tenant),
        "too_large": reuse.too_large,
        "by_tenant": {name: asdict(one) for name, one in reuse.by_tenant.items()},
    }
    if recorded:
        summary |= {"recorded": recorded.reused, "pools": comparison.pools}
    if comparison.model:
        summary["model"] = asdict(comparison.model)
    if curve:
        summary["curve"] = [{name: getattr(point, name) for name in ("blocks", *_LABELS)} for point in curve]
    return summary


def print_table(comparison: Comparison, reuse: Reuse, recorded: Recorded | None, *, by_tenant: bool) -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(
        f"{comparison.requests:,} requests, {comparison.prompt_tokens:,} prompt tokens, "
        f"{count(len(reuse.by_tenant), 'scope' if recorded else 'tenant')}; "
        f"{reuse.blocks:,} blocks of {comparison.block_size:,} tokens"
        + (f" in each of {comparison.pools:,} pools" if comparison.pools > 1 else "")
    )
    if comparison.model:
        console.print(f"Groups of layers: {comparison.model}")
    table = _table("Cache", "Tokens reused", "Against salted stock")
    for name, label in _LABELS.items():
        if (share := getattr(reuse, name)) is not None:
            table.add_row(label, f"{share:.1%}", f"{share / reuse.stock:.2f}x" if reuse.stock else "-")
    console.print(table)
    if recorded:
        public = ", apart from public prefixes" if recorded.public else ""
        console.print(f"The pods reused {recorded.reused:.1%}{public}, with {recorded.pool:,} tokens each.")
    if reuse.unisolated is not None:
        console.print(
            f"Isolation costs stock LRU {100 * (reuse.unisolated - reuse.stock):.1f} points. "
            f"kvscope is at {100 * (reuse.kvscope - reuse.unisolated):+.1f} points against no isolation."
        )
    if reuse.too_large:
        console.print(
            f"Too large for this cache, and counted as misses: {reuse.too_large:,} of the requests."
        )
    if by_tenant:
        _print_tenants(console, reuse)


def _print_tenants(console: Console, reuse: Reuse) -> None:
    table = _table("Tenant", "Prompt tokens", "Stock", "kvscope")
    for name, one in islice(reuse.by_tenant.items(), _MOST_TENANTS):
        shown = Text(name if name.isprintable() else ascii(name))
        table.add_row(shown, f"{one.prompt_tokens:,}", f"{one.stock:.1%}", f"{one.kvscope:.1%}")
    console.print(table)
    if len(reuse.by_tenant) > _MOST_TENANTS:
        console.print(f"These are the {_MOST_TENANTS} largest tenants; --json has them all.")


def _table(first: str, *figures: str) -> Table:
    return Table(first, *(Column(name, justify="right") for name in figures), box=box.SIMPLE_HEAD)


def plot(comparison: Comparison, curve: Sequence[Reuse], path: Path, *, chosen: int) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    sizes = [point.blocks for point in curve]
    lines = (
        ("optimal", "#009e73", ":"),
        ("kvscope", "#0072b2", "-"),
        ("stock", "#d55e00", "-"),
        ("unisolated", "#555555", "--"),  # Last, since it often lies on the one before.
    )
    for name, color, style in lines:
        if None not in (shares := [getattr(point, name) for point in curve]):
            axes.plot(sizes, shares, label=_LABELS[name], color=color, linestyle=style, marker="o", ms=4)
    axes.axvline(chosen, color="#cccccc", zorder=0)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel(f"Cache size (blocks of {comparison.block_size:,} tokens)")
    axes.set_ylabel("Prompt tokens reused")
    axes.set_title(f"{comparison.requests:,} requests from {len(curve[0].by_tenant):,} tenants")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#eeeeee")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=150)
