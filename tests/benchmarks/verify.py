"""What `kvscope verify` finds on kvscope and on stock vLLM, over repeated runs.

python -m tests.benchmarks.verify [--runs 5] [--model hf://org/repo] [--dtype bfloat16] [-- verify's flags]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import bundles
from tests.support.engine import EnginePod, StockEngine
from tests.support.sources import fetched, resolved


def report(name, server, options):
    command = [sys.executable, "-m", "kvscope", "verify", "--url", server.url, f"--dtype={options.dtype}"]
    keys = {"A": bundles.key_of("a"), "B": bundles.key_of("b")}
    done = subprocess.run(
        [*command, "--key-env=A", "--key-env=B", "--json", *options.flags],
        env=os.environ | keys,
        stdout=subprocess.PIPE,
    )
    result = json.loads(done.stdout)
    own, cross, logprobs, timing = result["targets"][0]["checks"].values()
    cells = [
        *(name, result["verdict"], own.get("cachedTokens"), cross["cachedTokens"]),
        *(_figure(logprobs.get(key)) for key in ("difference", "largestDifference", "otherPromptDifference")),
        "{:.2f} ({:.2f} to {:.2f})".format(timing["auc"], *timing["interval"]),
        f"{timing['ownHitAuc']:.2f}",
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _figure(value):
    return "other tokens" if value is None else f"{value:.2g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="on kvscope; stock vLLM gets one")
    parser.add_argument("--model", help="an hf:// URI; the tests' tiny model by default")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    print(
        "| Server | Verdict | Own hit | Another's hit | Logprobs: median | largest | another prompt "
        "| Timing AUC | Own-hit AUC |\n" + "|---" * 9 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        model = options.model and fetched(Path(folder, "store"), resolved(options.model))
        engine = {"model": model, "flags": {"dtype": options.dtype, "kv-cache-memory-bytes": 512 << 20}}
        with EnginePod(Path(folder, "pod"), **engine) as pod:
            pod.apply(**bundles.private("a", "b"))
            for _ in range(options.runs):
                report("kvscope", pod, options)
        with StockEngine(Path(folder, "stock"), **engine) as stock:
            report("stock vLLM", stock, options)


if __name__ == "__main__":
    main()
