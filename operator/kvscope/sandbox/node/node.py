"""Registers the node, takes every pod that has none, and gives each claim a folder."""

import asyncio
import itertools
import logging
import shutil

from kvscope.sandbox.control_plane import ControlPlane
from kvscope.sandbox.kubectl import Object
from kvscope.sandbox.node.api import Api, path_of
from kvscope.sandbox.node.dns import serve_names
from kvscope.sandbox.node.logs import serve_logs
from kvscope.sandbox.node.pod import LocalPod
from kvscope.sandbox.node.services import Services

log = logging.getLogger(__name__)

NAME = "sandbox"


class LocalNode:
    def __init__(self, plane: ControlPlane) -> None:
        self.registered = asyncio.Event()
        self._plane = plane
        self._api = Api(plane)
        self._pods: dict[str, LocalPod] = {}
        self._addresses = itertools.cycle(map(str, plane.pod_network.hosts()))

    async def run(self) -> None:
        """Until it is cancelled, which kills every container."""
        pods = self._pods.values()
        services = Services(pods)
        async with (
            self._api.session,
            serve_logs(self._plane, pods) as port,
            serve_names(services.addresses) as nameserver,
            asyncio.TaskGroup() as group,
        ):
            await self._register(port)
            group.create_task(services.run(self._api))
            group.create_task(self._provide_claims())
            async for manifest, exists in self._api.watch("pods"):
                uid, spec = manifest["metadata"]["uid"], manifest["spec"]
                if uid in self._pods:
                    self._pods[uid].update(manifest, exists=exists)
                elif not exists or "deletionTimestamp" in manifest["metadata"]:
                    continue
                elif spec.get("nodeName") == NAME:
                    group.create_task(self._run_pod(self._admit(manifest, nameserver)))
                elif "nodeName" not in spec and not spec.get("schedulingGates"):
                    await self._bind(manifest)

    async def _register(self, port: int) -> None:
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        await self._api.call("POST", "nodes", {"metadata": {"name": NAME}, "status": status})
        # Admission taints a new node as not ready.
        await self._api.call("PATCH", f"nodes/{NAME}", {"spec": {"taints": None}})
        self.registered.set()

    async def _bind(self, manifest: Object) -> None:
        binding = {"metadata": {"name": manifest["metadata"]["name"]}, "target": {"name": NAME}}
        await self._api.call("POST", path_of("pods", manifest) + "/binding", binding)

    def _admit(self, manifest: Object, nameserver: str) -> LocalPod:
        taken = {pod.address for pod in self._pods.values()}
        address = next(address for address in self._addresses if address not in taken)
        pod = LocalPod(self._api, manifest, address=address, nameserver=nameserver, state=self._plane.folder)
        self._pods[manifest["metadata"]["uid"]] = pod
        return pod

    async def _run_pod(self, pod: LocalPod) -> None:
        try:
            await pod.run()
        except Exception:
            # One pod that the node cannot run must not end the others. Its entry stays, so it is not retried.
            log.exception("pod %s", pod.manifest["metadata"]["name"])
        else:
            del self._pods[pod.manifest["metadata"]["uid"]]

    async def _provide_claims(self) -> None:
        async for claim, exists in self._api.watch("persistentvolumeclaims"):
            metadata, spec = claim["metadata"], claim["spec"]
            folder = self._plane.folder / "claims" / metadata["namespace"] / metadata["name"]
            name = f"pvc-{metadata['uid']}"
            if not exists:
                await self._api.call("DELETE", f"persistentvolumes/{name}")
                shutil.rmtree(folder, ignore_errors=True)
            elif "volumeName" not in spec:
                folder.mkdir(parents=True, exist_ok=True)
                volume = {
                    "accessModes": spec["accessModes"],
                    "capacity": spec["resources"]["requests"],
                    "storageClassName": spec.get("storageClassName", ""),
                    "hostPath": {"path": str(folder)},
                    "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
                }
                await self._api.call(
                    "POST", "persistentvolumes", {"metadata": {"name": name}, "spec": volume}
                )
