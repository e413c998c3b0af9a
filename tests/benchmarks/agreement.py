"""Replays a trace through `kvscope simulate` and through vLLM's real scheduler, and compares each request.

    python -m tests.support.inside 0.36 -m tests.benchmarks.agreement TRACE.jsonl [BLOCKS]

A block of the trace becomes a block of 4 tokens, which changes no decision and saves hashing 144 million.
"""

import sys
from pathlib import Path

from kvscope.cli.simulate import replay
from kvscope.cli.simulate.tenants import assign_tenants, salted
from kvscope.cli.simulate.trace import read_trace
from kvscope_runtime.contract.bundle import Budget
from tests.support.rig import Rig, policy, stamp


def on_the_scheduler(prompts, *, blocks, block_size, stock, budget=None):
    """How many blocks of each prompt vLLM reports as cached."""
    longest = 4 * (max(len(prompt.blocks) for prompt in prompts) + 1)
    rig = Rig(blocks=blocks, block_size=4, max_model_len=longest, batch_tokens=max(longest, 64), stock=stock)
    if not stock:
        # Adaptive eviction tells prompts apart by their size in tokens.
        cache = rig.scheduler.kvscope.cache
        cache.history._block_size = block_size
        rig.configure(
            policy(budgets={one.tenant: budget or Budget() for one in prompts}, eviction="Adaptive")
        )
    reused = []
    for prompt in prompts:
        tokens = [token for block in prompt.blocks for token in [block] * 4]
        request_id = rig.add(stamp(prompt.tenant), tokens + [0] * bool(prompt.tokens % block_size))
        rig.drain()
        reused.append(rig.cached_tokens[request_id] // 4)
    return reused


def main(path, blocks="4000"):
    prompts = assign_tenants(read_trace(Path(path), block_size=512), 16)
    size, tokens = {"blocks": int(blocks), "block_size": 512}, sum(prompt.tokens for prompt in prompts)
    for cache in (replay.stock, replay.kvscope):
        simulated = cache(salted(prompts), **size)
        real = on_the_scheduler(prompts, stock=cache is replay.stock, **size)
        same = sum(ours == theirs for ours, theirs in zip(simulated, real, strict=True))
        print(
            f"{cache.__name__}: simulated {512 * sum(simulated) / tokens:.3%}, "
            f"real scheduler {512 * sum(real) / tokens:.3%}; {same:,} of {len(prompts):,} requests equal"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
