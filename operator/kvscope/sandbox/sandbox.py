"""Starts and ends a sandbox.

Its folder holds `state/`, and `kubeconfig` and `bin/`, which link into it; anything else in it is left alone.
The supervisor leads a session to which every other process belongs, so `down` finds them all even when the
supervisor has been killed.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from kvscope.sandbox.control_plane import kubernetes_programs
from kvscope.sandbox.errors import SandboxError
from kvscope.sandbox.installs import cache_dir
from kvscope.sandbox.kubectl import Kubectl
from kvscope.sandbox.processes import die_with_parent, wait_until

_COMMANDS = ("bin/kvscope", "bin/kubectl-kvscope")
_OFFERED = ("kubeconfig", "bin/kubectl", *_COMMANDS)


def _points(link: Path, target: Path) -> bool:
    return link.is_symlink() and link.readlink() == target


class Sandbox:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or cache_dir() / "sandbox").resolve()
        self.state = self.folder / "state"
        self.logs = self.state / "logs"
        self.kubeconfig = self.folder / "kubeconfig"
        self.kubectl = Kubectl(self.state / "bin" / "kubectl", self.state / "kubeconfig")
        self._record = self.state / "supervisor.json"

    @property
    def operator_url(self) -> str:
        """Where the operator serves its metrics and probes."""
        return str(json.loads((self.state / "ready.json").read_text())["operator"])

    def claim(self, namespace: str, name: str) -> Path:
        """The folder behind a PersistentVolumeClaim."""
        return self.state / "claims" / namespace / name

    def up(self, *, outlive: bool = False, bare: bool = False) -> None:
        """Starts afresh and waits for the operator. The sandbox ends with this process unless `outlive`.

        A `bare` one has neither CRDs nor operator, so that the caller can install a release of its choice.
        """
        self.check_folder()
        kubernetes_programs()
        self._prepare_folder()
        log = self.logs / "sandbox.log"
        with log.open("wb") as output:
            supervisor = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "kvscope.sandbox.supervisor",
                    self.state,
                    *(["--bare"] if bare else []),
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.state,
                start_new_session=True,
                preexec_fn=None if outlive else lambda: die_with_parent(signal.SIGTERM),
            )
        try:
            self._record.write_text(json.dumps({"session": supervisor.pid}))
            wait_until((self.state / "ready.json").exists, process=supervisor, log=log)
        except BaseException:
            self.down()
            raise

    def down(self) -> bool:
        """Ends every process and deletes all state but the logs and claims. False if nothing was running."""
        found = self.processes()
        for ending in (signal.SIGTERM, signal.SIGKILL):
            deadline = time.monotonic() + 10
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(ending)
            while self.processes() and time.monotonic() < deadline:
                time.sleep(0.1)
        if self._record.exists():
            for name in ("pods", "etcd", "hub"):
                shutil.rmtree(self.state / name, ignore_errors=True)
        return bool(found)

    def processes(self) -> list[psutil.Process]:
        if not self._record.exists():
            return []
        session = json.loads(self._record.read_text())["session"]
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                # The folder too, since the session's number may be another's by now.
                if os.getsid(process.pid) == session and Path(process.cwd()).is_relative_to(self.state):
                    found.append(process)
        return found

    def check_folder(self) -> None:
        if self.processes():
            raise SandboxError(
                f"a sandbox is running in {self.folder}; run `kvscope sandbox down --dir {self.folder}`"
            )
        links = {self.folder / name: self.state / name for name in _OFFERED}
        foreign = [link for link in links if os.path.lexists(link) and not _points(link, links[link])]
        if self.state.exists() and not self._record.exists():
            foreign.append(self.state)
        if foreign:
            raise SandboxError(f"{foreign[0]} exists and is not a sandbox's; choose another --dir")

    def _prepare_folder(self) -> None:
        try:
            shutil.rmtree(self.state, ignore_errors=True)
            self.logs.mkdir(parents=True)
            self._record.write_text(json.dumps({"session": None}))
            (self.state / "bin").mkdir()
            for name in _COMMANDS:
                (self.state / name).write_text(
                    f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m kvscope "$@"\n'
                )
                (self.state / name).chmod(0o755)
            for name in _OFFERED:
                link = self.folder / name
                link.parent.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(self.state / name)
        except OSError as error:
            raise SandboxError(
                f"cannot write to {self.folder} ({error.strerror}); choose another --dir"
            ) from error
