"""The promises on each tiny hybrid model, live, beside stock vLLM with per-tenant salts.

    python -m tests.benchmarks.families [FAMILY ...]

The flood is that of `flood`. Then 100 new tenants each send a question after a public prefix of 1,000 tokens,
and one tenant sends three questions after an opening of its own, of 1,000 tokens too.
"""

import sys
import tempfile
from pathlib import Path

from kvscope_runtime.contract.bundle import PublicPrefix
from tests.benchmarks import flood
from tests.support import bundles, families
from tests.support.engine import EnginePod, StockEngine, cached, text
from tests.support.waiting import eventually

NEWCOMERS = [f"t{number}" for number in range(100)]
SYSTEM = text(1000)


def measure(server, block):
    def reused(tenant, system, question):
        return cached(server.chat(tenant, question, system=system, cache_salt=tenant))

    result = flood.flood(server, waves=2, reusable=1024 // block * block)
    first = min(reused(tenant, SYSTEM, "?") for tenant in NEWCOMERS)
    opening = text(1000)
    uses = ", ".join(str(reused("t0", opening, text(400))) for _ in range(3))
    return f"{result.kept_during:.0%} | {result.kept_after:.0%} | {result.failed} | {first} | {uses}"


if __name__ == "__main__":
    print("| Model | Engine | Kept during a flood | After it | Failed | Public tokens hit | Own opening |")
    for name in sys.argv[1:] or families.TINY:
        options = {"model": families.tiny(name), "flags": families.FLAGS}
        with tempfile.TemporaryDirectory() as folder:
            with EnginePod(Path(folder, "pod"), **options) as pod:
                tenants = bundles.merged(flood.TENANTS, bundles.private(*NEWCOMERS))
                public = [PublicPrefix(name="system", system=SYSTEM)]
                block = pod.apply(**tenants, public_prefixes=public, eviction="Adaptive").block_size
                print(f"| {name} | kvscope | {measure(pod, block)} |")
                eventually(lambda: pod.metric("kvscope_scope_blocks", scope="tenant/t0"))
                own = sum(
                    pod.metric("kvscope_scope_blocks", scope=f"tenant/{each}") for each in NEWCOMERS[1:]
                )
                pinned = pod.metric("kvscope_public_blocks")
                print(f"{pinned:.0f} public blocks of {block} tokens; the new tenants hold {own:.0f}")
            with StockEngine(Path(folder, "stock"), **options) as stock:
                print(f"| {name} | stock | {measure(stock, block)} |", flush=True)
