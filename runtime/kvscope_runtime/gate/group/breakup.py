"""Ends this pod's engine because another pod of the group has gone."""

import os
from typing import NoReturn

from kvscope_runtime.gate.group.line import SILENCE
from kvscope_runtime.gate.lifecycle import failures


def end_with(other: str, error: OSError) -> NoReturn:
    """At once, since vLLM may be waiting for that pod in a call that never returns.

    Only a pod with a fault of its own to tell exits with an error, so that the status names the cause.
    """
    cause = failures.known_cause()
    if isinstance(error, (BlockingIOError, TimeoutError)):
        cause = f"It has been silent for {SILENCE} s. Check its node, and the network between the two."
    words = f"The group restarts, since pod {other} has gone. {cause or ''}".strip()
    os.write(2, f"{words}\n".encode())
    os._exit(1 if cause else 0)
