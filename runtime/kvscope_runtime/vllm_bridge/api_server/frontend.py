"""The gate's `Engine`, on vLLM's `AsyncLLM` and the state of its app."""

import asyncio
import itertools
import json
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, cast

import torch
from prometheus_client import REGISTRY, Gauge
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest

from kvscope_runtime.contract.engine import CachePolicy, CacheStats, Stamp
from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.sync.adapter_numbers import check_numbers
from kvscope_runtime.gate.sync.adapter_reach import REHEARSALS, check_reach
from kvscope_runtime.gate.sync.adapter_shapes import check_pairs
from kvscope_runtime.gate.sync.engine import Computed, EngineError
from kvscope_runtime.gate.sync.rank_stats import merged
from kvscope_runtime.vllm_bridge.api_server import link, tensors
from kvscope_runtime.vllm_bridge.compat import wire


class VllmEngine:
    def __init__(self, state: Any) -> None:
        self._state = state
        self._client = state.engine_client
        config = self._config = self._client.vllm_config
        self.ranks: int = config.parallel_config.data_parallel_size
        self.max_model_len: int = config.model_config.max_model_len
        self.generates: bool = config.model_config.runner_type == "generate"
        self.caches_prefixes: bool = config.cache_config.enable_prefix_caching
        self.loras: dict[str, Any] = {}
        """`LoRARequest`s by content digest."""
        self._lora_ids = itertools.count(1)
        self._aborts: set[asyncio.Task[None]] = set()

    async def configure(self, policy: CachePolicy) -> None:
        await link.control(self._client, wire.CONFIGURE, wire.encode_policy(policy))

    async def stats(self) -> CacheStats:
        return merged([*map(wire.CACHE_STATS.validate_json, await link.control(self._client, wire.STATS))])

    async def erase(self) -> set[str]:
        return {name for left in await link.control(self._client, wire.ERASE) for name in json.loads(left)}

    async def settle(self) -> None:
        await link.on_workers(self._client, "kvscope_settle")

    async def load_adapter(self, digest: str, folder: Path) -> None:
        if self._config.lora_config is None:
            raise EngineError("The engine takes no adapters. Set engine.maxLoras in the CacheNamespace.")
        await self._check_adapter(folder)
        # vLLM's block hashes cover the name and the path, so both are the content's.
        lora = LoRARequest(lora_name=digest, lora_int_id=next(self._lora_ids), lora_path=str(folder))
        try:
            await self._client.add_lora(lora)
        except Exception as error:  # The engine core reports every failure as a plain Exception.
            await self._client.remove_lora(lora.lora_int_id)
            raise EngineError(f"vLLM cannot load it: {error}") from error
        self.loras[digest] = lora

    async def unload_adapter(self, digest: str) -> None:
        await self._client.remove_lora(self.loras.pop(digest).lora_int_id)
        # vLLM keeps a series for each combination of adapters that ever ran, and sets the current one anew.
        if gauge := REGISTRY._names_to_collectors.get("vllm:lora_requests_info"):
            cast(Gauge, gauge).clear()

    async def render(self, opening: dict[str, Any], *, user: str) -> Sequence[int]:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        chat = opening | {"messages": [*opening["messages"], {"role": "user", "content": user}]}
        if "tools" in chat:
            chat["tool_choice"] = "auto" if self._state.args.enable_auto_tool_choice else "none"
        try:
            rendered = await self._state.online_renderer.render_chat(ChatCompletionRequest(**chat))
        except Exception as error:  # A template may raise anything, and its message may quote the text.
            raise EngineError(
                f"It cannot be rendered ({type(error).__name__}). Check that it fits engine.maxModelLen, "
                "that its tools are in OpenAI's format, and that the chat template takes a system message "
                "and any reasoningEffort or chatTemplateKwargs that are set."
            ) from None
        if not isinstance(rendered, tuple):
            raise EngineError(f"It cannot be rendered: {rendered.error.message}")
        tokens: Sequence[int] = rendered[1][0]["prompt_token_ids"]
        return tokens

    async def compute(self, tokens: Sequence[int], stamp: Stamp | None, *, rank: int) -> Computed:
        call = Call(stamp=stamp, rank=rank)
        if self.generates:
            run, parameters = self._client.generate, SamplingParams(max_tokens=1, detokenize=False)
        else:
            run, parameters = self._client.encode, PoolingParams(task=await self._pooling_task())
        try:
            lora = self.loras[stamp.adapter_revision] if stamp and stamp.adapter_revision else None
        except KeyError:
            raise EngineError("Its adapter was unloaded.") from None
        context = CURRENT.set(call)
        try:
            prompt = tokens_input(list(tokens))
            outputs = [each async for each in run(prompt, parameters, call.engine_id, lora_request=lora)]
        except (GracefulHTTPError, VLLMClientError) as error:
            raise EngineError(str(error)) from error
        finally:
            CURRENT.reset(context)
        return Computed(outputs[-1].num_cached_tokens or 0, explained=bool(call.outcomes))

    def cut(self, call: Call, refusal: Refusal) -> None:
        processor = self._client.output_processor
        aborted = []
        for request_id in call.engine_requests:
            if (state := processor.request_states.get(request_id)) is not None:
                whole = state.parent_req.request_id if state.parent_req else request_id
                aborted += processor.abort_requests([whole], internal=True)
                state.queue.put(GracefulHTTPError(refusal.message, HTTPStatus(refusal.status)))
        task = asyncio.create_task(self._client.engine_core.abort_requests_async(aborted))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    async def _pooling_task(self) -> str:
        tasks: Sequence[str] = await self._client.get_supported_tasks()
        return next((task for task in ("embed", "classify") if task in tasks), tasks[0])

    async def _check_adapter(self, folder: Path) -> None:
        own = folder.expanduser()
        weights, lora = own / "adapter_model.safetensors", self._config.lora_config
        check_pairs(await asyncio.to_thread(tensors.shapes, weights), max_rank=lora.max_lora_rank)
        peaks = await asyncio.to_thread(tensors.peaks, weights)
        dtype = getattr(torch, str(lora.lora_dtype).removeprefix("torch."))
        check_numbers(peaks, (own / "adapter_config.json").read_bytes(), largest=torch.finfo(dtype).max)

        tokens = len(self._client.tokenizer or ())
        answers = await link.on_workers(self._client, "kvscope_rehearse", str(folder), tokens)
        repeats_base = partial(tensors.repeats_base, weights, base=Path(self._config.model_config.model))
        await asyncio.to_thread(
            lambda: check_reach(peaks, [*map(REHEARSALS.validate_json, answers)], repeats_base=repeats_base)
        )
