"""Finds a CacheNamespace's pods through kubectl, and reaches each one by itself.

A Service would hide which pod answers, and a pod that has lost its policy is just what must be found.
"""

import json
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import ip_address
from typing import IO, Any
from urllib.parse import urlsplit

from kvscope.api import names
from kvscope.cli.verify.errors import VerifyError
from kvscope.cli.verify.replica import Endpoint
from kvscope.plan.core.world import Child
from kvscope_runtime.contract.pod import ENV_DISK_TIER, ENV_MEMORY_TIER, SERVING_PORT

_KUBECTL_TIMEOUT = 120
_TIERS = {"memory": ENV_MEMORY_TIER, "disk": ENV_DISK_TIER}
_CLOSED_BY = {"Device": ("memory", "disk"), "Memory": ("disk",)}


@dataclass(frozen=True)
class ProbedPod:
    name: str
    address: str
    tiers: tuple[str, ...]
    """Its own, which during a roll are not the spec's."""


class Deployment:
    def __init__(self, name: str, *, kubectl_flags: Sequence[str]) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", name):
            raise VerifyError("NAMESPACE must be the name of a CacheNamespace; give a URL with --url")
        self._kubectl = ["kubectl", *kubectl_flags]
        cache = self._get(f"cachenamespaces.{names.GROUP}", name)
        engine = cache["spec"].get("engine", {})
        self.dtype: str = engine.get("dtype", "auto")
        self.ranks: int = engine.get("dataParallelSize", 1)
        self._endpoint = urlsplit(cache.get("status", {}).get("endpoint", ""))
        pods = self._get("pods", f"--selector={names.CACHE_NAMESPACE}={name}")["items"]
        self.pods = [_probed(pod) for pod in pods if _serves(pod)]
        self.routers: list[ProbedPod] | None = None
        """None without `routing.affinity`."""
        if cache["spec"].get("routing", {}).get("affinity", "None") != "None":
            routers = self._get("pods", f"--selector={names.ROUTER}={name}")["items"]
            self.routers = [_probed(pod) for pod in routers if Child(pod).ready]
        self.closed_tiers = self._closed_tiers(name) if any(pod.tiers for pod in self.pods) else frozenset()
        if not self.pods or not self._endpoint.scheme:
            raise VerifyError(
                f"{name} has no Ready pod; see why with: kubectl describe cachenamespace {name}"
            )

    @contextmanager
    def reach(self, pod: ProbedPod, *, direct: bool, server_name: str | None) -> Iterator[Endpoint]:
        """From outside, a pod's address may be a stranger's, so keys go there only if the user says so."""

        def target(host: str, port: int) -> Endpoint:
            url = f"{self._endpoint.scheme}://{host}:{port}"
            return Endpoint(f"pod/{pod.name}", url, server_name or self._endpoint.hostname, pod.tiers)

        address = ip_address(pod.address)
        if direct or address.is_loopback:  # Only a cluster on this machine has loopback pods.
            yield target(f"[{address}]" if address.version == 6 else str(address), SERVING_PORT)
        else:
            with self._forwarded(pod) as port:
                yield target("127.0.0.1", port)

    @contextmanager
    def _forwarded(self, pod: ProbedPod) -> Iterator[int]:
        command = [
            *self._kubectl,
            "port-forward",
            "--address=127.0.0.1",
            f"pod/{pod.name}",
            f":{SERVING_PORT}",
        ]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        port: Future[int] = Future()
        threading.Thread(target=_follow_forwarding, args=(process.stdout, port), daemon=True).start()
        try:
            try:
                local = port.result(_KUBECTL_TIMEOUT)
            except TimeoutError:
                raise VerifyError("kubectl port-forward did not start; use --direct or --url") from None
            yield local
        finally:
            process.kill()
            process.wait()

    def _closed_tiers(self, name: str) -> frozenset[str]:
        """Those that some policy closes. A key does not tell whose it is, so it may be any caller's."""
        specs = (policy["spec"] for policy in self._get(f"sharingpolicies.{names.GROUP}")["items"])
        own = (spec.get("retention", {}) for spec in specs if spec["cacheNamespaceRef"]["name"] == name)
        return frozenset(tier for retention in own for tier in _CLOSED_BY.get(retention.get("maxTier"), ()))

    def _get(self, *arguments: str) -> dict[str, Any]:
        command = [*self._kubectl, "get", *arguments, "--output=json"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_KUBECTL_TIMEOUT)
        except FileNotFoundError:
            raise VerifyError("kubectl is not on the PATH; install it, or give --url") from None
        except subprocess.TimeoutExpired:
            raise VerifyError("the cluster does not answer kubectl; check --context") from None
        if done.returncode:
            raise VerifyError(f"kubectl get {arguments[0]} failed: {_last_line(done.stderr)}")
        found: dict[str, Any] = json.loads(done.stdout)
        return found


def _probed(pod: dict[str, Any]) -> ProbedPod:
    engines = (container for container in pod["spec"]["containers"] if container["name"] == "engine")
    variables = {variable["name"] for engine in engines for variable in engine.get("env", ())}
    tiers = tuple(tier for tier, variable in _TIERS.items() if variable in variables)
    return ProbedPod(pod["metadata"]["name"], pod["status"]["podIP"], tiers)


def _serves(pod: dict[str, Any]) -> bool:
    """Whether the Service sends requests to it."""
    return Child(pod).ready and pod["metadata"]["labels"].get(names.SERVING) == "true"


def _follow_forwarding(output: IO[str], port: Future[int]) -> None:
    """Reads to the end, since kubectl prints a line for each connection and would stop at a full pipe."""
    line = ""
    with output:
        for line in output:
            if not port.done() and (match := re.match(r"Forwarding from 127\.0\.0\.1:(\d+)", line)):
                port.set_result(int(match[1]))
    if not port.done():
        port.set_exception(VerifyError(f"kubectl port-forward failed: {line.strip()}; use --direct or --url"))


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
