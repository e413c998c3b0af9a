"""The side of a worker pod, which runs only vLLM's workers."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable

from kvscope_runtime.contract.pod import GROUP_PORT
from kvscope_runtime.gate.group import breakup
from kvscope_runtime.gate.group.holdings import Holdings
from kvscope_runtime.gate.group.line import BEAT, Line, Order, Ports, Pulse, Stranger
from kvscope_runtime.gate.lifecycle import life, startup
from kvscope_runtime.gate.state import PodState

_CONNECT_SECONDS = 5
_RETRY = 0.5

logger = logging.getLogger(__name__)


class GroupMember:
    def __init__(
        self,
        pod: PodState,
        holdings: Holdings,
        *,
        leader: str,
        address: str,
        lost: Callable[[str, OSError], object] = breakup.end_with,
    ) -> None:
        self.rank = int(pod.name.rpartition("-")[2])
        """Its StatefulSet numbers the pods from 1."""
        self._pod = pod
        self._holdings = holdings
        self._leader = leader
        self._address = address
        self._lost = lost
        self._order = Order()

    def join(self) -> Ports:
        """Waits until the group is whole."""
        logger.info("Waiting for the leader, pod %s, and its other worker pods", self._leader)
        while True:
            try:
                line, ports = self._try_to_join()
                break
            except OSError as error:
                startup.note_problem(self._pod, self._problem(error))
                time.sleep(_RETRY)
        for work in (lambda: self._stay(line), self._hold):
            threading.Thread(target=work, name="kvscope-group", daemon=True).start()
        return ports

    def on_sigterm(self, *_: object) -> None:
        """The leader's open requests need this pod, so it goes when the leader has drained."""
        if not self._order.started:
            raise KeyboardInterrupt
        life.withdraw(self._pod)

    def _try_to_join(self) -> tuple[Line, Ports]:
        line = Line(socket.create_connection((self._address, GROUP_PORT), _CONNECT_SECONDS))
        with contextlib.ExitStack() as on_error:
            on_error.callback(line.close)
            line.authenticate(self._pod, leader=self._leader)
            startup.note_problem(self._pod, None)
            while (ports := self._beat(line).ports) is None:
                time.sleep(BEAT)
            on_error.pop_all()
        return line, ports

    def _problem(self, error: OSError) -> str | None:
        where = f"Its leader, pod {self._leader}, at port {GROUP_PORT}"
        if isinstance(error, Stranger):
            return f"{where} has another identity or bundle. If this lasts, delete the leader."
        if isinstance(error, ConnectionError):
            return None  # The leader is still verifying its own files, or restarting.
        return f"{where} cannot be reached. Check that nothing blocks traffic between the group's pods."

    def _beat(self, line: Line) -> Order:
        pod = self._pod
        held = self._holdings.progress
        line.send(Pulse(pod=pod.name, rank=self.rank, adapters=held, leaving=pod.life.withdrawn))
        self._order = line.receive(Order)
        life.follow_leader(pod, started=self._order.started, ready=self._order.ready)
        return self._order

    def _stay(self, line: Line) -> None:
        try:
            while True:
                time.sleep(BEAT)
                self._beat(line)
        except OSError as error:
            self._lost(self._leader, error)

    def _hold(self) -> None:
        """On a thread of its own, since hashing an adapter must not stop the beat."""
        while True:
            self._holdings.reconcile(self._order.adapters)
            time.sleep(BEAT)
