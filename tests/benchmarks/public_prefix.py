"""A new tenant's first token behind a public prefix, beside stock vLLM with per-tenant salts.

    python -m tests.benchmarks.public_prefix [TENANTS]

Both serve SmolLM2-135M-Instruct and take turns. Each prompt has 1,024 public and 64 private tokens, and comes
from a tenant that has sent nothing before. Then 100 tenants send theirs, and kvscope's blocks are counted.
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from kvscope.sandbox.demo.content import download_model
from kvscope_runtime.contract.bundle import PublicPrefix
from tests.support import bundles
from tests.support.engine import BLOCK, EnginePod, StockEngine, cached
from tests.support.waiting import eventually

FLAGS = {"max-model-len": 2048, "kv-cache-memory-bytes": 512 << 20}
TENANTS = [f"t{number}" for number in range(100)]
# Each word is one token, and the chat template adds the rest.
SYSTEM = "Answer" + " well" * 1015
QUESTION = "Why" + " not" * 57


def first_token(server, tenant):
    start = time.perf_counter()
    response = server.chat(tenant, QUESTION, system=SYSTEM, cache_salt=tenant)
    seconds = time.perf_counter() - start
    return seconds, cached(response), response.json()["usage"]["prompt_tokens"]


def compare(stock, pod, tenants):
    first_token(stock, TENANTS[0]), first_token(pod, TENANTS[0])
    rounds = [[first_token(server, tenant) for server in (stock, pod)] for tenant in TENANTS[1 : 1 + tenants]]
    print("| Engine | Prompt tokens | Reused | First token, median |\n|---|---|---|---|")
    medians = []
    for name, results in zip(("Stock, salted", "kvscope"), zip(*rounds, strict=True), strict=True):
        seconds, reused, tokens = map(statistics.median_low, zip(*results, strict=True))
        print(f"| {name} | {tokens:,} | {reused:,} | {1000 * seconds:,.0f} ms |")
        medians.append(seconds)
    print(f"\n{medians[0] / medians[1]:.1f} times faster")


def count_copies(pod):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda tenant: first_token(pod, tenant), TENANTS))
    eventually(lambda: pod.metric("kvscope_scope_blocks", state="idle") >= len(TENANTS) * (64 // BLOCK))
    public, private = pod.metric("kvscope_public_blocks"), pod.metric("kvscope_scope_blocks")
    print(
        f"{len(TENANTS)} tenants hold {public:.0f} public and {private:.0f} private blocks of {BLOCK} tokens"
    )


if __name__ == "__main__":
    model = {name: path.read_bytes() for name, path in download_model(lambda _: None).items()}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        stock = servers.enter_context(StockEngine(Path(folder, "stock"), model=model, flags=FLAGS))
        pod = servers.enter_context(EnginePod(Path(folder, "pod"), model=model, flags=FLAGS))
        pod.apply(**bundles.private(*TENANTS), public_prefixes=[PublicPrefix(name="system", system=SYSTEM)])
        compare(stock, pod, int(sys.argv[1]) if sys.argv[1:] else 7)
        count_copies(pod)
