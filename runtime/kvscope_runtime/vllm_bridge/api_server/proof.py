"""The self-test's `HookProof`: has vLLM pass through every hook, and asks each process which fired."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kvscope_runtime.contract.engine import SELF_TEST, MissingHook, Stamp
from kvscope_runtime.gate.access import routes
from kvscope_runtime.gate.access.asgi import App, Message
from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.gate.access.salts import random_salt
from kvscope_runtime.vllm_bridge.api_server import link
from kvscope_runtime.vllm_bridge.compat import hooks, wire
from kvscope_runtime.vllm_bridge.compat.patches import Patches

_PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"


def takes_media(client: Any) -> bool:
    return bool(client.model_config.supports_multimodal_inputs)


class VllmProof:
    def __init__(self, app: Any, patches: Patches, *, behind_gate: App, model: str) -> None:
        self._app = app
        self._client = app.state.engine_client
        self._patches = patches
        self._behind_gate = behind_gate
        self._model = model

    async def missing_hooks(self, *, hit: bool, explained: bool) -> list[MissingHook]:
        occasions = [*await self._call_routes(), *(["hit"] if hit else [])]
        if takes_media(self._client) and self._patches.fits(hooks.MEDIA) and await self._process_media():
            occasions.append("media")
        if takes_media(self._client) and self._patches.fits(hooks.DECODING):
            from vllm.multimodal.media import MediaConnector

            await MediaConnector().fetch_image_async(_PIXEL)
            occasions.append("image")
        await link.on_ranks(self._client, "abort_requests", [SELF_TEST])
        await self._client.reset_prefix_cache()
        in_cores = await link.control(self._client, wire.MISSING_HOOKS, json.dumps(occasions).encode())
        missing = [hook for answer in in_cores for hook in wire.HOOKS.validate_json(answer)]
        if not explained and not any(hook.name == hooks.FINDINGS.name for hook in missing):
            self._patches.give_up(hooks.OUTCOMES, "no outcome came back from the scheduler")
        for answer in await link.on_workers(self._client, "kvscope_missing_hooks"):
            missing += wire.HOOKS.validate_json(answer)
        if self._client.vllm_config.lora_config:  # Then isolation needs it: an adapter may leave NaNs behind.
            missing = [replace(h, features=()) if h.name == hooks.ZEROING.name else h for h in missing]
        return [*self._patches.missing(occasions), *missing]

    async def start_over(self, without: Sequence[MissingHook]) -> None:
        await link.control(self._client, wire.START_OVER, wire.HOOKS.dump_json(list(without)))

    async def _call_routes(self) -> list[hooks.Occasion]:
        """The self-test has no credential, so all but the first go in behind the gate."""
        occasions: list[hooks.Occasion] = []
        await self._send(self._app, "GET", routes.HEALTH, {})
        post = partial(self._send, self._behind_gate, "POST")
        await post("/tokenize", {"model": SELF_TEST, "prompt": "a"})
        if await post("/tokenize", {"model": self._model, "prompt": "a"}) == 200:
            occasions.append("tokenizer")
        if await post("/v1/completions", {"model": self._model, "prompt": [1], "max_tokens": 1}) == 200:
            occasions.append("completion")
        return occasions

    async def _process_media(self) -> bool:
        """One item of vLLM's own making, on the renderer's thread and past its cache."""
        renderer = self._client.renderer
        processor = renderer.get_mm_processor()
        allowed = [modality for modality, most in processor.info.allowed_mm_limits.items() if most]
        if not allowed:
            return False
        counts = {"image" if "image" in allowed else allowed[0]: 1}
        config = self._client.vllm_config.scheduler_config
        with self._as_call() as call:
            process = partial(processor.get_dummy_mm_inputs, counts, scheduler_config=config)
            await asyncio.get_running_loop().run_in_executor(renderer._mm_executor, process)
        if not call.media_scoped:
            self._patches.give_up(hooks.MEDIA, "this model names its media in a way of its own")
        return True

    async def _send(self, app: App, method: str, path: str, body: object) -> int:
        unread: list[Message] = [{"type": "http.request", "body": json.dumps(body).encode()}]
        sent: list[Message] = []

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Message) -> None:
            sent.append(message)

        connection = {"type": "http", "http_version": "1.1", "method": method, "path": path, "app": self._app}
        headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
        with self._as_call(), suppress(Exception):  # Starlette answers 500, and then raises.
            await app(connection | {"headers": headers, "query_string": b""}, receive, send)
        return int(sent[0]["status"]) if sent else 500

    @contextmanager
    def _as_call(self) -> Iterator[Call]:
        call = Call(model=self._model, stamp=Stamp(random_salt(), SELF_TEST, generation="", caller=""))
        context = CURRENT.set(call)
        try:
            yield call
        finally:
            CURRENT.reset(context)
