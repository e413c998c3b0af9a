"""The connection between a worker pod and its leader, and what they tell each other on it."""

import hmac
import socket
import struct
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple, TypeVar

from kvscope_runtime.contract.encoding import Document
from kvscope_runtime.contract.pod import Progress
from kvscope_runtime.gate.state import PodState

BEAT = 0.2
SILENCE = 60
"""Seconds after which the other pod counts as lost. Loading a model may hold Python's lock for many."""
_LONGEST = 8 << 20

D = TypeVar("D", bound=Document)


class Ports(NamedTuple):
    """Where vLLM's processes meet the leader's."""

    workers: int
    ranks: int


class Pulse(Document):
    """From a worker pod, in each beat."""

    pod: str
    rank: int
    adapters: dict[int, Progress] = {}
    """By the tickets of `Order.adapters`."""
    leaving: bool = False
    """It was told to stop, and stays until the leader has drained."""


class Order(Document):
    """The leader's answer."""

    ports: Ports | None = None
    """Set once every pod has joined."""
    adapters: dict[str, int] = {}
    """The revisions to hold, each with its ticket."""
    started: bool = False
    ready: bool = False


class Stranger(ConnectionError):
    """The other side is of another group or identity."""


class Line:
    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A `Connection` reads the descriptor itself, past Python's own timeouts.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENCE, 0))
        self._connection = Connection(connected.detach())

    def close(self) -> None:
        self._connection.close()

    def authenticate(self, pod: PodState, *, leader: str) -> None:
        """Each side proves that it has this CacheNamespace's bundle, this identity and this leader."""
        token = pod.enforced.bundle.control_token.encode()
        steps = (deliver_challenge, answer_challenge)
        # A key for each way, so that neither side's answer can be played back to it.
        for way, step in enumerate(steps if pod.name == leader else steps[::-1]):
            key = hmac.digest(token, f"group {way} {pod.identity} {leader}".encode(), "sha256")
            try:
                step(self._connection, key)
            except (AuthenticationError, AssertionError, EOFError) as error:
                raise Stranger from error

    def send(self, message: Document) -> None:
        self._connection.send_bytes(message.model_dump_json().encode())

    def receive(self, kind: type[D]) -> D:
        """Raises `BlockingIOError` after `SILENCE`, and another `OSError` if the other side has gone."""
        try:
            return kind.model_validate_json(self._connection.recv_bytes(_LONGEST))
        except (EOFError, ValueError) as error:
            raise ConnectionResetError from error
