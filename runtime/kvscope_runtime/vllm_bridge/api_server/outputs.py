"""Lets a call count its output tokens as vLLM's own usage does, also when its client leaves before the end.

Each engine request has a detokenizer that keeps its tokens, less those past a stop string. The call holds on
to it and counts at its end, so a token costs nothing extra.
"""

from typing import Any

from kvscope_runtime.gate.access.call import CURRENT
from kvscope_runtime.vllm_bridge.compat.hooks import OUTPUTS
from kvscope_runtime.vllm_bridge.compat.patches import Patches


def count_outputs(processor: Any, patches: Patches) -> None:
    def register_and_follow(request: Any, *args: Any, **kwargs: Any) -> Any:
        registered = register(request, *args, **kwargs)
        if (call := CURRENT.get()) is not None:
            try:
                detokenizer = processor.request_states[request.request_id].detokenizer
                call.outputs.append(int if detokenizer is None else detokenizer.num_output_tokens)
            except (AttributeError, KeyError) as error:
                patches.give_up(OUTPUTS, f"a request's tokens cannot be found: {error}")
        return registered

    if patches.fits(OUTPUTS):
        register = patches.wrap(OUTPUTS, processor, "add_request", register_and_follow)
