"""One container: its process, its probes, its restarts and its status."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from kvscope.sandbox.kubectl import Object
from kvscope.sandbox.node.api import now
from kvscope.sandbox.node.images import image_variables
from kvscope.sandbox.node.probes import verdicts
from kvscope.sandbox.node.references import CannotStart, expand
from kvscope.sandbox.node.volumes import Mounts, Volumes
from kvscope.sandbox.processes import die_with_parent, kill_group, tail
from kvscope_runtime.contract.pod import ENV_LISTEN_ADDRESS

_LONGEST_BACKOFF = 60


@dataclass(frozen=True)
class Surroundings:
    """What a pod gives to each of its containers."""

    state: Path
    folder: Path
    logs: Path
    address: str
    nameserver: str
    grace: float
    volumes: Volumes
    read_variables: Callable[[Object], Awaitable[dict[str, str]]]
    changed: Callable[[], None]


class Container:
    def __init__(self, spec: Object, pod: Surroundings, *, restart: str) -> None:
        self.spec = spec
        self.name: str = spec["name"]
        self.restarts = 0
        self.ready = False
        self.started = asyncio.Event()
        self.exit_code: int | None = None
        """Set when it has ended for good."""
        self._pod = pod
        self._restart = restart
        self._state: Object = {"waiting": {"reason": "PodInitializing"}}
        self._last_state: Object = {}
        self._process: asyncio.subprocess.Process | None = None
        self._stopping = asyncio.Event()

    @property
    def running(self) -> bool:
        return "running" in self._state

    def log(self, *, previous: bool = False) -> Path:
        attempt = self.restarts - (previous and self.running)
        return self._pod.logs / f"{self.name}.{attempt}.log"

    def status(self) -> Object:
        return {
            "name": self.name,
            "image": self.spec["image"],
            "imageID": "",
            "ready": self.ready,
            "started": self.running and self.started.is_set(),
            "restartCount": self.restarts,
            "state": self._state,
            "lastState": self._last_state,
        }

    def wait_for(self, reason: str, message: str) -> None:
        self._enter({"waiting": {"reason": reason, "message": message}})

    async def run(self) -> None:
        """Returns when the restart policy, or `stop`, says that the container is done."""
        backoff = 1
        while not self._stopping.is_set():
            began = time.monotonic()
            try:
                ending = await self._run_once()
            except CannotStart as problem:
                self.wait_for("CreateContainerConfigError", str(problem))
                await self._pause(2)
                continue
            again = self._restart == "Always" or (self._restart == "OnFailure" and ending["exitCode"] != 0)
            if self._stopping.is_set() or not again:
                self.exit_code = ending["exitCode"]
                self._enter({"terminated": ending})
                return
            backoff = 1 if time.monotonic() - began > 600 else min(backoff * 2, _LONGEST_BACKOFF)
            self._last_state = {"terminated": ending}
            self.wait_for("CrashLoopBackOff", f"back-off {backoff}s restarting failed container={self.name}")
            await self._pause(backoff)

    async def stop(self, *, grace: float) -> None:
        self._stopping.set()
        await self._terminate(grace)

    async def _terminate(self, grace: float) -> None:
        process = self._process
        if process is None:
            return
        pre_stop = self.spec.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
        with contextlib.suppress(TimeoutError, ProcessLookupError):
            async with asyncio.timeout(grace):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), pre_stop)
                process.terminate()
                await process.wait()
        kill_group(process.pid)

    async def _run_once(self) -> Object:
        mounts = Mounts(self._pod.folder / self.name, self.spec, self._pod.volumes)
        command, variables = await self._invocation(mounts)
        self.restarts += bool(self._last_state)
        with self.log().open("ab") as output:
            self._process = process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=variables,
                cwd=mounts.root,
                process_group=0,
                preexec_fn=die_with_parent,
            )
        started_at = now()
        self.started.clear()
        self._enter({"running": {"startedAt": started_at}})
        probing = asyncio.create_task(self._probe())
        try:
            if self._stopping.is_set():
                kill_group(process.pid)
            code = await process.wait()
        finally:
            probing.cancel()
            kill_group(process.pid)
            self._process, self.ready = None, False
        message = mounts.termination_log.read_text(errors="replace")[-4096:]
        if code and not message and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            message = tail(self.log(), lines=80)[-2048:]
        return {
            "exitCode": code if code >= 0 else 128 - code,
            "reason": "Error" if code else "Completed",
            "message": message,
            "startedAt": started_at,
            "finishedAt": now(),
        }

    async def _invocation(self, mounts: Mounts) -> tuple[list[str], dict[str, str]]:
        if "command" not in self.spec:
            raise CannotStart("the sandbox pulls no images, so a container needs a command")
        declared = await self._pod.read_variables(self.spec)
        words = self.spec["command"] + self.spec.get("args", [])
        command = [mounts.translate(expand(word, declared)) for word in words]
        temporary = mounts.local("/tmp")
        temporary.mkdir(exist_ok=True)
        variables = {
            **await asyncio.to_thread(image_variables, self._pod.state, self.spec["image"], command),
            "HOME": str(temporary),
            "TMPDIR": str(temporary),
            **{name: mounts.translate(value) for name, value in declared.items()},
            ENV_LISTEN_ADDRESS: self._pod.address,
            "KVSCOPE_NAMESERVER": self._pod.nameserver,
        }
        if not shutil.which(command[0], path=variables["PATH"]):
            raise CannotStart(f"the sandbox has no program {command[0]}")
        return command, variables

    async def _probe(self) -> None:
        if await self._until("startupProbe", (True, False)) is False:
            await self._terminate(self._pod.grace)
            return
        self.started.set()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_readiness())
            if await self._until("livenessProbe", (False,)) is False:
                await self._terminate(self._pod.grace)

    async def _until(self, probe: str, wanted: tuple[bool, ...]) -> bool | None:
        """The probe's first verdict among those wanted. None if there is no probe, or the pod is ending."""
        if probe in self.spec:
            async for verdict in verdicts(self.spec[probe], container=self.spec, address=self._pod.address):
                if self._stopping.is_set():
                    break
                if verdict in wanted:
                    return verdict
        return None

    async def _follow_readiness(self) -> None:
        probe = self.spec.get("readinessProbe")
        self.ready = probe is None
        self._pod.changed()
        if probe:
            async for verdict in verdicts(probe, container=self.spec, address=self._pod.address):
                self.ready = verdict
                self._pod.changed()

    def _enter(self, state: Object) -> None:
        self._state = state
        self._pod.changed()

    async def _pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), seconds)
