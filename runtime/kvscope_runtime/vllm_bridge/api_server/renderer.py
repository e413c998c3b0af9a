"""Runs the work of vLLM's renderer on threads that scopes share fairly, and keys its media by the `Call`."""

from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError

from kvscope_runtime.gate.access import salts, sizes
from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.gate.http.lanes import Lanes
from kvscope_runtime.vllm_bridge.api_server.intake import refusing
from kvscope_runtime.vllm_bridge.compat.hooks import DECODING, MEDIA, NO_MEDIA, THREADS
from kvscope_runtime.vllm_bridge.compat.patches import Patches

MAX_PIXELS = 256 << 20


def share_threads(renderer: Any, patches: Patches) -> None:
    """Heavy calls get threads of their own, since a tokenizer cannot be interrupted."""
    model = renderer.model_config
    workers = model.renderer_num_workers
    light = heavy = Lanes(threads=workers, per_scope=workers)
    # A pooling model processes its media on these threads, and that cache has no lock.
    if not (model.runner_type == "pooling" and model.supports_multimodal_inputs):
        heavy = Lanes(threads=workers + 1, per_scope=workers)

    def submit(*args: Any, **kwargs: Any) -> Any:
        call = CURRENT.get()
        return (heavy if call and call.holding and call.holding.is_heavy else light).submit(*args, **kwargs)

    patches.fits(THREADS)
    patches.wrap(THREADS, renderer._executor, "submit", submit)


def bound_decoding(patches: Patches) -> None:
    """Counts an image's pixels before they are decoded: a file of some KB can hold hundreds of millions."""
    if not patches.fits(DECODING):
        return
    from vllm.multimodal.media import connector, image

    def open_counted(*args: Any, **kwargs: Any) -> Any:
        opened, call = open_image(*args, **kwargs), CURRENT.get()
        if call and call.holding:
            with refusing(call):
                if call.holding.take_pixels(opened.width * opened.height) > MAX_PIXELS:
                    raise sizes.too_large("pixels", MAX_PIXELS, "Send fewer or smaller images")
        return opened

    open_image = patches.wrap(DECODING, image, "open_image", open_counted)
    threads = connector.global_thread_pool._max_workers
    lanes = Lanes(threads=threads, per_scope=max(threads // 2, 1))
    patches.wrap(DECODING, connector.global_thread_pool, "submit", lanes.submit)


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
    patches.wrap(MEDIA, renderer._mm_executor, "submit", Lanes(threads=1, per_scope=1).submit)


def refuse_media(renderer: Any, patches: Patches) -> None:
    """The stamp would refuse it too, but only after the processor's cache had shown who else sent it."""

    def refuse(*_: Any, **__: Any) -> None:
        message = "kvscope cannot keep this model's media apart, so it takes text only. See its status."
        raise GracefulHTTPError(message, HTTPStatus.BAD_REQUEST)

    patches.wrap(NO_MEDIA, renderer.get_mm_processor(), "apply", refuse)
