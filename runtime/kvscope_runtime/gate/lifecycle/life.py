"""A pod's time in service, from the moment that its port is open until it has drained."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable

from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.http.middleware import SHUTTING_DOWN, Gate
from kvscope_runtime.gate.state import PodState

POLL = 0.05
QUIET = 0.5
"""A draining pod stops once it has had no open request for this many seconds."""

logger = logging.getLogger(__name__)


def follow_engine(pod: PodState, is_alive: Callable[[], bool]) -> None:
    pod.life.engine_alive = is_alive


def follow_leader(pod: PodState, *, started: bool, ready: bool) -> None:
    """A worker pod serves nobody itself, and is as Ready as its group."""
    pod.life.started, pod.life.leader_ready = started, ready


def withdraw(pod: PodState) -> None:
    pod.life.withdrawn = True


async def live_and_drain(pod: PodState, gate: Gate, *, drain_timeout: float) -> None:
    """Returns when the server may stop.

    vLLM's own drain stops its renderer first, which fails requests that are still on their way here.
    """
    told_to_stop, calls = asyncio.Event(), pod.traffic.calls
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_stop.set)
    pod.life.started = True
    logger.info("Serving")

    await told_to_stop.wait()
    busy = pod.life.draining_since = time.monotonic()
    deadline = busy + drain_timeout
    logger.info("Draining %d requests", len(calls))
    while time.monotonic() < min(deadline, busy + QUIET):
        await asyncio.sleep(POLL)
        busy = time.monotonic() if calls else busy
    for call in list(calls):
        gate.cut(call, Refusal(*SHUTTING_DOWN))
    await asyncio.sleep(POLL)
