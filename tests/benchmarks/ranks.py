"""Prompt tokens reused over data-parallel ranks, as a ratio to one pool of the same total size.

    python -m tests.benchmarks.ranks TRACE [--blocks N ...] [--ranks N] [--keys N]

The gate's own code places each request, and each rank is the cache that pods run. A trace has no text, so a
request is a chat whose first user message is its first block after the system prompt; no client names a
session. The placement's hash is keyed, so it is repeated with several keys. *In turn* deals requests out
evenly, as a balancer that looks only at load would. It counts tokens, so any machine gives the same figures.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

from kvscope.cli.simulate import replay
from kvscope.cli.simulate.tenants import assign_tenants, salted
from kvscope.cli.simulate.trace import read_trace
from kvscope_runtime.contract.engine import Stamp
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.access.conversations import conversation_of
from kvscope_runtime.gate.access.headers import RequestHeaders
from kvscope_runtime.gate.access.policy import Policy
from kvscope_runtime.gate.access.ranks import Ranks
from tests.support import bundles

BLOCK_SIZE = 512


def reused(prompts, placement, *, blocks, pools=None):
    ranks = set(placement)
    shares = ([one for one, at in zip(prompts, placement, strict=True) if at == rank] for rank in ranks)
    each = blocks // (pools or len(ranks))
    return sum(sum(replay.kvscope(share, blocks=each, block_size=BLOCK_SIZE)) for share in shares)


def placed(prompts, openings, *, ranks, key):
    policy = Policy(bundles.bundle(**bundles.private("a")))
    caller = policy.authenticate(RequestHeaders([(b"x-api-key", bundles.key_of("a").encode())]), now=0)
    grant = policy.admit(caller)._replace(policy=Policy(bundles.bundle(key_salt=f"key {key}")))
    gate = Ranks(ranks, seats=256)
    for prompt, opening in zip(prompts, openings, strict=True):
        call = Call(stamp=Stamp(prompt.tenant, f"tenant/{prompt.tenant}", generation="", caller=""))
        body = {"messages": [{"role": "user", "content": opening}]}
        gate.place(call, grant, conversation_of("/v1/chat/completions", body, header=""), client_salt="")
        gate.leave(call)
        yield call.rank


def main(trace, *, blocks, ranks, keys):
    read = read_trace(trace, block_size=BLOCK_SIZE)
    # With a tenant for each conversation, the tenant's name is the conversation's.
    openings = [one.tenant for one in assign_tenants([replace(one, tenant=None) for one in read], len(read))]
    prompts = salted(assign_tenants(read, 16))
    placements = [list(placed(prompts, openings, ranks=ranks, key=key)) for key in range(keys)]
    in_turn = [number % ranks for number in range(len(prompts))]
    tokens = sum(one.tokens for one in prompts)
    print("| Blocks in all | One pool | Ranks, mean | Worst key | In turn |\n|---:|---:|---:|---:|---:|")
    for size in blocks:
        whole = reused(prompts, [0] * len(prompts), blocks=size)
        ratios = [reused(prompts, placement, blocks=size) / whole for placement in placements]
        figures = (statistics.mean(ratios), min(ratios), reused(prompts, in_turn, blocks=size) / whole)
        share = whole * BLOCK_SIZE / tokens
        print(f"| {size:,} | {share:.1%} |", *(f"{figure:.3f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="in Mooncake's format, with blocks of 512 tokens")
    parser.add_argument("--blocks", nargs="+", type=int, default=(2000, 4000, 8000, 16000))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--keys", type=int, default=3)
    main(**vars(parser.parse_args()))
