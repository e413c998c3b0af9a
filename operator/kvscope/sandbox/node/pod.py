"""One pod, from its volumes to its deletion."""

import asyncio
import contextlib
import logging
import shutil
from pathlib import Path

from kvscope.sandbox.kubectl import Object
from kvscope.sandbox.node.api import Api, now, path_of
from kvscope.sandbox.node.container import Container, Surroundings
from kvscope.sandbox.node.references import CannotStart, read_variables
from kvscope.sandbox.node.volumes import Volumes

log = logging.getLogger(__name__)

# As with the kubelet, a changed Secret waits for this or for a change to the pod's annotations.
_VOLUME_SYNC_SECONDS = 60


class LocalPod:
    def __init__(self, api: Api, manifest: Object, *, address: str, nameserver: str, state: Path) -> None:
        self.manifest = manifest
        self.address = address
        self._api = api
        self._start_time = now()
        self._changed = asyncio.Event()
        self._annotated = asyncio.Event()
        self._deleted = asyncio.Event()
        self._ended = False
        self._conditions: dict[str, Object] = {}
        self._reported: Object = {}

        metadata, spec = manifest["metadata"], manifest["spec"]
        self._folder: Path = state / "pods" / metadata["uid"]
        self._volumes = Volumes(api, folder=self._folder / "volumes", claims=state / "claims")
        surroundings = Surroundings(
            state=state,
            folder=self._folder / "containers",
            logs=state
            / "logs"
            / "pods"
            / f"{metadata['namespace']}_{metadata['name']}_{metadata['uid'][:8]}",
            address=address,
            nameserver=nameserver,
            grace=spec["terminationGracePeriodSeconds"],
            volumes=self._volumes,
            read_variables=lambda c: read_variables(api, {**self.manifest, "status": self._status()}, c),
            changed=self._changed.set,
        )
        surroundings.logs.mkdir(parents=True)
        init_restart = "Never" if spec["restartPolicy"] == "Never" else "OnFailure"
        self._init = [
            Container(c, surroundings, restart=c.get("restartPolicy", init_restart))
            for c in spec.get("initContainers", [])
        ]
        self._sidecars = [c for c in self._init if c.spec.get("restartPolicy") == "Always"]
        self._main = [Container(c, surroundings, restart=spec["restartPolicy"]) for c in spec["containers"]]
        self.containers = {container.name: container for container in self._init + self._main}

    @property
    def serving(self) -> bool:
        return self._ready() and not self._deleted.is_set()

    def update(self, manifest: Object, *, exists: bool) -> None:
        if manifest["metadata"].get("annotations") != self.manifest["metadata"].get("annotations"):
            self._annotated.set()
        self.manifest = manifest
        self._changed.set()
        if not exists or "deletionTimestamp" in manifest["metadata"]:
            self._deleted.set()

    async def run(self) -> None:
        """Returns when the pod has been deleted."""
        async with asyncio.TaskGroup() as group:
            reporting = group.create_task(self._keep_reporting())
            living = group.create_task(self._live())
            await self._deleted.wait()
            await self._stop()
            living.cancel()
            reporting.cancel()
        self._ended = True
        await self._report()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.manifest["metadata"]["uid"]}}
        await self._api.call("DELETE", path_of("pods", self.manifest), options)
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _live(self) -> None:
        await self._mount()
        async with asyncio.TaskGroup() as group:
            refreshing = group.create_task(self._refresh_volumes())
            for container in self._init:
                if container in self._sidecars:
                    group.create_task(container.run())
                    await container.started.wait()
                else:
                    await container.run()
                    if container.exit_code != 0:
                        break
            else:
                await asyncio.gather(*(container.run() for container in self._main))
            refreshing.cancel()
            if not self._deleted.is_set():
                await self._stop()
        self._ended = True
        self._changed.set()

    async def _stop(self) -> None:
        usual = self.manifest["spec"]["terminationGracePeriodSeconds"]
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.manifest["metadata"].get("deletionGracePeriodSeconds", usual)
        others = [container for container in self.containers.values() if container not in self._sidecars]
        for group in (others, self._sidecars):
            await asyncio.gather(*(container.stop(grace=deadline - clock()) for container in group))
        while any(container.running for container in self.containers.values()):
            await asyncio.sleep(0.02)

    async def _mount(self) -> None:
        while True:
            try:
                return await self._volumes.sync(self.manifest)
            except CannotStart as problem:
                for container in self.containers.values():
                    container.wait_for("ContainerCreating", str(problem))
                await asyncio.sleep(0.5)

    async def _refresh_volumes(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._annotated.wait(), _VOLUME_SYNC_SECONDS)
            self._annotated.clear()
            try:
                await self._volumes.sync(self.manifest)
            except CannotStart as problem:
                log.warning("%s keeps its old files: %s", self.manifest["metadata"]["name"], problem)

    async def _keep_reporting(self) -> None:
        while True:
            await self._report()
            await self._changed.wait()
            self._changed.clear()

    async def _report(self) -> None:
        status = self._status()
        if status != self._reported:
            change = {"metadata": {"uid": self.manifest["metadata"]["uid"]}, "status": status}
            if await self._api.call("PATCH", path_of("pods", self.manifest) + "/status", change):
                self._reported = status

    def _status(self) -> Object:
        initialized = all(c.started.is_set() if c in self._sidecars else c.exit_code == 0 for c in self._init)
        conditions = {
            "Initialized": initialized,
            "ContainersReady": self._all_ready(),
            "Ready": self._ready(),
        }
        for kind, holds in conditions.items():
            if self._conditions.get(kind, {}).get("status") != str(holds):
                self._conditions[kind] = {"type": kind, "status": str(holds), "lastTransitionTime": now()}
        return {
            "phase": self._phase(),
            "conditions": list(self._conditions.values()),
            "hostIP": "127.0.0.1",
            "podIP": self.address,
            "podIPs": [{"ip": self.address}],
            "startTime": self._start_time,
            "initContainerStatuses": [container.status() for container in self._init],
            "containerStatuses": [container.status() for container in self._main],
        }

    def _phase(self) -> str:
        if self._ended:
            return "Succeeded" if all(container.exit_code == 0 for container in self._main) else "Failed"
        return "Running" if any(container.log().exists() for container in self._main) else "Pending"

    def _all_ready(self) -> bool:
        return all(container.ready for container in self._main + self._sidecars)

    def _ready(self) -> bool:
        true = {c["type"] for c in self.manifest["status"].get("conditions", []) if c["status"] == "True"}
        gates = {gate["conditionType"] for gate in self.manifest["spec"].get("readinessGates", [])}
        return self._all_ready() and gates <= true
