"""A kubelet for tests of the operator alone: its pods start at once and run no engine.

Like a kubelet, it hands a pod its Secret when the pod changes. A pod then judges callers with the real gate.
"""

import asyncio
import base64
import itertools
import threading
from dataclasses import dataclass, field

from aiohttp import web
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration

from kvscope.api import names
from kvscope.controllers.kube import ApiError, Kube, path_of
from kvscope_runtime.contract import features
from kvscope_runtime.contract import pod as contract
from kvscope_runtime.contract.bundle import Bundle
from kvscope_runtime.gate.access.policy import Policy

READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
UNSCHEDULABLE = {
    "conditions": [
        {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Insufficient gpu"}
    ]
}


def crashing(message):
    ended = {"terminated": {"exitCode": 1, "message": message}}
    container = {"name": "engine", "image": "x", "imageID": "", "ready": False, "restartCount": 1}
    return {"phase": "Running", "containerStatuses": [container | {"lastState": ended}]}


@dataclass(eq=False)
class Pod:
    namespace: str
    name: str
    policy: Policy | None = None
    deaf: bool = False
    """Its kubelet delivers no new bundle."""
    delivered: str | None = None
    history: list = field(default_factory=list)
    """Every policy that it has enforced."""
    report: dict = field(default_factory=dict)
    """Fields of `PodReport` to report besides."""

    @property
    def bundle(self):
        return self.policy.bundle


class StandIn:
    def __init__(self, plane):
        self._plane = plane
        self._addresses = itertools.cycle(list(plane.pod_network.hosts())[256:])
        self._pods = {}
        self.fates = {}
        """By namespace: the status that its new pods get in place of READY."""
        self.broken_adapters = set()
        """Digests that no pod can load."""

    def pods(self, namespace):
        return [pod for pod, _ in list(self._pods.values()) if pod.namespace == namespace and pod.policy]

    def __enter__(self):
        self._stop = False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop = True
        self._thread.join()

    async def _run(self):
        configuration = Configuration()
        await config.load_kube_config(str(self._plane.kubeconfig), client_configuration=configuration)
        kube = Kube(ApiClient(configuration))
        while not self._stop:
            try:
                found = await kube.json("GET", "/api/v1/pods", query={"labelSelector": names.IDENTITY})
                await self._sync(kube, {item["metadata"]["uid"]: item for item in found["items"]})
            except ApiError:
                pass  # A pod was deleted meanwhile, or a test is restarting the API server.
            await asyncio.sleep(0.1)
        await self._sync(kube, {})
        await kube.close()

    async def _sync(self, kube, manifests):
        for uid in self._pods.keys() - manifests.keys():
            await self._pods.pop(uid)[1].cleanup()
        for uid, manifest in manifests.items():
            metadata = manifest["metadata"]
            if uid not in self._pods:
                await self._start(kube, uid, manifest)
            pod = self._pods[uid][0]
            nudge = metadata.get("annotations", {}).get(names.BUNDLE_SERIAL, "")
            if pod.policy and nudge != pod.delivered and not pod.deaf:
                await self._deliver(kube, pod, manifest)
                pod.delivered = nudge

    async def _start(self, kube, uid, manifest):
        pod = Pod(manifest["metadata"]["namespace"], manifest["metadata"]["name"], delivered="")
        status = self.fates.get(pod.namespace, READY)
        app = web.Application()
        app.router.add_get(contract.STATUS_PATH, self._handler(pod))
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        if status is READY:
            await self._deliver(kube, pod, manifest)
            status = status | {"podIP": str(next(self._addresses))}
            await web.TCPSite(runner, status["podIP"], contract.ADMIN_PORT).start()
        self._pods[uid] = (pod, runner)
        path = path_of("Pod", pod.namespace, f"{pod.name}/status")
        await kube.call("PATCH", path, body={"status": status}, content_type="application/merge-patch+json")

    async def _deliver(self, kube, pod, manifest):
        name = manifest["spec"]["volumes"][0]["secret"]["secretName"]
        secret = await kube.json("GET", path_of("Secret", pod.namespace, name))
        try:
            bundle = Bundle.unpack(base64.b64decode(secret["data"][contract.BUNDLE_KEY]))
        except (OSError, KeyError):
            return
        if pod.policy is None or bundle.serial > pod.bundle.serial:
            pod.policy = Policy(bundle)
            pod.history.append(pod.policy)

    def _handler(self, pod):
        async def status(request):
            if request.headers.get("Authorization") != f"Bearer {pod.bundle.control_token}":
                return web.Response(status=401)
            for _ in range(int(float(request.query.get("wait", 0)) / 0.02)):
                if pod.bundle.serial < int(request.query["serial"]):
                    await asyncio.sleep(0.02)
            adapters = {
                r.digest: {"state": "failed", "message": "rank too high"}
                if r.digest in self.broken_adapters
                else {"state": "ready"}
                for adapter in pod.bundle.adapters
                for r in adapter.revisions
            }
            fields = {"serial": pod.bundle.serial, "adapters": adapters, "blocks": 64, "block_size": 32}
            fields["key_misses"] = pod.policy.key_misses()
            fields |= {"features": features.ALL, "erased": pod.bundle.serial}
            return web.Response(text=contract.PodReport(**fields | pod.report).model_dump_json())

        return status
