"""A comparison as a table and as JSON."""

from dataclasses import asdict
from itertools import islice

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvscope.cli.output import count
from kvscope.cli.simulate.compare import Comparison, Curves, Reuse
from kvscope.cli.simulate.records import Recorded

_MOST_TENANTS = 20

LABELS = {
    "unisolated": "Stock LRU, no isolation",
    "stock": "Stock LRU, salted per tenant",
    "kvscope": "kvscope",
    "optimal": "Offline optimum, salted",
}


def as_json(
    comparison: Comparison, reuse: Reuse, curves: Curves, recorded: Recorded | None
) -> dict[str, object]:
    summary: dict[str, object] = {name: getattr(reuse, name) for name in LABELS} | {
        "isolation_cost": None if reuse.unisolated is None else reuse.unisolated - reuse.stock,
        "blocks": reuse.blocks,
        "offload_blocks": reuse.offload_blocks,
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
    for key, curve in (("curve", curves.device), ("offload_curve", curves.memory)):
        if curve:
            names = ("blocks", "offload_blocks", *LABELS)
            summary[key] = [{name: getattr(point, name) for name in names} for point in curve]
    return summary


def print_table(comparison: Comparison, reuse: Reuse, recorded: Recorded | None, *, by_tenant: bool) -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(
        f"{comparison.requests:,} requests, {comparison.prompt_tokens:,} prompt tokens, "
        f"{count(len(reuse.by_tenant), 'scope' if recorded else 'tenant')}; "
        f"{reuse.blocks:,} blocks of {comparison.block_size:,} tokens"
        + (f", and {reuse.offload_blocks:,} in memory" if reuse.offload_blocks else "")
        + (f" in each of {comparison.pools:,} pools" if comparison.pools > 1 else "")
    )
    if comparison.model:
        console.print(f"Groups of layers: {comparison.model}")
    table = _table("Cache", "Tokens reused", "Against salted stock")
    for name, label in LABELS.items():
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
