"""Time from `kubectl` returning to a real pod refusing the caller, beside a plain Secret volume.

    python -m tests.benchmarks.revocation [--tenants 100 5000] [--samples 100]

Runs on the cluster that tests/support/cluster.py describes; only a real kubelet gives figures that count.
"""

import argparse
import concurrent.futures
import itertools
import math
import statistics
import time

import httpx2

from kvscope.sandbox import resources
from kvscope.sandbox.hub import Hub
from tests.e2e.site import CACHE, MODEL, Site
from tests.support.cluster import Cluster, pod
from tests.support.waiting import eventually

WAIT_FOR_CHANGE = """
import pathlib, time
while pathlib.Path('/watched/value').read_text() == 'old':
    time.sleep(0.05)
print('changed')
time.sleep(3600)
"""
REVOCATIONS = (
    lambda kubectl, name: kubectl.patch(f"tenant/{name}", {"spec": {"suspend": True}}),
    lambda kubectl, name: kubectl("delete", f"tenant/{name}", "--wait=false"),
    lambda kubectl, name: kubectl.patch(f"secret/{name}-keys", {"data": {"backend": None}}),
)


def plain_volume_seconds(cluster, kubectl):
    mounts = [{"name": "watched", "mountPath": "/watched"}]
    volumes = [{"name": "watched", "secret": {"secretName": "plain"}}]
    watcher = pod("plain", cluster.container(WAIT_FOR_CHANGE, volumeMounts=mounts), volumes=volumes)
    kubectl.apply(resources.secret("plain", value="old"), watcher)
    kubectl.wait_ready("pod/plain")
    time.sleep(5)  # The kubelet syncs a new pod several times, which would flatter the baseline.
    kubectl.apply(resources.secret("plain", value="new"))
    began = time.monotonic()
    eventually(lambda: "changed" in kubectl("logs", "plain"), timeout=300, interval=1)
    return time.monotonic() - began


def measure(site, *, tenants, samples):
    numbers = itertools.count(len(site.keys))

    def add(count):
        names = [f"tenant-{next(numbers)}" for _ in range(count)]
        made = [item for name in names for item in resources.tenant(name, key=site.keys[name])]
        for start in range(0, len(made), 1000):
            site.kubectl.apply(*made[start : start + 1000], server_side=True)
        return names

    def answer(name):
        return client.get("/v1/models", headers={"Authorization": f"Bearer {site.keys[name]}"}).status_code

    def all_ready():
        return "True" in (column := site.kubectl("get", "tenants", "--no-headers")) and (
            column.count("True") == column.count("\n")
        )

    with httpx2.Client(base_url=site.url, timeout=60) as client:
        # Those to be revoked come on top, so that the count never falls below the one stated.
        victims = add(samples)
        add(tenants - site.standing)
        site.standing = tenants
        eventually(all_ready, timeout=1200, interval=5)
        times = []
        for name, revoke in zip(victims, itertools.cycle(REVOCATIONS)):
            assert answer(name) == 200
            revoke(site.kubectl, name)
            began = time.monotonic()
            eventually(lambda name=name: answer(name) in (401, 403), interval=0.02)
            times.append(time.monotonic() - began)
        site.kubectl("delete", "tenants", *victims, "--ignore-not-found", "--wait=false")
    return sorted(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, nargs="+", default=[100, 5000])
    parser.add_argument("--samples", type=int, default=100)
    options = parser.parse_args()
    cluster = Cluster.from_environment()
    with Hub(cluster.host) as hub, cluster.namespace("revocation") as kubectl:
        site = Site(cluster, kubectl, hub)
        site.standing = 0
        site.commit(MODEL)
        model = resources.resource("Model", MODEL, source=site.source(MODEL))
        kubectl.apply(model, site.cache_namespace(), resources.policy("all", cache=CACHE, tenantSelector={}))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            baseline = pool.submit(plain_volume_seconds, cluster, kubectl)
            site.settle(version=1)
        print(f"a plain Secret volume: {baseline.result():.1f} s")
        for tenants in sorted(options.tenants):
            times = measure(site, tenants=tenants, samples=options.samples)
            p99 = times[math.ceil(0.99 * len(times)) - 1]
            print(
                f"{tenants} tenants: median {statistics.median(times):.2f} s, p99 {p99:.2f} s, "
                f"worst {times[-1]:.2f} s; p99 is {p99 / baseline.result():.3f} of the plain volume",
                flush=True,
            )


if __name__ == "__main__":
    main()
