"""A pod's memory over a long life: 50,000 requests, 100 rotations and 100 adapter swaps.

    python -m tests.benchmarks.gate_memory [STEPS]

Each step draws new epochs, swaps the adapter for a revision never seen before, and sends 500 chats.
Stock vLLM gets the same chats and adapters, with new salts in each step.
"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

import psutil

from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.contract.pod import artifact_dir
from tests.benchmarks.gate_throughput import TENANTS, chats, measure
from tests.support import bundles
from tests.support.engine import LORA, EnginePod, StockEngine, text
from tests.support.models import tiny_adapter

REQUESTS = 500
ON_ADAPTER = 16
# On a CPU, vLLM copies an adapter's weights for each token of a step; small steps keep that out.
FLAGS = LORA | {"max-lora-rank": 8, "max-num-batched-tokens": 256, "max-num-seqs": 16}
UPDATING = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def memory(engine):
    """The resident MiB of the API server and of the engine core."""
    server = psutil.Process(engine.process.popen.pid)
    core = max(child.memory_info().rss for child in server.children())
    return f"{server.memory_info().rss / 2**20:.1f} | {core / 2**20:.1f}"


async def send(engines, batch):
    await asyncio.gather(*(measure(engine, batch) for engine in engines))


def main(stock, pod, steps):
    openings = {name: text(32) for name in TENANTS}
    prefixes = [PublicPrefix(name="p", system=text(64))]
    print("| Requests | API server | Engine core | Stock's server | Stock's core | Open files | Series |")
    print("|---|---|---|---|---|---|---|")
    for step in range(1, steps + 1):
        digest = pod.add_content(tiny_adapter(step))
        folder = artifact_dir(pod.store, digest)
        adapters = [bundles.adapter("tuned", digest)]
        pod.apply(
            **bundles.private(*TENANTS), adapters=adapters, public_prefixes=prefixes, eviction="Adaptive"
        )
        adapter = {"lora_name": "tuned", "lora_path": str(folder)}
        stock.http.post("/v1/load_lora_adapter", json=adapter).raise_for_status()
        batch = chats(openings, tokens=1, stream=step % 2 == 0, count=REQUESTS)
        for _, body in batch:
            body["cache_salt"] += f"-{step}"
        for _, body in batch[:ON_ADAPTER]:
            body["model"] = "tuned"
        asyncio.run(send((stock, pod), batch))
        stock.http.post("/v1/unload_lora_adapter", json={"lora_name": "tuned"}).raise_for_status()
        shutil.rmtree(folder)
        if step % (steps // 10) == 0:
            files = psutil.Process(pod.process.popen.pid).num_fds()
            series = sum(line[0] != "#" for line in pod.admin.get("/metrics").text.splitlines())
            print(
                f"| {step * REQUESTS:,} | {memory(pod)} | {memory(stock)} | {files} | {series} |", flush=True
            )


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        StockEngine(Path(folder, "stock"), flags=FLAGS, env=UPDATING) as stock,
        EnginePod(Path(folder, "pod"), flags=FLAGS) as pod,
    ):
        main(stock, pod, int(sys.argv[1]) if sys.argv[1:] else 100)
