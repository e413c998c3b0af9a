"""What a guaranteed tenant keeps while two without a limit flood, beside stock vLLM with per-tenant salts.

    python -m tests.benchmarks.flood

The tiny model's pool holds 32,768 tokens. The quiet tenant has six prompts of 1,024 reusable tokens. The
noisy ones keep 64 requests of 1,500 tokens in flight. The quiet one asks for half of its prompts after each
wave of 64, while the flood goes on, and for the other half only at the end.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kvscope_runtime.contract.bundle import Amount, Budget
from tests.support import bundles
from tests.support.engine import EnginePod, StockEngine, cached, text

CONCURRENT = 64
TENANTS = bundles.merged(
    bundles.private("quiet", budget=Budget(guaranteed=Amount(share=0.25))),
    bundles.private("noisy0", "noisy1"),
)


class Result(NamedTuple):
    kept_during: float
    kept_after: float
    failed: int


def flood(server, *, waves, reusable=1024):
    def ask(tenant, prompt, **fields):
        return server.complete(tenant, prompt, cache_salt=tenant, **fields)

    def kept(prompts):
        return sum(cached(ask("quiet", prompt)) for prompt in prompts) / (reusable * len(prompts))

    prompts = [text(reusable + 1) for _ in range(6)]
    assert kept(prompts) == 0
    during = []
    with ThreadPoolExecutor(CONCURRENT) as threads:
        names = [f"noisy{index % 2}" for index in range(waves * CONCURRENT)]
        noise = [threads.submit(ask, name, text(1500), max_tokens=8) for name in names]
        for wave in range(1, waves):
            noise[wave * CONCURRENT - 1].result()
            during.append(kept(prompts[:3]))
    failed = sum(each.result().status_code != 200 for each in noise)
    return Result(sum(during) / len(during), kept(prompts[3:]), failed)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        StockEngine(Path(folder, "stock")) as stock,
        EnginePod(Path(folder, "pod"), **TENANTS, eviction="Adaptive") as pod,
    ):
        print("| Engine | Reused during the flood | Reused after it | Failed requests |\n|---|---|---|---|")
        for name, server in (("Stock, salted", stock), ("kvscope", pod)):
            result = flood(server, waves=4)
            print(f"| {name} | {result.kept_during:.0%} | {result.kept_after:.0%} | {result.failed} |")
