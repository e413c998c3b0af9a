"""The API server's end of the wire to the scheduler; `wire` gives the format.

Start vLLM with `SCHEDULER_CLS`, call `listen` once, and `stamp` each engine request.
vLLM's objects are only handled here, so this module imports without it.
"""

import itertools
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from weakref import WeakValueDictionary

from kvscope_runtime.contract.engine import Outcome, Stamp
from kvscope_runtime.gate.access.call import OVERFLOWED, refusal_for
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.compat.hooks import OUTCOMES
from kvscope_runtime.vllm_bridge.compat.patches import Patches

SCHEDULER_CLS = "kvscope_runtime.vllm_bridge.engine_core.scheduler.ScopedScheduler"

logger = logging.getLogger(__name__)

_numbers = itertools.count(1)
_tickets: "WeakValueDictionary[int, Ticket]" = WeakValueDictionary()


class Ticket:
    """Receives the outcomes of one HTTP request's engine requests, for as long as its maker holds it."""

    __slots__ = ("__weakref__", "number", "on_outcome", "on_overflow")

    def __init__(
        self, on_outcome: Callable[[Outcome], None], on_overflow: Callable[[], None] = lambda: None
    ) -> None:
        self.number = next(_numbers)
        self.on_outcome = on_outcome
        self.on_overflow = on_overflow
        _tickets[self.number] = self


def stamp(request: Any, stamp: Stamp, ticket: Ticket, *, width: int, rank: int) -> None:
    """Marks the `EngineCoreRequest` that `process_inputs` returned. `width` is as for a `Visit`."""
    request.data_parallel_rank = rank
    request.cache_salt, header = wire.encode_stamp(stamp, ticket.number, width)
    request.trace_headers = {**(request.trace_headers or {}), wire.STAMP_HEADER: header}
    if getattr(request, "block_hashes", None) is not None:
        request.block_hashes = None  # They were computed without this salt.


def listen(engine_client: Any, patches: Patches) -> None:
    """Delivers each outcome to its ticket before the serving code sees the output that carried it."""
    chosen = engine_client.vllm_config.scheduler_config.scheduler_cls
    if chosen != SCHEDULER_CLS:
        raise RuntimeError(
            f"vLLM chose the scheduler {chosen or 'of its own'} for this model or platform, "
            "so kvscope cannot enforce ownership and budgets. Serve this model without kvscope."
        )
    processor = engine_client.output_processor

    def deliver_and_process(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        siblings: list[str] = []
        for output in outputs:
            if output.trace_headers and (header := output.trace_headers.get(wire.OUTCOME_HEADER)):
                outcome, number = wire.decode_outcome(header)
                _deliver(outcome, number)
                if outcome.refused:
                    siblings += _refuse(processor, output.request_id, refusal_for(outcome.refused))
            elif output.trace_headers and (header := output.trace_headers.get(wire.OVERFLOW_HEADER)):
                if (ticket := _tickets.get(int(header))) is not None:
                    ticket.on_overflow()
                siblings += _refuse(processor, output.request_id, Refusal(*OVERFLOWED))
        processed = process_outputs(outputs, *args, **kwargs)
        processed.reqs_to_abort.extend(siblings)
        return processed

    if patches.fits(OUTCOMES):
        process_outputs = patches.wrap(OUTCOMES, processor, "process_outputs", deliver_and_process)


async def control(engine_client: Any, name: str, data: bytes = b"") -> list[bytes]:
    """Each rank's answer. It waits for the model's current step, so keep it out of probes."""
    return await on_ranks(engine_client, wire.CONTROL_METHOD, name, data)


async def on_workers(engine_client: Any, method: str, *args: object) -> list[Any]:
    """The answers of every rank's workers. vLLM's own `collective_rpc` returns only the first rank's."""
    ranks = await on_ranks(engine_client, "collective_rpc", method, None, args)
    return [answer for workers in ranks for answer in workers]


async def on_ranks(engine_client: Any, method: str, *args: object) -> list[Any]:
    """Calls a method of each rank's engine core."""
    answers: list[Any] = await engine_client.engine_core.call_utility_all_async(method, *args)
    return answers


def _deliver(outcome: Outcome, number: int) -> None:
    if (ticket := _tickets.get(number)) is not None:
        try:
            ticket.on_outcome(outcome)
        except Exception:
            # An exception in vLLM's output handler would end every request on the pod.
            logger.exception("An outcome could not be delivered")


def _refuse(processor: Any, request_id: str, refusal: Refusal) -> list[str]:
    """Makes `generate` or `encode` raise it, and returns the engine requests to abort with this one.

    With its state gone, vLLM skips the output and counts the request in none of its latency metrics.
    """
    from vllm.exceptions import GracefulHTTPError

    state = processor.request_states.get(request_id)
    if state is None:
        return []
    whole = state.parent_req.request_id if state.parent_req else request_id
    aborted: list[str] = processor.abort_requests([whole], internal=True)
    state.queue.put(GracefulHTTPError(refusal.message, HTTPStatus(refusal.status)))
    return aborted
