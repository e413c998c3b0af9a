"""A pod's memory over a long life: 50,000 requests, 100 rotations and 100 adapter swaps.

    python -m tests.benchmarks.gate_memory [STEPS]

Each step draws new epochs, swaps the adapter for a revision never seen before, and sends 500 chats.
"""

import asyncio
import shutil
import sys
import tempfile

import psutil

from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.contract.pod import artifact_dir
from tests.benchmarks.gate_throughput import TENANTS, chats, measure
from tests.support import bundles
from tests.support.engine import LORA, EnginePod, text
from tests.support.models import tiny_adapter

REQUESTS = 500
ON_ADAPTER = 16
# On a CPU, vLLM copies an adapter's weights for each token of a step; small steps keep that out.
FLAGS = LORA | {"max-lora-rank": 8, "max-num-batched-tokens": 256, "max-num-seqs": 16}


def main(steps):
    openings = {name: text(32) for name in TENANTS}
    prefixes = [PublicPrefix(name="p", system=text(64))]
    print("| Requests | Rotations and swaps | API server | Engine core | Open files | Series |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, EnginePod(folder, flags=FLAGS) as pod:
        server = psutil.Process(pod.process.popen.pid)
        core = max(server.children(), key=lambda child: child.memory_info().rss)
        for step in range(1, steps + 1):
            digest = pod.add_content(tiny_adapter(step))
            adapters = [bundles.adapter("tuned", digest)]
            pod.apply(
                **bundles.private(*TENANTS), adapters=adapters, public_prefixes=prefixes, eviction="Adaptive"
            )
            batch = chats(openings, tokens=1, stream=step % 2 == 0, count=REQUESTS)
            for _, body in batch[:ON_ADAPTER]:
                body["model"] = "tuned"
            asyncio.run(measure(pod, batch))
            shutil.rmtree(artifact_dir(pod.store, digest))
            if step % (steps // 10) == 0:
                sizes = (f"{each.memory_info().rss / 2**20:.1f} MiB |" for each in (server, core))
                series = sum(line[0] != "#" for line in pod.admin.get("/metrics").text.splitlines())
                print(
                    f"| {step * REQUESTS:,} | {step} |",
                    *sizes,
                    f"{server.num_fds()} | {series} |",
                    flush=True,
                )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
