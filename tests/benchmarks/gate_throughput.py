"""Requests per second with the whole runtime on, beside stock vLLM with per-tenant salts.

    python -m tests.benchmarks.gate_throughput [ROUNDS]

Both serve the tiny model at once, and take turns at the same chats. Each workload's ratio is the median over
the rounds. CPU time is that of all of a server's processes, and is the steadier figure on a shared machine.
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil

from tests.support import bundles
from tests.support.engine import EnginePod, StockEngine, text

TENANTS = [f"t{number}" for number in range(16)]
CONCURRENCY = 16
# Output tokens, whether they are streamed, and requests in a round.
WORKLOADS = [(64, True, 48), (16, False, 96), (1, False, 192)]


def cpu_seconds(server):
    leader = psutil.Process(server.process.popen.pid)
    return sum(sum(process.cpu_times()[:2]) for process in [leader, *leader.children(recursive=True)])


async def measure(server, chats):
    """Seconds on the clock and on the processor."""
    waiting = iter(chats)

    async def client(session):
        for tenant, body in waiting:
            async with session.post(
                "/v1/chat/completions", json=body, headers=server.headers(tenant)
            ) as reply:
                reply.raise_for_status()
                await reply.read()

    async with aiohttp.ClientSession(server.url) as session:
        clock, cpu = time.perf_counter(), cpu_seconds(server)
        await asyncio.gather(*(client(session) for _ in range(CONCURRENCY)))
        return time.perf_counter() - clock, cpu_seconds(server) - cpu


def chats(openings, *, tokens, stream, count):
    """An opening that the tenant has sent before, and 64 new tokens."""
    common = {"model": bundles.MODEL, "max_tokens": tokens, "stream": stream, "temperature": 0}
    return [
        (
            name,
            common
            | {"messages": [{"role": "user", "content": openings[name] + text(64)}], "cache_salt": name},
        )
        for name in random.choices(TENANTS, k=count)
    ]


async def compare(stock, pod, rounds):
    openings = {name: text(256) for name in TENANTS}
    print("| Output tokens | Stock, requests/s | Ratio by the clock | Ratio by CPU time (quartiles) |")
    print("|---|---|---|---|")
    for tokens, stream, count in WORKLOADS:
        rates, by_clock, by_cpu = [], [], []
        for turn in range(-2, rounds):
            batch = chats(openings, tokens=tokens, stream=stream, count=count)
            times = {
                server: await measure(server, batch) for server in (stock, pod)[:: 1 if turn % 2 else -1]
            }
            if turn >= 0:
                rates.append(count / times[stock][0])
                by_clock.append(times[stock][0] / times[pod][0])
                by_cpu.append(times[stock][1] / times[pod][1])
        low, middle, high = statistics.quantiles(by_cpu)
        print(
            f"| {tokens}{', streamed' * stream} | {statistics.median(rates):.0f} "
            f"| {statistics.median(by_clock):.3f} | {middle:.3f} ({low:.3f} to {high:.3f}) |"
        )


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        StockEngine(Path(folder, "stock")) as stock,
        EnginePod(Path(folder, "pod"), **bundles.private(*TENANTS), eviction="Adaptive") as pod,
    ):
        asyncio.run(compare(stock, pod, int(sys.argv[1]) if sys.argv[1:] else 30))
