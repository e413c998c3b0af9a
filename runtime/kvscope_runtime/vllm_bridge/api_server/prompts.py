"""Shows the gate each prompt's tokens, from which it makes the fingerprints in a record."""

from typing import Any

from kvscope_runtime.gate.access.call import CURRENT
from kvscope_runtime.gate.prompts.fingerprints import note_prompt
from kvscope_runtime.vllm_bridge.compat.hooks import PROMPTS
from kvscope_runtime.vllm_bridge.compat.patches import Patches


def fingerprint_prompts(processor: Any, patches: Patches) -> None:
    def register_and_note(request: Any, *args: Any, **kwargs: Any) -> Any:
        registered = register(request, *args, **kwargs)
        if (call := CURRENT.get()) is not None and call.policy and call.policy.bundle.fingerprint_tokens:
            try:
                media = [(each.mm_position.offset, each.identifier) for each in request.mm_features or ()]
            except AttributeError as error:
                patches.give_up(PROMPTS, f"a request's media cannot be found: {error}")
            else:
                note_prompt(call, request.external_req_id, request.prompt_token_ids or (), media)
        return registered

    if patches.fits(PROMPTS):
        register = patches.wrap(PROMPTS, processor, "add_request", register_and_note)
