"""A prompt's way from the renderer to the engine: the limits that need its tokens, and its scope's turn."""

import asyncio
import json
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from vllm import SamplingParams, envs
from vllm.exceptions import GracefulHTTPError
from vllm.sampling_params import RequestOutputKind

from kvscope_runtime.gate.access import sizes
from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.access.shares import PLACES, Holding
from kvscope_runtime.gate.http.lanes import Lanes
from kvscope_runtime.vllm_bridge.compat.hooks import INTAKE
from kvscope_runtime.vllm_bridge.compat.patches import Patches

MAX_TOKENS = 4 << 20
"""Or four times the context, if that is more."""
MAX_LOGPROBS = 1 << 16
"""Half as many outside `/v1/completions`, where vLLM makes an object of each."""
MAX_GRAMMAR = 1 << 20
MAX_GRAMMARS = 16 << 20
MAX_CHECK_SECONDS = 30

# Native code cannot be interrupted, so a check that never ends must cost no thread but its own scope's.
_CONSTRAINTS = Lanes(threads=32, per_scope=1)
_CHECKED: ContextVar[object] = ContextVar("kvscope_checked_grammar", default=None)


@contextmanager
def refusing(call: Call) -> Iterator[None]:
    """Unwinds vLLM's serving code with an error that it knows. The gate then answers in its place."""
    try:
        yield
    except Refusal as refusal:
        call.refusal = call.refusal or refusal
        raise GracefulHTTPError(refusal.message, HTTPStatus.BAD_REQUEST) from None


def pace_prompts(client: Any, patches: Patches) -> None:
    model, inputs = client.model_config, client.input_processor

    async def add_in_turn(request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        call = CURRENT.get()
        if call is None or (holding := call.holding) is None:
            return await add(request_id, prompt, params, *args, **kwargs)
        holding.prepared()
        with refusing(call):
            places = _count(call, holding, prompt, params, model)
        if places == 1 and call.width == 1:
            return await add(request_id, prompt, params, *args, **kwargs)
        if isinstance(params, SamplingParams) and (params.structured_outputs or params.bad_words):
            with refusing(call):
                await _in_time(_CONSTRAINTS.submit(check_constraints, params))
            _CHECKED.set(params.structured_outputs)
        await holding.share.submitting.take(places)
        try:
            await asyncio.sleep(0)
            return await add(request_id, prompt, params, *args, **kwargs)
        finally:
            holding.share.submitting.give(places)

    def check_constraints(params: Any) -> None:
        """vLLM would do it on the event loop, where a schema of a few KB can take seconds."""
        if params.structured_outputs:
            sizes.check_repeats(_grammar_text(params))
            check_grammar(params, model, inputs.structured_outputs_config, inputs.tokenizer)
        if params.bad_words and inputs.tokenizer is not None:
            _check_bad_words(params.clone(), inputs.tokenizer)

    def check_grammar_once(params: Any, *args: Any, **kwargs: Any) -> None:
        if params.structured_outputs is not _CHECKED.get():
            check_grammar(params, *args, **kwargs)

    patches.fits(INTAKE)
    add = patches.wrap(INTAKE, client, "add_request", add_in_turn)
    check_grammar = patches.wrap(INTAKE, SamplingParams, "_validate_structured_outputs", check_grammar_once)


def _count(call: Call, holding: Holding, prompt: Any, params: Any, model: Any) -> int:
    """Holds the prompt against the limits, and returns the places that its turn takes."""
    tokens = len(prompt.get("decoder_prompt", prompt).get("prompt_token_ids") or ())
    choices, limit = getattr(params, "n", 1), max(MAX_TOKENS, 4 * model.max_model_len)
    places = 1 + tokens * choices // 16_384 + choices // 8
    # Later ones, such as the next step of a beam search, take the place of one that has ended.
    if holding.tally["requests"] < call.width:
        holding.tally["requests"] += choices
        if holding.held.get("prompt tokens", 0) + tokens * choices > limit:
            raise sizes.too_large("prompt tokens times choices", limit, "Split it into several")
        holding.take("prompt tokens", tokens * choices)
        if isinstance(params, SamplingParams):
            if params.num_logprobs is not None or params.prompt_logprobs is not None:
                _count_logprobs(call, holding.tally, params, model, tokens=tokens)
            if params.structured_outputs:
                _count_grammar(holding.tally, params)
                places += 1
            places += len(params.bad_words or ())
    return min(places, PLACES)


def _count_logprobs(call: Call, tally: dict[str, int], params: Any, model: Any, *, tokens: int) -> None:
    """vLLM builds and serializes an answer's logprobs in one go, on the event loop."""

    def each(asked: int | None) -> int:
        return 0 if asked is None else params.n * (1 + (asked if asked >= 0 else model.get_vocab_size()))

    context, limit = model.max_model_len, MAX_LOGPROBS // (1 if call.path == "/v1/completions" else 2)
    tally["logprobs"] += tokens * each(params.prompt_logprobs)
    trickles = params.output_kind == RequestOutputKind.DELTA and (params.stream_interval or 1) <= 64
    if not trickles and (per_token := each(params.num_logprobs)):
        if params.max_tokens is None or tokens + params.max_tokens >= context:
            # The caller named no length, and most answers are short.
            prompts_left = 1 + max(call.width - tally["requests"], 0) // params.n
            room = (limit - tally["logprobs"]) // (per_token * prompts_left)
            params.max_tokens = max(min(context - tokens, room), params.min_tokens, 1)
        tally["logprobs"] += params.max_tokens * per_token
    if tally["logprobs"] > limit:
        remedy = "Stream it, ask for fewer for each token, or lower `max_tokens`"
        raise sizes.too_large("logprobs in one answer", limit, remedy)


def _check_bad_words(params: Any, tokenizer: Any) -> None:
    """vLLM's second model runner checks this in the worker, where an error ends the engine."""
    params.update_from_tokenizer(tokenizer)
    if sum(map(len, params.bad_words_token_ids)) > (limit := envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS):
        raise sizes.too_large("tokens in `bad_words`", limit, "Send fewer", param="bad_words")


async def _in_time(check: Future[None]) -> None:
    try:
        await asyncio.wait_for(asyncio.wrap_future(check), MAX_CHECK_SECONDS)
    except TimeoutError:
        message = (
            f"Your scope's schemas took over {MAX_CHECK_SECONDS} s to check. Send fewer, or simpler ones."
        )
        raise Refusal(413, "request_too_large", message) from None


def _grammar_text(params: Any) -> str:
    given = params.structured_outputs
    parts = (given.json, given.regex, given.choice, given.grammar, given.structural_tag)
    return "".join(part if isinstance(part, str) else json.dumps(part) for part in parts if part)


def _count_grammar(tally: dict[str, int], params: Any) -> None:
    """The engine compiles it anew for each choice."""
    size = len(_grammar_text(params))
    tally["grammars"] += size * params.n
    if size > MAX_GRAMMAR:
        raise sizes.too_large("characters of schema or grammar", MAX_GRAMMAR, "Simplify it")
    if tally["grammars"] > MAX_GRAMMARS:
        raise sizes.too_large("characters of grammar times choices", MAX_GRAMMARS, "Split it into several")
