"""Stamps each engine request with the salt of the `Call` in the context, or fails closed."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError

from kvscope_runtime.gate.access.call import CURRENT
from kvscope_runtime.vllm_bridge.api_server import link
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.compat.hooks import STAMPS
from kvscope_runtime.vllm_bridge.compat.patches import Patches


def stamp_requests(client: Any, loras: Mapping[str, Any], patches: Patches) -> None:
    """Stamps each engine request as it is registered, whichever route or turn made it.

    That is the last point at which a refusal leaves nothing behind. Sending it checks once more.
    """

    def stamp_and_register(request: Any, *args: Any, **kwargs: Any) -> Any:
        call = CURRENT.get()
        if call is None or call.stamp is None:
            raise _unisolated("it did not pass the gate")
        if call.refusal is not None:
            raise GracefulHTTPError(call.refusal.message, HTTPStatus(call.refusal.status))
        if request.lora_request != loras.get(call.stamp.adapter_revision):
            raise _unisolated("it would not run on the adapter that it was salted for")
        if request.mm_features and not call.media_scoped:
            raise _unisolated("this model names its media in a way of its own")
        if not isinstance(call.ticket, link.Ticket):
            call.ticket = link.Ticket(call.note, call.note_overflow)
        width = 0 if call.engine_requests else call.width
        link.stamp(request, call.stamp, call.ticket, width=width, rank=call.rank or 0)
        call.engine_requests.append(request.request_id)
        return register(request, *args, **kwargs)

    def check_and_submit(request: Any) -> Any:
        if wire.STAMP_HEADER not in (request.trace_headers or ()):
            raise _unisolated("it has no stamp")
        return submit(request)

    patches.fits(STAMPS)
    register = patches.wrap(STAMPS, client.output_processor, "add_request", stamp_and_register)
    submit = patches.wrap(STAMPS, client.engine_core, "add_request_async", check_and_submit)


def _unisolated(why: str) -> Exception:
    message = f"kvscope cannot isolate this request, because {why}."
    error: Exception = GracefulHTTPError(message, HTTPStatus.INTERNAL_SERVER_ERROR)
    return error
