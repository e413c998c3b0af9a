"""Prompt tokens reused by Adaptive eviction, as a ratio to stock vLLM's LRU with per-tenant salts.

    python -m tests.benchmarks.reuse [TRACE] [--blocks N ...] [--offload-blocks N ...] [--variations]

It counts tokens and not time, so it gives the same figures on any machine. Without a trace it runs the
synthetic workloads. `--variations` also replays the trace with signals taken away, and its conversations
mixed anew, at the first two sizes. `--offload-blocks` puts memory tiers beside the first size.
"""

import argparse
import random
import statistics
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from kvscope.cli.simulate import replay
from kvscope.cli.simulate.tenants import assign_tenants, salted
from kvscope.cli.simulate.trace import read_trace
from tests.support import workloads

SIZES = (1000, 2000, 4000, 8000, 16000, 32000)


def compare(prompts, blocks, *caches, offload=0):
    tokens = sum(prompt.tokens for prompt in prompts)
    return [
        512 * sum(cache(prompts, blocks=blocks, block_size=512, offload=offload)) / tokens for cache in caches
    ]


def ratio(stock, ours):
    return f"{ours / stock:.3f}" if stock else f"{ours:.0%} against 0"


def real_trace(prompts, sizes):
    prompts, ratios = salted(assign_tenants(prompts, 16)), []
    print("| Blocks | Stock | kvscope | Ratio | Geometric mean so far | Optimum |\n|---|---|---|---|---|---|")
    for blocks in sizes:
        stock, ours, best = compare(prompts, blocks, replay.stock, replay.kvscope, replay.optimal)
        ratios.append(ours / stock if ours and stock else float("nan"))
        figures = f"{ratio(stock, ours)} | {statistics.geometric_mean(ratios):.3f} | {best:.1%}"
        print(f"| {blocks:,} | {stock:.1%} | {ours:.1%} | {figures} |", flush=True)


def with_tiers(prompts, blocks, tiers):
    prompts = salted(assign_tenants(prompts, 16))
    (alone,) = compare(prompts, blocks, replay.stock)
    print("\n| Tier | Stock | kvscope | Ratio | To stock without a tier | Optimum |")
    for offload in tiers:
        stock, ours, best = compare(
            prompts, blocks, replay.stock, replay.kvscope, replay.optimal, offload=offload
        )
        ratios = f"{ratio(stock, ours)} | {ratio(alone, ours)}"
        print(f"| {offload:,} | {stock:.2%} | {ours:.2%} | {ratios} | {best:.1%} |", flush=True)


def remixed(prompts, rng, *, rate=1.0, half=None):
    """Its conversations, or every other one, with new starts that come at `rate` times the old rate."""
    conversations = {}
    named = assign_tenants([replace(one, tenant=None) for one in prompts], len(prompts))
    for one, name in zip(assign_tenants(prompts, 16), named, strict=True):
        conversations.setdefault(name.tenant, []).append(one)
    chosen = list(conversations.values())[half :: 1 if half is None else 2]
    # Not the last start: a conversation that is summarised late looks like a new one.
    span = 2 * statistics.median(turns[0].at for turns in conversations.values())
    span *= len(chosen) / len(conversations) / rate
    starts = [rng.uniform(0, span) - turns[0].at for turns in chosen]
    moved = [replace(one, at=one.at + by) for turns, by in zip(chosen, starts, strict=True) for one in turns]
    return sorted(moved, key=attrgetter("at"))


def variations(prompts, sizes, seed):
    rng = random.Random(seed)
    traces = {
        "No finish_reason": [replace(one, calls_tool=False) for one in prompts],
        "No timestamp": [replace(one, at=float(index)) for index, one in enumerate(prompts)],
        **{f"New starts, draw {draw}": remixed(prompts, rng) for draw in (1, 2, 3)},
        "Three times the rate": remixed(prompts, rng, rate=3),
        "A third of the rate": remixed(prompts, rng, rate=1 / 3),
        **{f"Half {half + 1}": remixed(prompts, rng, half=half) for half in (0, 1)},
    }
    print("\n| Variation |", *(f"{size:,} |" for size in sizes), "Geometric mean |")
    for name, trace in traces.items():
        trace = salted(assign_tenants(trace, 16))
        pairs = [compare(trace, size, replay.stock, replay.kvscope) for size in sizes]
        mean = statistics.geometric_mean(ours / stock for stock, ours in pairs)
        cells = (f"{stock:.1%}, {ours:.1%} |" for stock, ours in pairs)
        print(f"| {name} |", *cells, f"{mean:.3f} |", flush=True)


def synthetic(seed):
    sizes = (125, 250, 500, 1000, 2000, 4000, 8000)
    print("| Workload |", *(f"{size:,} |" for size in sizes), "\n|---|" + "---|" * len(sizes))
    for name in workloads.WORKLOADS:
        prompts = salted(workloads.prompts(name, count=8000, seed=seed))
        cells = [ratio(*compare(prompts, size, replay.stock, replay.kvscope)) for size in sizes]
        print(f"| {name} |", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="in Mooncake's format, with blocks of 512 tokens")
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--blocks", nargs="+", type=int, default=SIZES)
    parser.add_argument("--offload-blocks", nargs="+", type=int)
    parser.add_argument("--variations", action="store_true")
    arguments = parser.parse_args()
    if arguments.trace:
        read = read_trace(arguments.trace, block_size=512)
        real_trace(read, arguments.blocks)
        if arguments.offload_blocks:
            with_tiers(read, arguments.blocks[0], arguments.offload_blocks)
        if arguments.variations:
            variations(read, arguments.blocks[:2], arguments.seed)
    else:
        synthetic(arguments.seed)
