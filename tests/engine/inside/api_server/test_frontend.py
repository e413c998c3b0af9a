"""Each API, through vLLM's real front end."""

import asyncio
import threading
from unittest import mock

import httpx2
import pytest
import pytest_asyncio
from vllm import SamplingParams
from vllm.exceptions import GracefulHTTPError
from vllm.inputs import tokens_input
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing.inputs import ProcessorInputs

from kvscope_runtime.contract import identity
from kvscope_runtime.contract.engine import Stamp
from kvscope_runtime.gate.access import routes
from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.access.shares import Holding, Shares
from kvscope_runtime.vllm_bridge.api_server import intake, renderer, settings
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from tests.support.front_end import SYSTEM, detail, front_end, post
from tests.support.odd_requests import PIXEL

in_one_loop = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def app(tmp_path_factory):
    async with front_end(tmp_path_factory.mktemp("pod")) as app:
        yield app


@in_one_loop
async def test_every_hook_fired_and_the_self_test_left_no_trace(app):
    report, stats = app.pod.report(), app.pod.cache.stats
    assert (report.missing_hooks, report.disabled, stats.owner_mismatches, stats.scopes) == ((), {}, 0, {})


@in_one_loop
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
async def test_each_api_is_salted_and_explained(app, path, stream):
    prompt = f"{path} {stream} " * 10
    body = {
        "prompt": prompt if path == "/v1/completions" else None,
        "input": prompt,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": 2,
        "max_output_tokens": 2,
        "stream": stream,
        "cache_salt": f"{len(path)}{stream}",
    }
    assert [detail(await post(app, tenant, path, body)) for tenant in "aab"] == ["cold", "complete", "cold"]


@in_one_loop
async def test_an_adapter_runs_under_its_digest_and_answers_under_its_name(app):
    body = {"model": "tuned", "prompt": "hello", "max_tokens": 1}
    assert (await post(app, "a", "/v1/completions", body)).json()["model"] == "tuned"
    assert app.state.engine_client.engine_core.requests[-1].lora_request.lora_name.startswith("sha256:")
    assert (await post(app, "b", "/v1/completions", body)).status_code == 404


@in_one_loop
async def test_a_public_prefix_is_warm_before_the_first_request(app):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "hello"}]
    response = await post(app, "b", "/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 128


@in_one_loop
async def test_a_clients_ids_do_not_reach_the_engine(app):
    body = {"input": "hello", "max_output_tokens": 1, "request_id": "mine", "session_id": "mine"}
    for tenant in "ab":
        assert (await post(app, tenant, "/v1/responses", body)).headers["x-request-id"] == "mine"
    one, other = app.state.engine_client.engine_core.requests[-2:]
    assert one.session_id != other.session_id
    assert "mine" not in one.request_id + one.session_id


@in_one_loop
async def test_a_turn_that_the_server_starts_keeps_the_callers_stamp(app):
    """As after a built-in tool's result: the serving code loops, and the next prompt has no client salt."""
    from vllm.entrypoints.openai.responses.context import SimpleContext

    with (
        mock.patch.object(SimpleContext, "need_builtin_tool_call", side_effect=[True, False]),
        mock.patch.object(SimpleContext, "call_tool", mock.AsyncMock()),
        mock.patch.object(SimpleContext, "append_tool_output"),
    ):
        detail(await post(app, "a", "/v1/responses", {"input": "hello", "max_output_tokens": 1}))
    first, second = app.state.engine_client.engine_core.requests[-2:]
    assert "_1-" in second.request_id
    assert second.cache_salt == first.cache_salt
    assert second.cache_salt.startswith(wire.SALT_MARK)


@in_one_loop
async def test_only_allowed_routes_are_left_and_a_preflight_runs_none(app):
    assert {route.path for route in app.routes} <= routes.ALLOWED.keys()
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://pod") as client:
        headers = {"Origin": "https://app.example.com", "Access-Control-Request-Method": "POST"}
        assert "Disallowed CORS origin" in (await client.options("/v1/completions", headers=headers)).text
        assert (await client.post("/v1/completions", headers=headers)).status_code == 401


@in_one_loop
async def test_a_request_that_did_not_pass_the_gate_never_runs(app):
    engine = app.state.engine_client
    before = len(engine.engine_core.requests)
    with pytest.raises(GracefulHTTPError, match="did not pass the gate"):
        await anext(engine.generate(tokens_input([1, 2, 3]), SamplingParams(), "stray"))
    assert len(engine.engine_core.requests) == before
    assert not engine.output_processor.has_unfinished_requests()


@in_one_loop
@pytest.mark.parametrize("uuid", [None, "1"])
async def test_media_is_keyed_by_scope_on_the_renderers_threads(app, uuid, request):
    from PIL import Image

    renderer.scope_media(app.state.engine_client.renderer, patches := Patches(app=app))
    request.addfinalizer(patches.undo)
    items = MultiModalDataParser().parse_mm_data({"image": Image.new("RGB", (8, 8))})
    inputs = ProcessorInputs([], items, {"image": [uuid]})

    async def key(salt):
        CURRENT.set(Call(stamp=Stamp(salt, "scope", "1", "caller")))
        threads = app.state.engine_client.renderer._mm_executor
        return await asyncio.get_running_loop().run_in_executor(threads, inputs.get_mm_hashes, "m", "sha256")

    first, repeat, other = await asyncio.gather(*map(key, "aab"))
    assert first == repeat != other


@in_one_loop
async def test_validation_stops_at_the_first_wrong_item(app):
    few, many = [await post(app, "a", "/v1/responses", {"input": [{}] * count}) for count in (1, 500)]
    assert few.status_code == many.status_code == 400
    assert few.json()["error"]["message"].split()[0] == many.json()["error"]["message"].split()[0]


@in_one_loop
async def test_a_scopes_heavy_work_holds_up_no_short_prompt(app):
    stuck, release = threading.Event(), threading.Event()
    tokenizer = app.state.engine_client.renderer.tokenizer
    tokenize = type(tokenizer).__call__

    def slow_if_long(self, text, **options):
        if len(text) > 1000:
            stuck.set()
            release.wait()
        return tokenize(self, text, **options)

    with mock.patch.object(type(tokenizer), "__call__", slow_if_long):
        heavy = asyncio.gather(*(post(app, "a", "/tokenize", {"prompt": "a" * 40_000}) for _ in range(3)))
        try:
            assert await asyncio.to_thread(stuck.wait, 60)
            short = post(app, "b", "/v1/completions", {"prompt": "hello", "max_tokens": 1})
            assert (await asyncio.wait_for(short, 60)).status_code == 200
        finally:
            release.set()
        assert [response.json()["count"] for response in await heavy] == [40_000] * 3


@in_one_loop
async def test_a_grammar_is_checked_once_and_off_the_event_loop(app):
    threads = []

    def validate(_):
        threads.append(threading.current_thread())

    body = {"prompt": "a", "max_tokens": 1, "structured_outputs": {"regex": "a"}}
    with (
        mock.patch("vllm.v1.structured_output.backend_xgrammar.validate_xgrammar_grammar", validate),
        mock.patch.object(app.state.engine_client.output_processor, "add_request", side_effect=ValueError),
    ):
        await post(app, "a", "/v1/completions", body)
    assert len(threads) == 1
    assert threads != [threading.current_thread()]


@in_one_loop
@pytest.mark.parametrize(
    ("limit", "value", "fields"), [("MAX_TOKENS", 0, {"n": 6}), ("MAX_LOGPROBS", 399, {"prompt_logprobs": 0})]
)
async def test_what_a_call_multiplies_is_bounded(app, limit, value, fields):
    with mock.patch.object(intake, limit, value):
        refused = await post(app, "a", "/v1/completions", {"prompt": "a" * 400, "max_tokens": 1} | fields)
        served = await post(app, "a", "/v1/completions", {"prompt": "a" * 400, "max_tokens": 1})
    assert (refused.json()["error"]["code"], served.status_code) == ("request_too_large", 200)


@in_one_loop
async def test_an_answer_of_no_set_length_ends_where_its_logprobs_do(app):
    body = {"prompt": ["a", "b"], "max_tokens": 511, "logprobs": 1, "ignore_eos": True}
    core = app.state.engine_client.engine_core
    with mock.patch.object(intake, "MAX_LOGPROBS", 12):
        await post(app, "a", "/v1/completions", body)  # The pretend model gives no logprobs to answer with.
    assert [request.sampling_params.max_tokens for request in core.requests[-2:]] == [3, 3]


@in_one_loop
async def test_an_images_pixels_are_counted_before_it_is_decoded(app, request):
    from vllm.multimodal.media import MediaConnector

    renderer.bound_decoding(patches := Patches(app=app))
    request.addfinalizer(patches.undo)
    call = Call(holding=Holding(Shares(), "scope"))
    await call.holding.begin(1)
    CURRENT.set(call)
    with mock.patch.object(renderer, "MAX_PIXELS", 1):
        await MediaConnector().fetch_image_async(PIXEL)
        with pytest.raises(Exception, match="pixels"):
            await MediaConnector().fetch_image_async(PIXEL)
    assert call.refusal.code == "request_too_large"


@in_one_loop
async def test_the_running_engine_must_be_the_identitys(app):
    settings.check_engine(app.state.vllm_config, {identity.MAX_MODEL_LEN: "512"})
    with pytest.raises(Unfit, match="runs with 512"):
        settings.check_engine(app.state.vllm_config, {identity.MAX_MODEL_LEN: "4096"})
