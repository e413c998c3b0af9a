"""The side of the pod that runs the API server and the scheduler."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable

from kvscope_runtime.contract.pod import GROUP_PORT, WITHDRAW_SECONDS
from kvscope_runtime.gate.group import breakup
from kvscope_runtime.gate.group.line import Line, Order, Ports, Pulse, Stranger
from kvscope_runtime.gate.lifecycle import life
from kvscope_runtime.gate.state import PodState

logger = logging.getLogger(__name__)


class GroupLeader:
    def __init__(
        self, pod: PodState, *, nodes: int, lost: Callable[[str, OSError], object] = breakup.end_with
    ) -> None:
        self._pod = pod
        self._nodes = nodes
        self._lost = lost
        self._lines: dict[int, tuple[Line, str]] = {}
        self._changed = threading.Condition()
        self._ports: Ports | None = None

    def gather(self, host: str) -> Ports:
        """Waits for every worker pod."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, GROUP_PORT), family=family, dualstack_ipv6=host == "::")
        threading.Thread(target=self._accept, args=(listener,), name="kvscope-group", daemon=True).start()
        logger.info("Waiting for %d worker pod(s) to verify their files", self._nodes - 1)
        with self._changed:
            self._changed.wait_for(lambda: len(self._lines) == self._nodes - 1)
            # Not fixed ones: a sidecar may have those, or the last run's connections may still hold them.
            with contextlib.ExitStack() as held:
                free = [held.enter_context(socket.create_server(("", 0), family=family)) for _ in range(2)]
                self._ports = Ports(*(each.getsockname()[1] for each in free))
            return self._ports

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError):
                line = Line(listener.accept()[0])
                threading.Thread(target=self._talk, args=(line,), name="kvscope-group", daemon=True).start()

    def _talk(self, line: Line) -> None:
        with contextlib.closing(line):
            try:
                line.authenticate(self._pod, leader=self._pod.name)
                pulse = line.receive(Pulse)
                self._admit(line, pulse)
            except OSError:
                return
            try:
                while True:
                    self._hear(line, pulse)
                    line.send(self._order())
                    pulse = line.receive(Pulse)
            except OSError as error:
                self._drop(line, pulse.rank, error)

    def _admit(self, line: Line, pulse: Pulse) -> None:
        if pulse.rank not in range(1, self._nodes):
            raise Stranger
        with self._changed:
            if pulse.rank in self._lines:  # Its successor is the first to tell that a pod has gone.
                self._drop(self._lines[pulse.rank][0], pulse.rank, ConnectionResetError())
            if self._ports is not None:
                raise Stranger
            self._lines[pulse.rank] = (line, pulse.pod)
            self._hear(line, pulse)
            self._changed.notify_all()
        logger.info("Pod %s has joined", pulse.pod)

    def _drop(self, line: Line, rank: int, error: OSError) -> None:
        with self._changed:
            if not self._is_member(line, rank):
                return
            _, name = self._lines.pop(rank)
            self._pod.group.workers = {n: held for n, held in self._pod.group.workers.items() if n != name}
            if self._ports is not None:
                self._lost(name, error)

    def _is_member(self, line: Line, rank: int) -> bool:
        return rank in self._lines and self._lines[rank][0] is line

    def _hear(self, line: Line, pulse: Pulse) -> None:
        pod = self._pod
        with self._changed:
            if not self._is_member(line, pulse.rank):
                raise Stranger
            pod.group.workers = {**pod.group.workers, pulse.pod: pulse.adapters}
            if pulse.leaving and not pod.life.withdrawn:
                logger.info("Pod %s is stopping, so the group leaves the Service and drains", pulse.pod)
                life.withdraw(pod)
                timer = threading.Timer(WITHDRAW_SECONDS, os.kill, (os.getpid(), signal.SIGTERM))
                timer.daemon = True
                timer.start()

    def _order(self) -> Order:
        pod = self._pod
        return Order(
            ports=self._ports,
            adapters=pod.adapters.tickets,
            started=pod.life.started,
            ready=pod.is_ready(),
        )
