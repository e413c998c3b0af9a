"""Adds the record's fields to the span that vLLM makes when an engine request ends."""

from typing import Any
from weakref import WeakValueDictionary

from vllm.v1.engine import output_processor

from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.telemetry import explain
from kvscope_runtime.vllm_bridge.compat.hooks import SPANS
from kvscope_runtime.vllm_bridge.compat.patches import Patches


def annotate_spans(processor: Any, pod: PodState, patches: Patches) -> None:
    calls: WeakValueDictionary[str, Call] = WeakValueDictionary()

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

    if patches.fits(SPANS):
        register = patches.wrap(SPANS, processor, "add_request", remember_and_register)
        do_tracing = patches.wrap(SPANS, processor, "do_tracing", trace_in_context)
        instrument = patches.wrap(SPANS, output_processor, "instrument_manual", instrument_with_record)
