"""Replays traces through vLLM's real scheduler, for stock and for kvscope, and through `kvscope simulate`.

    python -m tests.support.inside 0.36 -m tests.benchmarks.agreement TRACE.jsonl [--model NAME] [--blocks N]

A block of the trace becomes a block of 4 tokens, which changes no decision and saves hashing 144 million.
`--blocks` counts them in every layer. The models are those of `tests.support.families`, at their real sizes.
With `--offload-blocks`, stock has vLLM's own offloading connector, and kvscope its memory tier.
"""

import argparse
from pathlib import Path

from kvscope.cli.simulate import hybrid, replay
from kvscope.cli.simulate.model import step_of
from kvscope.cli.simulate.tenants import assign_tenants, salted
from kvscope.cli.simulate.trace import read_trace
from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.contract.bundle import Budget
from tests.support.families import PUBLISHED, layers_of
from tests.support.rig import Rig, policy, stamp
from tests.support.stock_offloading import StockOffloading
from tests.support.tiering import Tiering

TOOL_CALL = 2


class TracedRig(Rig):
    says = 1

    def sample(self, request, plan):
        return [] if request.is_prefill_chunk else [self.says]


def on_the_scheduler(prompts, *, blocks, layout, stock, budget=None, offload=0):
    """How many blocks of each prompt vLLM reports as cached."""
    size, spans = layout.block_size, {group.kind: group.span for group in layout.groups}
    longest = 4 * (max(len(prompt.blocks) for prompt in prompts) + 1)
    rig = TracedRig(
        blocks=blocks,
        block_size=4,
        max_model_len=longest,
        batch_tokens=4 * step_of(size) // size if layout.has_checkpoints else max(longest, 64),
        max_requests=4,
        stock=stock,
        tiering=(StockOffloading if stock else Tiering)(memory=offload) if offload else None,
        layout=tuple(group.kind.replace("state", "mamba") for group in layout.groups),
        window=4 * -(-(spans.get("window", size) - 1) // size),
        chunk=4 * spans.get("chunk", size) // size,
    )
    if not stock:
        # The history tells prompts apart by their size in tokens.
        rig.scheduler.kvscope.cache.history._block_size = size
        rig.configure(
            policy(budgets={one.tenant: budget or Budget() for one in prompts}, eviction="Adaptive")
        )
        rig.scheduler.kvscope.endings._marks = frozenset({TOOL_CALL})
    reused = []
    for prompt in prompts:
        if (
            layout.to_run(prompt.tokens) > blocks
        ):  # An engine would refuse it, and a scheduler waits for ever.
            reused.append(0)
            continue
        rig.now, rig.says = prompt.at, TOOL_CALL if prompt.calls_tool else 1
        tokens = [token for block in prompt.blocks for token in [block] * 4]
        request_id = rig.add(stamp(prompt.tenant), tokens + [0] * bool(prompt.tokens % size))
        rig.drain()
        reused.append(rig.cached_tokens[request_id] // 4)
    return reused


def simulated(prompts, *, blocks, layout, stock, **options):
    caches = hybrid if layout.has_checkpoints else replay
    shape = {"layout": layout} if layout.has_checkpoints else {"block_size": layout.block_size}
    return (caches.stock if stock else caches.kvscope)(salted(prompts), blocks=blocks, **shape, **options)


def main(trace, models, sizes, offload):
    prompts = assign_tenants(read_trace(trace, block_size=512), 16)
    tokens = sum(prompt.tokens for prompt in prompts)
    print("| Model | Blocks | Stock | kvscope | Ratio | Requests that the simulator gets right |")
    for name in models or [None]:
        layout = layers_of(PUBLISHED[name]).layout(512) if name else Layout.plain(512)
        assert layout.block_size == 512
        for blocks in sizes:
            shares, same, shape = [], 0, {"blocks": blocks * layout.width, "layout": layout}
            shape |= {"offload": offload} if offload else {}
            for stock in (True, False):
                real = on_the_scheduler(prompts, stock=stock, **shape)
                shares.append(512 * sum(real) / tokens)
                same += sum(map(int.__eq__, real, simulated(prompts, stock=stock, **shape)))
            figures = f"{shares[0]:.1%} | {shares[1]:.1%} | {shares[1] / shares[0]:.2f}"
            print(f"| {name} | {blocks:,} | {figures} | {same:,} of {2 * len(prompts):,} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model", nargs="*", choices=PUBLISHED)
    parser.add_argument("--blocks", nargs="*", type=int, default=[4000])
    parser.add_argument("--offload-blocks", type=int, default=0)
    arguments = parser.parse_args()
    main(arguments.trace, arguments.model, arguments.blocks, arguments.offload_blocks)
