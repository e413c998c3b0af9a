"""Child processes that leave nothing behind, and waiting for them."""

import contextlib
import ctypes
import itertools
import os
import random
import signal
import socket
import ssl
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import httpx2

from kvscope.sandbox.errors import SandboxError

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
_PORTS = range(20000, 29000)
"""Below Linux's ephemeral ports, Kubernetes' node ports and PyTorch's own."""
_candidates = itertools.cycle(random.Random().sample(_PORTS, len(_PORTS)))


def die_with_parent(ending: int = signal.SIGKILL) -> None:
    """For `preexec_fn`. The kernel ties this to the thread that starts the child, so use a lasting one."""
    _prctl(_PR_SET_PDEATHSIG, int(ending))


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def free_port(address: str = "127.0.0.1") -> int:
    """Not one of the kernel's choice, which any connection could be given before the server has bound it."""
    for port in itertools.islice(_candidates, len(_PORTS)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((address, port))
            return port
    raise SandboxError(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free on {address}. Stop some servers.")


def tail(log: Path, *, lines: int = 30) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])


def answers(url: str, *, token: str = "none", verify: ssl.SSLContext | bool = False) -> bool:
    """Whether a server on this machine answers a GET with success."""
    try:
        reply = httpx2.get(url, headers={"Authorization": f"Bearer {token}"}, verify=verify, trust_env=False)
    except httpx2.TransportError:
        return False
    return reply.is_success


def wait_until(
    ready: Callable[[], object], *, process: "subprocess.Popen[bytes]", log: Path, timeout: float = 300
) -> None:
    """Polls `ready`, and fails with the end of the log as soon as the process exits."""
    deadline = time.monotonic() + timeout
    while not ready():
        exited = process.poll() is not None
        if exited or time.monotonic() > deadline:
            what = "exited" if exited else f"was not ready in {timeout:.0f} s"
            raise SandboxError(f"{log.stem} {what}. The end of {log}:\n{tail(log)}")
        time.sleep(0.1)


class Process:
    """A server in a process group of its own, with its output in `log`."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.log = log
        self._stopped = False
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self.popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=cwd,
                process_group=0,
                preexec_fn=die_with_parent,
            )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until(self, ready: Callable[[], object], *, timeout: float = 300) -> None:
        wait_until(ready, process=self.popen, log=self.log, timeout=timeout)

    def stop(self, *, grace: float = 0) -> None:
        """Kills the whole group, after SIGTERM and up to `grace` seconds if any are given."""
        if self._stopped:  # Its group's number may be another's by now.
            return
        self._stopped = True
        if grace:
            self.popen.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(grace)
        kill_group(self.popen.pid)
        self.popen.wait()
