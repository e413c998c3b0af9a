"""The tiers on a live engine.

    python -m tests.benchmarks.tiers [flood] [throughput] [first-token]

flood        As `flood`, with a pool of 8,192 tokens and a memory tier of 32,768, of which the quiet tenant is
             guaranteed a quarter. It has no guarantee on the device. Stock has vLLM's own tier of that size.
throughput   Those two engines take turns at prompts of 320 tokens that never repeat, 16 at a time.
first-token  SmolLM2-135M-Instruct, with prompts of 2,000 tokens: computed, from memory, and from disk in a
             new pod. The files are dropped from the page cache first.
"""

import asyncio
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from kvscope.sandbox.demo.content import download_model
from kvscope_runtime.contract.bundle import Amount, Budget, TierBudget
from tests.benchmarks import flood, gate_throughput
from tests.support import bundles
from tests.support.engine import BLOCK, INSTALLED, StockEngine, cached, text
from tests.support.tiered_pod import FROM_MEMORY, TieredPod
from tests.support.waiting import eventually

MEMORY = 32 << 20
SMALL_POOL = {"kv-cache-memory-bytes": 8 << 20}
TOKENS, PROMPTS = 2000, 5


def stock_with_tier(folder):
    extra = {"cpu_bytes_to_use": MEMORY}
    if not INSTALLED:
        extra |= {"spec_name": "Spec", "spec_module_path": "tests.support.stock_tier"}
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return StockEngine(folder, flags=SMALL_POOL | {"kv-transfer-config": json.dumps(config)})


def under_a_flood(stock, pod):
    print("| Engine | Reused during the flood | Reused after it | Failed requests |\n|---|---|---|---|")
    for name, server in (("Stock, salted", stock), ("kvscope", pod)):
        result = flood.flood(server, waves=4)
        print(f"| {name} | {result.kept_during:.0%} | {result.kept_after:.0%} | {result.failed} |")


async def throughput(stock, pod, rounds=20):
    print("| Output tokens | Stock, requests/s | Ratio by the clock (quartiles) | Ratio by CPU time |")
    print("|---|---|---|---|")
    for tokens, count in ((16, 96), (1, 128)):
        rates, by_clock, by_cpu = [], [], []
        for turn in range(-2, rounds):
            common = {"model": bundles.MODEL, "max_tokens": tokens, "temperature": 0}
            chats = [
                (name, common | {"messages": [{"role": "user", "content": text(300)}], "cache_salt": name})
                for name in random.choices(gate_throughput.TENANTS, k=count)
            ]
            order = (stock, pod)[:: 1 if turn % 2 else -1]
            times = {server: await gate_throughput.measure(server, chats) for server in order}
            if turn >= 0:
                rates.append(count / times[stock][0])
                by_clock.append(times[stock][0] / times[pod][0])
                by_cpu.append(times[stock][1] / times[pod][1])
        low, middle, high = statistics.quantiles(by_clock)
        print(
            f"| {tokens} | {statistics.median(rates):.0f} | {middle:.3f} ({low:.3f} to {high:.3f}) "
            f"| {statistics.median(by_cpu):.3f} |"
        )


def first_token(folder):
    model = {name: path.read_bytes() for name, path in download_model(lambda _: None).items()}
    options = {"model": model, "claim": folder / "claim", "memory": 1 << 30, "disk": 2 << 30}
    options |= {"flags": {"max-model-len": 2048, "kv-cache-memory-bytes": 512 << 20}, **bundles.private("a")}
    prompts = [random.Random(seed).choices(range(1000, 40000), k=TOKENS) for seed in range(PROMPTS)]

    def timed(pod, expected, **fields):
        pod.complete("a", [1] * 40)
        seconds = []
        for prompt in prompts:
            start = time.perf_counter()
            response = pod.complete("a", prompt, **fields)
            seconds.append(time.perf_counter() - start)
            assert (cached(response), *pod.served(response)) == expected
        return statistics.median(seconds)

    whole = TOKENS // BLOCK * BLOCK
    with TieredPod(folder / "first", **options) as pod:
        times = {"Computed": timed(pod, (0, 0, 0))}
        eventually(lambda: len(pod.files()) > PROMPTS * whole // BLOCK)
        times["From memory"] = timed(pod, (whole, whole, 0), headers=FROM_MEMORY)
    with TieredPod(folder / "second", **options) as pod:
        for path in pod.files():
            with path.open() as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        times["From disk, after a restart"] = timed(pod, (whole, 0, whole))
    print("| First token | Median | Times faster |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {1000 * seconds:,.0f} ms | {times['Computed'] / seconds:.1f} |")


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["flood", "throughput", "first-token"]
    quiet = bundles.private("quiet", budget=Budget(offload=TierBudget(guaranteed=Amount(share=0.25))))
    tenants = bundles.merged(quiet, bundles.private("noisy0", "noisy1", *gate_throughput.TENANTS))
    with tempfile.TemporaryDirectory() as name:
        if {"flood", "throughput"} & set(chosen):
            sizes = {"memory": MEMORY, "disk": 0, "flags": SMALL_POOL}
            with (
                stock_with_tier(Path(name, "stock")) as stock,
                TieredPod(Path(name, "pod"), **sizes, **tenants, eviction="Adaptive") as pod,
            ):
                if "flood" in chosen:
                    under_a_flood(stock, pod)
                if "throughput" in chosen:
                    asyncio.run(throughput(stock, pod))
        if "first-token" in chosen:
            first_token(Path(name))
