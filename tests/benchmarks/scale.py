"""The operator at the usual size and at ten times it, on a real API server, with no pods.

    python -m tests.benchmarks.scale [--layout one|spread] [--factors 1 10] [--only restart]

A unit is one Model, one CacheNamespace, one SharingPolicy, 25 Tenants with a Secret each, and 5 Adapters.
`one` puts all units in one Kubernetes namespace, and `spread` each in its own.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from kvscope.api.crds import crds
from kvscope.controllers.gather import decode_child
from kvscope.controllers.kube import path_of
from kvscope.sandbox.control_plane import ControlPlane
from kvscope.sandbox.hub import Hub
from kvscope.sandbox.resources import policy, resource, tenant
from tests.support.models import tiny_adapter, tiny_model
from tests.support.operator import NAMESPACE, Operator
from tests.support.waiting import eventually

UNITS, TENANTS, ADAPTERS = 20, 25, 5


def unit(number, namespace, hub):
    name = f"unit-{number}"
    tenants = [m for n in range(TENANTS) for m in tenant(f"{name}-{n}", key=f"key-of-{name}-{n}-0123456789")]
    for manifest in tenants:
        manifest["metadata"].setdefault("labels", {})["unit"] = name
    lora = {"uri": "hf://org/lora", "endpoint": hub.url}
    manifests = [
        resource("Model", name, source={"uri": "hf://org/base", "endpoint": hub.url}),
        resource("CacheNamespace", name, modelRef={"name": name}, replicas=0, engine={"maxLoras": 2}),
        policy(name, cache=name, tenantSelector={"matchLabels": {"unit": name}}),
        *(resource("Adapter", f"{name}-{n}", modelRef={"name": name}, source=lora) for n in range(ADAPTERS)),
        *tenants,
    ]
    return [m | {"metadata": m["metadata"] | {"namespace": namespace}} for m in manifests]


class Fleet:
    def __init__(self, plane, hub, operator, *, units, layout):
        self.plane, self.hub, self.operator, self.units = plane, hub, operator, units
        self.namespaces = [f"space-{n}" if layout == "spread" else "space" for n in range(units)]
        headers = {"Authorization": f"Bearer {plane.token}"}
        self.api = httpx2.Client(base_url=plane.url, verify=plane.ssl_context(), headers=headers, timeout=120)
        self.victims = iter(range(TENANTS))

    def create(self):
        """Gives the seconds that `kubectl apply --server-side` took for each object."""
        spaces = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": n}} for n in {*self.namespaces}
        ]
        self.plane.kubectl.apply(*spaces)
        manifests = [m for n, space in enumerate(self.namespaces) for m in unit(n, space, self.hub)]
        document = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        began = time.monotonic()
        self.plane.kubectl.within("")("apply", "--server-side", "-f", "-", stdin=document)
        return (time.monotonic() - began) / len(manifests)

    def table(self, plural):
        accept = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}
        path = f"/apis/kvscope.dev/v1alpha1/{plural}"
        found = self.api.get(path, params={"includeObject": "None"}, headers=accept).json()
        columns = [column["name"] for column in found["columnDefinitions"]]
        return [dict(zip(columns, row["cells"], strict=True)) for row in found["rows"]]

    def settle(self, *, version=1):
        def done():
            assert all(row["Version"] == version for row in self.table("cachenamespaces"))
            reasons = {"cachenamespaces": "Serving", "sharingpolicies": "Enforced", "adapters": "Serving"}
            assert all(
                row["Status"] == reason for kind, reason in reasons.items() for row in self.table(kind)
            )
            return all(row["Status"] in ("Enforced", "Suspended") for row in self.table("tenants"))

        eventually(done, timeout=1800, interval=1)

    def writes(self):
        text = httpx2.get(f"{self.operator.url}/metrics", timeout=120).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        counted = (s for s in samples if s.name == "kvscope_operator_writes_total")
        return Counter({s.labels["kind"]: int(s.value) for s in counted if s.labels["kind"] != "Lease"})

    def rest(self):
        """Waits until the operator has been idle for a while, and gives its writes."""
        process = psutil.Process(self.operator.process.popen.pid)
        eventually(lambda: process.cpu_percent(interval=3) < 10, timeout=900)
        return self.writes()

    def patch(self, kind, namespace, name, patch):
        merge = {"Content-Type": "application/merge-patch+json"}
        self.api.patch(path_of(kind, namespace, name), json=patch, headers=merge).raise_for_status()

    def roll(self):
        self.hub.commit("org/base", tiny_model(2))
        poll_now = {"metadata": {"annotations": {"kvscope.dev/reconcile": "now"}}}
        for number, namespace in enumerate(self.namespaces):
            self.patch("Model", namespace, f"unit-{number}", poll_now)

    def revoke(self):
        """Suspends a Tenant of the last unit; gives the seconds until its bundles say so."""
        unit, namespace = f"unit-{self.units - 1}", self.namespaces[-1]
        name = f"{unit}-{next(self.victims)}"
        self.patch("Tenant", namespace, name, {"spec": {"suspend": True}})
        began = time.monotonic()

        def refused():
            query = {"labelSelector": f"kvscope.dev/cache-namespace={unit}"}
            secrets = self.api.get(path_of("Secret", namespace), params=query).json()["items"]
            entries = [decode_child(s | {"kind": "Secret"}).bundles.bundle.tenants.get(name) for s in secrets]
            return not any(entry and entry.scope for entry in entries)

        eventually(refused, timeout=900, interval=0.1)
        return time.monotonic() - began

    def peak_megabytes(self):
        status = Path(f"/proc/{self.operator.process.popen.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def restart(fleet):
    """Revokes as soon as the operator's process answers, and three more times while it starts."""
    fleet.operator.stop()
    began = time.monotonic()
    fleet.operator.start()
    figures = {"until the process answers, s": time.monotonic() - began}
    figures["revocation during a start, s"] = fleet.revoke()
    later = []
    for _ in range(3):
        time.sleep(2)
        later.append(fleet.revoke())
    figures["the slowest later in it, s"] = max(later)
    fleet.rest()
    return figures | {"that start, s": time.monotonic() - began - 3}


def measure_restart(fleet):
    fleet.create()
    fleet.operator.start()
    fleet.settle()
    return restart(fleet) | {"peak memory, MB": fleet.peak_megabytes()}


def measure(fleet):
    each = fleet.create()
    began = time.monotonic()
    fleet.operator.start()
    fleet.settle()
    figures = {"cold start, s": time.monotonic() - began}
    writes = fleet.rest()
    # Statuses of all five kinds, each unit's six children, and the Events.
    objects = fleet.units * (3 + TENANTS + ADAPTERS + 6) + writes["Event"]
    figures |= {"objects written": objects, "writes": writes.total()}
    figures["cold start / kubectl apply"] = figures["cold start, s"] / (each * objects)
    time.sleep(12)
    figures["writes at rest"] = (fleet.writes() - writes).total()
    figures["revocation at rest, s"] = fleet.revoke()
    figures["writes for it"] = (fleet.rest() - writes).total()
    peak = fleet.peak_megabytes()

    fleet.operator.stop()
    fleet.operator.start()
    figures["writes on a restart"] = fleet.rest().total()
    figures |= restart(fleet)

    fleet.roll()
    began = time.monotonic()
    figures["revocation during a roll, s"] = fleet.revoke()
    fleet.settle(version=2)
    figures["the rest of that roll, s"] = time.monotonic() - began
    return figures | {"peak memory, MB": max(peak, fleet.peak_megabytes())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=["one", "spread"], default="one")
    parser.add_argument("--factors", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--only", choices=["restart"])
    options = parser.parse_args()
    run = measure_restart if options.only else measure
    results = []
    for factor in options.factors:
        with tempfile.TemporaryDirectory() as folder, ControlPlane(Path(folder)) as plane, Hub() as hub:
            plane.kubectl.install_crds(crds())
            plane.kubectl("create", "namespace", NAMESPACE)
            hub.commit("org/base", tiny_model(1))
            hub.commit("org/lora", tiny_adapter(1))
            operator = Operator(plane.kubeconfig, Path(folder) / "operator.log")
            try:
                results.append(run(Fleet(plane, hub, operator, units=UNITS * factor, layout=options.layout)))
            finally:
                operator.stop()
    print(f"{options.layout:32}", *(f"{f'{UNITS * factor} units':>10}" for factor in options.factors))
    for name in results[0]:
        print(f"{name:32}", *(f"{round(figures[name], 2):10g}" for figures in results))


if __name__ == "__main__":
    main()
