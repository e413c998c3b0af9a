"""Carries the `Call` onto the threads of vLLM's renderer, and keys the media that they process by it."""

import contextvars
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError

from kvscope_runtime.gate.access import salts
from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.vllm_bridge.compat.hooks import MEDIA, NO_MEDIA, THREADS, Hook
from kvscope_runtime.vllm_bridge.compat.patches import Patches


def carry_calls(renderer: Any, patches: Patches) -> None:
    patches.fits(THREADS)
    _carry_context(THREADS, renderer._executor, patches)


def scope_media(renderer: Any, patches: Patches) -> None:
    """Keys every media item by the call's salt.

    The processor's cache, the encoder's cache and the block hashes all take their keys from this one method.
    Unsalted, a client's `uuid` would select another's image, and a content hash would tell by timing who else
    had sent it.
    """
    if not patches.fits(MEDIA):
        return
    from vllm.multimodal.processing.inputs import ProcessorInputs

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

    get_mm_hashes = patches.wrap(MEDIA, ProcessorInputs, "get_mm_hashes", scoped_hashes)
    _carry_context(MEDIA, renderer._mm_executor, patches)


def refuse_media(renderer: Any, patches: Patches) -> None:
    """The stamp would refuse it too, but only after the processor's cache had shown who else sent it."""

    def refuse(*_: Any, **__: Any) -> None:
        message = "kvscope cannot keep this model's media apart, so it takes text only. See its status."
        raise GracefulHTTPError(message, HTTPStatus.BAD_REQUEST)

    patches.wrap(NO_MEDIA, renderer.get_mm_processor(), "apply", refuse)


def _carry_context(hook: Hook, executor: Any, patches: Patches) -> None:
    def submit_in_context(*args: Any, **kwargs: Any) -> Any:
        return submit(contextvars.copy_context().run, *args, **kwargs)

    submit = patches.wrap(hook, executor, "submit", submit_in_context)
