"""Reuse against the memory that is spent on each tier, as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from kvscope.cli.output import count
from kvscope.cli.simulate.compare import Comparison, Curves, Reuse
from kvscope.cli.simulate.report import LABELS

_LINES = (
    ("optimal", "#009e73", ":"),
    ("kvscope", "#0072b2", "-"),
    ("stock", "#d55e00", "-"),
    ("unisolated", "#555555", "--"),  # Last, since it often lies on the one before.
)


def plot(comparison: Comparison, chosen: Reuse, curves: Curves, path: Path, *, token_bytes: int) -> None:
    panels = [("Device", "blocks", curves.device, "no memory tier" if curves.memory else "")]
    if curves.memory:
        panels.append(("Memory tier", "offload_blocks", curves.memory, f"{chosen.blocks:,} on the device"))
    figure = Figure(figsize=(4 + 4 * len(panels), 4.8), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (tier, field, curve, beside) in zip(row, panels, strict=True):
        _draw(axes, curve, field, block_bytes=token_bytes * comparison.block_size)
        axes.axvline(getattr(chosen, field), color="#cccccc", zorder=0)
        unit = f"blocks of {comparison.block_size:,} tokens"
        axes.set_xlabel(f"{tier} ({unit})" + (f", with {beside}" if beside else ""))
    row[0].set_ylim(bottom=0)
    row[0].yaxis.set_major_formatter(PercentFormatter(1))
    row[0].set_ylabel("Prompt tokens reused")
    row[0].legend(frameon=False)
    figure.suptitle(f"{count(comparison.requests, 'request')} from {count(len(chosen.by_tenant), 'tenant')}")
    figure.savefig(path, dpi=150)


def _draw(axes: Axes, curve: Sequence[Reuse], field: str, *, block_bytes: int) -> None:
    sizes = [getattr(point, field) for point in curve]
    for name, color, style in _LINES:
        if None not in (shares := [getattr(point, name) for point in curve]):
            axes.plot(sizes, shares, label=LABELS[name], color=color, linestyle=style, marker="o", ms=4)
    axes.set_xscale("log", base=2)
    memory = [f"\n{_in_gib(size * block_bytes)} GiB" if block_bytes else "" for size in sizes]
    axes.set_xticks(sizes, [f"{size:,}{below}" for size, below in zip(sizes, memory, strict=True)])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#eeeeee")


def _in_gib(size: int) -> str:
    return f"{size / 2**30:,.0f}" if size >= 10 << 30 else f"{size / 2**30:.2g}"
