"""The hooks under vLLM's serving code. Each finds its request's `Call` in the context, or fails closed."""

import contextvars
import functools
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any
from weakref import WeakValueDictionary

from vllm.exceptions import GracefulHTTPError
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.v1.engine import output_processor

from kvscope_runtime.gate.access import salts
from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.telemetry import explain
from kvscope_runtime.vllm_bridge.api_server import link
from kvscope_runtime.vllm_bridge.api_server.frontend import VllmEngine
from kvscope_runtime.vllm_bridge.compat import wire


def install(state: Any, engine: VllmEngine, pod: PodState) -> None:
    client = state.engine_client
    link.listen(client)
    stamp_requests(client, engine.loras)
    bind_models(state.openai_serving_models, engine.loras, pod)
    scope_media(client.renderer)
    if client.output_processor.tracing_enabled:
        annotate_spans(client.output_processor, pod)


def stamp_requests(client: Any, loras: Mapping[str, Any]) -> None:
    """Stamps each engine request as it is registered, whichever route or turn made it.

    That is the last point at which a refusal leaves nothing behind. Sending it checks once more.
    """
    register, submit = client.output_processor.add_request, client.engine_core.add_request_async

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
            call.ticket = link.Ticket(call.note)
        link.stamp(request, call.stamp, call.ticket)
        call.engine_requests.append(request.request_id)
        return register(request, *args, **kwargs)

    def check_and_submit(request: Any) -> Any:
        if wire.STAMP_HEADER not in (request.trace_headers or ()):
            raise _unisolated("it has no stamp")
        return submit(request)

    client.output_processor.add_request = stamp_and_register
    client.engine_core.add_request_async = check_and_submit


class _CallsAdapter(Mapping[str, Any]):
    """All that vLLM sees of the adapters: the revision that this call is bound to, under the name it used."""

    def __init__(self, loras: Mapping[str, Any]) -> None:
        self._loras = loras

    def __getitem__(self, name: str) -> Any:
        return self._visible()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._visible())

    def __len__(self) -> int:
        return len(self._visible())

    def _visible(self) -> dict[str, Any]:
        call = CURRENT.get()
        if call is None or call.stamp is None or not (call.model and call.adapter):
            return {}
        return {call.model: self._loras[call.stamp.adapter_revision]}


def bind_models(models: Any, loras: Mapping[str, Any], pod: PodState) -> None:
    """The gate has resolved the model's name, so names change live and no body has to be rewritten."""

    def is_base_model(model_name: str) -> bool:
        call = CURRENT.get()
        return call is not None and call.adapter is None and call.model == model_name

    def model_name(lora_request: Any = None) -> str:
        call = CURRENT.get()
        return call.model if call and call.model and call.adapter else pod.enforced.bundle.served_names[0]

    models.lora_requests = _CallsAdapter(loras)
    models.is_base_model = is_base_model
    models.model_name = model_name


def scope_media(renderer: Any) -> None:
    """Keys every media item by the call's salt.

    The processor's cache, the encoder's cache and the block hashes all take their keys from this one method.
    Unsalted, a client's `uuid` would select another's image, and a content hash would tell by timing who else
    had sent it.
    """
    get_mm_hashes = ProcessorInputs.get_mm_hashes

    @functools.wraps(get_mm_hashes)
    def scoped_hashes(inputs: Any, *args: Any, **kwargs: Any) -> dict[str, list[str]]:
        call = CURRENT.get() or Call()  # vLLM's own warm-up has no call, and shares with nobody.
        salt = call.stamp.salt if call.stamp else salts.random_salt()
        call.media_scoped = True
        scoped = {}
        for modality, hashes in get_mm_hashes(inputs, *args, **kwargs).items():
            uuids = (inputs.mm_uuid_items or {}).get(modality) or [None] * len(hashes)
            # Members of a group share content, but one's name for an image means nothing to another.
            scoped[modality] = [
                salts.derive(salt, modality, item, None if uuid is None else call.caller)
                for item, uuid in zip(hashes, uuids, strict=True)
            ]
        return scoped

    ProcessorInputs.get_mm_hashes = scoped_hashes
    for executor in (renderer._executor, renderer._mm_executor):
        _carry_context(executor)


def annotate_spans(processor: Any, pod: PodState) -> None:
    """Adds the record's fields to the span that vLLM makes when an engine request ends."""
    calls: WeakValueDictionary[str, Call] = WeakValueDictionary()
    register, do_tracing = processor.add_request, processor.do_tracing
    instrument = output_processor.instrument_manual

    def remember_and_register(request: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := CURRENT.get()) is not None:
            calls[request.request_id] = call
        return register(request, *args, **kwargs)

    def trace_in_context(output: Any, *args: Any, **kwargs: Any) -> None:
        context = CURRENT.set(calls.pop(output.request_id, None))
        try:
            do_tracing(output, *args, **kwargs)
        finally:
            CURRENT.reset(context)

    def instrument_with_record(*args: Any, attributes: dict[str, Any], **kwargs: Any) -> Any:
        if (call := CURRENT.get()) is not None and call.caller is not None:
            attributes = {**attributes, **explain.span_attributes(call, pod)}
        return instrument(*args, attributes=attributes, **kwargs)

    processor.add_request = remember_and_register
    processor.do_tracing = trace_in_context
    output_processor.instrument_manual = instrument_with_record


def _carry_context(executor: Any) -> None:
    submit = executor.submit
    executor.submit = lambda *args, **kwargs: submit(contextvars.copy_context().run, *args, **kwargs)


def _unisolated(why: str) -> Exception:
    message = f"kvscope cannot isolate this request, because {why}."
    error: Exception = GracefulHTTPError(message, HTTPStatus.INTERNAL_SERVER_ERROR)
    return error
