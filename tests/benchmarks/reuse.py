"""Prompt tokens reused by Adaptive eviction, as a ratio to stock vLLM's LRU with per-tenant salts.

    python -m tests.benchmarks.reuse [TRACE.jsonl] [--seed N]

It counts tokens and not time, so it gives the same figures on any machine.
"""

import argparse
import statistics
from pathlib import Path

from kvscope.cli.simulate import replay
from kvscope.cli.simulate.tenants import assign_tenants, salted
from kvscope.cli.simulate.trace import read_trace
from tests.support import workloads

HEADLINE = (1000, 2000, 4000)


def compare(prompts, blocks, *caches):
    tokens = sum(prompt.tokens for prompt in prompts)
    return [512 * sum(cache(prompts, blocks=blocks, block_size=512)) / tokens for cache in caches]


def ratio(stock, ours):
    return f"{ours / stock:.3f}" if stock else f"{ours:.0%} against 0"


def real_trace(path):
    prompts, ratios = salted(assign_tenants(read_trace(path, block_size=512), 16)), {}
    print("| Blocks | Stock | kvscope | Ratio | Optimum |\n|---|---|---|---|---|")
    for blocks in (250, 500, *HEADLINE, 8000, 16000, 32000, 64000):
        stock, ours, best = compare(prompts, blocks, replay.stock, replay.kvscope, replay.optimal)
        ratios[blocks] = ours / stock if stock else float("nan")
        print(f"| {blocks:,} | {stock:.1%} | {ours:.1%} | {ratio(stock, ours)} | {best:.1%} |", flush=True)
    print(f"\nGeometric mean at {HEADLINE}: {statistics.geometric_mean(map(ratios.get, HEADLINE)):.2f}\n")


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
    arguments = parser.parse_args()
    if arguments.trace:
        real_trace(arguments.trace)
    synthetic(arguments.seed)
