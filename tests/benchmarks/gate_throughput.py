"""Requests per second with the whole runtime on, beside stock vLLM with per-tenant salts.

    python -m tests.benchmarks.gate_throughput [ROUNDS] [--tokens N] [--starts N]

Both serve the tiny model at once, and take turns at the same chats. A process keeps its luck, such as its
layout in memory, so the rounds are spread over several starts. Each ratio is the geometric mean of the middle
60% of the rounds, with a 95% interval. CPU time is that of all of a server's processes.
"""

import argparse
import asyncio
import contextlib
import math
import random
import statistics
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
# Enough to fill both pools, so that every round evicts.
WARM_UP = 768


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


@contextlib.contextmanager
def servers(start):
    env = {"PYTHONHASHSEED": str(start)}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stock = StockEngine(Path(folder, "stock"), env=env)
        pod = EnginePod(Path(folder, "pod"), env=env, **bundles.private(*TENANTS), eviction="Adaptive")
        for server in (stock, pod):
            stack.callback(server.stop)
            server.start()
        for server in (stock, pod):
            server.wait_ready()
        yield stock, pod


async def compare(stock, pod, workloads, rounds):
    """For each workload and round: stock's rate, and the ratios by the clock and by CPU time."""
    openings = {name: text(256) for name in TENANTS}
    warm_up = chats(openings, tokens=1, stream=False, count=WARM_UP)
    await asyncio.gather(measure(stock, warm_up), measure(pod, warm_up))
    found = {workload: [] for workload in workloads}
    for (tokens, stream, count), rows in found.items():
        for turn in range(-1, rounds):
            batch = chats(openings, tokens=tokens, stream=stream, count=count)
            times = {
                server: await measure(server, batch) for server in (stock, pod)[:: 1 if turn % 2 else -1]
            }
            (clock, cpu), (pod_clock, pod_cpu) = times[stock], times[pod]
            if turn >= 0:
                rows.append((count / clock, clock / pod_clock, cpu / pod_cpu))
    return found


def typical(ratios):
    logs, outer = sorted(map(math.log, ratios)), len(ratios) // 5
    return math.exp(statistics.fmean(logs[outer : len(logs) - outer]))


def with_interval(ratios):
    """By the bootstrap."""
    draws = (typical(random.choices(ratios, k=len(ratios))) for _ in range(2000))
    low, *_, high = statistics.quantiles(draws, n=40)
    return f"{typical(ratios):.3f} ({low:.3f} to {high:.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rounds", nargs="?", type=int, default=24, help="over all starts")
    parser.add_argument("--tokens", type=int, choices=[w[0] for w in WORKLOADS], help="only this workload")
    parser.add_argument("--starts", type=int, default=2)
    arguments = parser.parse_args()
    workloads = [workload for workload in WORKLOADS if arguments.tokens in (None, workload[0])]
    starts = []
    for start in range(1, arguments.starts + 1):
        with servers(start) as pair:
            rounds = math.ceil(arguments.rounds / arguments.starts)
            starts.append(asyncio.run(compare(*pair, workloads, rounds)))
    print("| Output tokens | Stock, requests/s | Ratio by the clock | In each start | Ratio by CPU time |")
    print("|---|---|---|---|---|")
    for workload in workloads:
        tokens, stream, _ = workload
        rates, by_clock, by_cpu = zip(*(row for found in starts for row in found[workload]), strict=True)
        each = ", ".join(f"{typical([row[1] for row in found[workload]]):.3f}" for found in starts)
        print(
            f"| {tokens}{', streamed' * stream} | {statistics.median(rates):.0f} "
            f"| {with_interval(by_clock)} | {each} | {with_interval(by_cpu)} |"
        )


if __name__ == "__main__":
    main()
