"""Fetching and verifying, beside the plain download of each source's usual client.

    python -m tests.benchmarks.fetch [--gigabytes 0.3 3] [--sources hf s3 oci] [--rounds 5]

The weights are one file, so nothing is gained by fetching files in parallel. Each download has a process of
its own, timed after its imports, and the two kinds alternate. The servers are on the loopback interface,
where no network hides the cost of hashing.
"""

import argparse
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from kvscope_runtime.contract.artifacts import Access, Download

KINDS = ("plain", "kvscope")


def fetch_with_kvscope(download, target):
    from kvscope_runtime.fetch.clients import open_reader
    from kvscope_runtime.fetch.store import Store

    open_reader(download).close()  # Imports the client.
    return lambda: Store(target, holder=None).fill(download, stop=threading.Event())


def fetch_plainly(download, target):
    scheme, _, name = download.artifact.uri.partition("://")
    endpoint = download.artifact.endpoint
    if scheme == "hf":
        snapshot_download = import_module("huggingface_hub").snapshot_download
        return lambda: snapshot_download(name.partition("@")[0], endpoint=endpoint, cache_dir=target)
    if scheme == "oci":
        command = [os.environ["ORAS"], "pull", "--plain-http", "--output", target, name]
        return lambda: subprocess.run(command, check=True, capture_output=True)
    keys = {key.lower(): value for key, value in download.access.secret.items()}
    client, (bucket, prefix) = (
        import_module("boto3").client("s3", endpoint_url=endpoint, **keys),
        name.split("/"),
    )
    paths = [file.path for file in download.artifact.files]
    return lambda: [client.download_file(bucket, f"{prefix}/{path}", str(target / path)) for path in paths]


def measure_here(kind, target):
    download = Download.unpack(sys.stdin.buffer.read())
    work = (fetch_plainly if kind == "plain" else fetch_with_kvscope)(download, Path(target))
    cpu, wall = _cpu_seconds(), time.perf_counter()
    work()
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print(json.dumps({"wall": time.perf_counter() - wall, "cpu": _cpu_seconds() - cpu, "peak": peak}))


def _cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def measure(kind, download, folder):
    from tests.support.stores import program

    with tempfile.TemporaryDirectory(dir=folder) as target:
        quiet = {
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_HUB_DISABLE_XET": "1",
        }
        env = os.environ | quiet | {"ORAS": str(program("oras")), "HOME": target}
        command = [sys.executable, "-m", __spec__.name, "--measure", kind, target]
        return json.loads(subprocess.check_output(command, input=download.pack(), env=env))


def write_model(folder, size):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    with (folder / "model.safetensors").open("wb") as weights:
        weights.write(len(header).to_bytes(8, "little") + header)
        for start in range(0, size, 1 << 24):
            weights.write(os.urandom(min(1 << 24, size - start)))
    return {path.name: path for path in folder.iterdir()}


@contextmanager
def served(source, files, folder):
    from kvscope.sandbox.hub import Hub
    from tests.support.sources import resolved
    from tests.support.stores import S3_KEYS, OciRegistry, S3Server

    folder.mkdir()
    secret = S3_KEYS if source == "s3" else {}
    with Hub() if source == "hf" else {"s3": S3Server, "oci": OciRegistry}[source](folder) as server:
        if source == "hf":
            uri = "hf://org/model"
            server.commit("org/model", files)
        elif source == "oci":
            uri, here = f"oci://{server.host}/model:v1", files["config.json"].parent
            server.run("oras", "push", "--plain-http", uri.removeprefix("oci://"), *files, cwd=here)
        else:
            uri = "s3://models/model"
            server.client.create_bucket(Bucket="models")
            for name, path in files.items():
                server.client.upload_file(str(path), "models", f"model/{name}")
        artifact = resolved(uri, endpoint=server.url, secret=secret)
        yield Download(role="model", artifact=artifact, access=Access(secret=secret))
    shutil.rmtree(folder)


def report(source, gigabytes, rounds):
    def ratio(figure):
        return statistics.median(each["kvscope"][figure] / each["plain"][figure] for each in rounds)

    seconds = [statistics.median(each[kind]["wall"] for each in rounds) for kind in KINDS]
    peak = max(each["kvscope"]["peak"] for each in rounds)
    print(
        f"| {source} | {gigabytes:g} GB | {seconds[0]:.2f} s | {seconds[1]:.2f} s "
        f"| {ratio('wall'):.2f} | {ratio('cpu'):.2f} | {peak:.0f} MiB |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.3, 3])
    parser.add_argument("--sources", nargs="+", choices=["hf", "s3", "oci"], default=["hf", "s3", "oci"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    if options.measure:
        return measure_here(*options.measure)
    print("| Source | Size | Plain | kvscope | Time ratio | CPU ratio | Peak memory |\n" + "|---" * 7 + "|")
    for gigabytes in options.gigabytes:
        with tempfile.TemporaryDirectory() as folder:
            files = write_model(Path(folder, "model"), int(gigabytes * 1e9))
            for source in options.sources:
                with served(source, files, Path(folder, source)) as download:
                    rounds = [
                        {kind: measure(kind, download, folder) for kind in KINDS[:: (-1) ** number]}
                        for number in range(options.rounds)
                    ]
                report(source, gigabytes, rounds)
    return None


if __name__ == "__main__":
    main()
