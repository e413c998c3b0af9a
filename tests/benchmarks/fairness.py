"""Scopes at a full live engine, beside stock vLLM with per-tenant salts.

    python -m tests.benchmarks.fairness [SECONDS [LOAD ...]]

The tiny model has 32 seats and a pool of 32,768 tokens. Each load runs for SECONDS, in turn on each engine.

- Quiet: one tenant keeps 200 requests open, and another sends a short prompt every 0.2 s.
- Weights: two tenants keep 64 requests open each. They send the same, or one has long prompts and the other
  long answers.
- Mixed: eight tenants hold 96 conversations of four turns after an opening of their own, which overfills
  both the seats and the pool.
"""

import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from kvscope_runtime.contract.bundle import Budget
from tests.support import bundles
from tests.support.engine import EnginePod, StockEngine, text

FLAGS = {"max-num-seqs": 32}
CROWD = [f"t{number}" for number in range(8)]
TENANTS = bundles.merged(
    bundles.private("quiet", "noisy", "light", *CROWD), bundles.private("heavy", budget=Budget(weight=3))
)


class Load:
    def __init__(self, server, session):
        self._server, self._session = server, session
        self.computed, self.cached, self.prompts, self.requests = Counter(), 0, 0, 0

    async def ask(self, tenant, prompt, max_tokens):
        body = {"model": bundles.MODEL, "prompt": prompt, "max_tokens": max_tokens, "cache_salt": tenant}
        url, headers = f"{self._server.url}/v1/completions", self._server.headers(tenant)
        async with self._session.post(url, json=body | {"ignore_eos": True}, headers=headers) as response:
            usage = (await response.json())["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        self.computed[tenant] += usage["total_tokens"] - cached
        self.cached += cached
        self.prompts += usage["prompt_tokens"]
        self.requests += 1

    @contextlib.asynccontextmanager
    async def keeping(self, *senders):
        """Repeats each sender, and starts counting once the engine is full."""

        async def repeat(sender):
            while True:
                await sender()

        tasks = [asyncio.create_task(repeat(sender)) for sender in senders]
        await asyncio.sleep(5)
        self.computed, self.cached, self.prompts, self.requests = Counter(), 0, 0, 0
        yield
        for task in tasks:
            task.cancel()
        for ended in await asyncio.gather(*tasks, return_exceptions=True):
            assert isinstance(ended, asyncio.CancelledError), ended
        await asyncio.sleep(1)


async def quiet(load, seconds):
    async def first_token():
        start = time.perf_counter()
        await load.ask("quiet", text(64), 1)
        return time.perf_counter() - start

    async with load.keeping(*[lambda: load.ask("noisy", text(256), 128)] * 200):
        probes = []
        for _ in range(int(seconds / 0.2)):
            probes.append(asyncio.create_task(first_token()))
            await asyncio.sleep(0.2)
        times = await asyncio.gather(*probes)
    return {"quiet tenant's first token, p95 (s)": statistics.quantiles(times, n=20)[-1]}


async def weights(load, seconds):
    async def ratio(heavy, light):
        senders = [
            lambda: load.ask("heavy", text(heavy[0]), heavy[1]),
            lambda: load.ask("light", text(light[0]), light[1]),
        ]
        async with load.keeping(*senders * 64):
            await asyncio.sleep(seconds)
        return load.computed["heavy"] / load.computed["light"]

    prompts, answers = (200, 16), (40, 48)
    return {
        "tokens at weight 3 to those at weight 1, alike": await ratio(prompts, prompts),
        "the same, with the long answers at weight 3": await ratio(answers, prompts),
    }


async def mixed(load, seconds):
    async def converse(tenant):
        prompt = openings[tenant]
        for _ in range(4):
            await load.ask(tenant, prompt := prompt + text(96), 16)

    openings = {tenant: text(512) for tenant in CROWD}
    async with load.keeping(*[lambda tenant=tenant: converse(tenant) for tenant in CROWD] * 12):
        await asyncio.sleep(seconds)
    return {
        "requests per second": load.requests / seconds,
        "prompt tokens reused": load.cached / load.prompts,
    }


async def measure(scenario, server, seconds):
    timeout, connector = aiohttp.ClientTimeout(total=None), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:
        return await scenario(Load(server, session), seconds)


if __name__ == "__main__":
    seconds = float(sys.argv[1]) if sys.argv[1:] else 20
    with (
        tempfile.TemporaryDirectory() as folder,
        StockEngine(Path(folder, "stock"), flags=FLAGS) as stock,
        EnginePod(Path(folder, "pod"), flags=FLAGS, **TENANTS, eviction="LRU") as pod,
    ):
        print("| | Stock, salted | kvscope | Ratio |\n|---|---:|---:|---:|")
        for scenario, rounds in ((quiet, 1), (weights, 1), (mixed, 3)):
            if sys.argv[2:] and scenario.__name__ not in sys.argv[2:]:
                continue
            runs = [
                [asyncio.run(measure(scenario, each, seconds)) for each in (stock, pod)]
                for _ in range(rounds)
            ]
            for name in runs[0][0]:
                theirs, ours = (statistics.mean(run[side][name] for run in runs) for side in (0, 1))
                print(f"| {name} | {theirs:.3g} | {ours:.3g} | {ours / theirs:.3g} |", flush=True)
