"""What one request, and one scope, may ask of the API server."""

import asyncio
import gc
import json
import threading
import weakref

import pytest

from kvscope_runtime.contract.engine import Outcome
from kvscope_runtime.gate.access import shares, sizes
from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.http import body
from kvscope_runtime.gate.http.lanes import Lanes
from tests.support import bundles

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = {"role": "user", "content": "hello"}
LONG = "a" * (2 << 20)


def code(response):
    return response.status_code, response.json()["error"].get("code")


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "fields", "width"),
    [
        (COMPLETE, {"prompt": [1, 2, 3]}, 1),
        (COMPLETE, {"prompt": [[1], [2]], "n": "3"}, 6),
        (COMPLETE, {"prompt": ["a", "b"], "n": 4.0, "use_beam_search": True}, 8),
        (CHAT, {"messages": [HELLO] * 3, "n": 2}, 2),
        (f"{CHAT}/batch", {"messages": [[HELLO]] * 3}, 3),
        ("/v1/responses", {"input": [HELLO] * 3, "n": 9}, 1),
        ("/v1/embeddings", {"input": ["a" * 8000] * 2048}, 2048),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c", "d"]}, 2),
        ("/v2/rerank", {"query": "a", "documents": ["b"] * 1000}, 1000),
    ],
)
async def test_a_calls_width_is_its_prompts_times_its_choices(bench, path, fields, width):
    async def app(*asgi):
        widths.append(CURRENT.get().width)
        await bench.one_prompt(*asgi)

    widths, bench.app = [], app
    assert (await bench.post("a", path, **fields)).status_code == 200
    assert widths == [width]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETE, {"prompt": ["a"] * 200, "n": 1000}),
        (COMPLETE, {"n": "2000"}),
        (COMPLETE, {"n": 10**400}),
        (COMPLETE, {"prompt": ["a", LONG]}),
        (COMPLETE, {"stop": "a" * 257}),
        (COMPLETE, {"allowed_token_ids": [1] * 1025}),
        (COMPLETE, {"repetition_detection": {"max_pattern_size": 10**6}}),
        ("/tokenize", {"prompt": f"data:{LONG}"}),
        ("/detokenize", {"tokens": [1000] * 300_000}),
        ("/v1/responses", {"input": [HELLO] * 20_000}),
        (f"{CHAT}/batch", {"messages": [[HELLO] * 200] * 100}),
        (CHAT, {"tools": user({"type": "image", "source": LONG})}),
        (CHAT, {"documents": [{"type": "image", "source": LONG}]}),
        (CHAT, {"messages": user({"type": "text", "text": LONG})}),
        ("/v1/embeddings", {"input": ["a"] * 4097}),
        ("/v2/rerank", {"query": "a" * 100_000, "documents": ["b"] * 1000}),
    ],
)
async def test_a_request_past_a_limit_never_reaches_vllm(bench, path, fields):
    assert code(await bench.post("a", path, **fields)) == (413, "request_too_large")
    assert bench.seen == []


@pytest.mark.parametrize(
    ("content", "status"),
    [
        ("{", 400),
        (f'{{"prompt": "{LONG}', 400),
        (f'{{"prompt": "{LONG}"}}', 413),
        ('{"model": "other"}', 404),
    ],
    ids=["light", "not JSON", "too long", "no such model"],
)
async def test_a_refused_body_is_freed_with_its_share_and_not_by_the_garbage_collector(
    bench, content, status
):
    calls = []
    bench.metrics.observe = lambda call: calls.append(weakref.ref(call))
    gc.disable()
    try:
        assert (await bench.post(content=content)).status_code == status
        for _ in range(1000):  # A cancelled timer, or a thread, may hold the call for a moment.
            if calls[0]() is not None:
                await asyncio.sleep(0.01)
        assert calls[0]() is None
    finally:
        gc.enable()


async def test_a_template_variable_cannot_pad_the_prompt(bench):
    assert code(await bench.post("a", CHAT, chat_template_kwargs={"max_length": 9})) == (400, "field_refused")
    assert (await bench.post("a", CHAT, chat_template_kwargs={"enable_thinking": True})).status_code == 200


@pytest.mark.parametrize(
    "schema",
    [
        '{"minItems": 2e6}',
        '{"ma\\u0078Items"\n:2000000}',
        '{"maxItems": 1000}' * 1001,
        '"maxProperties":9,' * 50,
    ],
)
def test_a_schema_cannot_unroll_without_end(schema):
    sizes.check_repeats('{"maxItems": 1000, "maxLength": 2147483647}')
    with pytest.raises(Refusal):
        sizes.check_repeats(schema)


async def test_real_use_is_within_the_limits(bench):
    image = {"type": "image", "source": {"type": "base64", "data": LONG}}
    for path, fields in [
        (CHAT, {"messages": user(*[{"type": "image_url", "image_url": {"url": LONG}}] * 4)}),
        ("/v1/responses", {"input": user({"type": "input_image", "image_url": LONG})}),
        ("/v1/messages", {"messages": user(image, {"type": "tool_result", "content": [image]})}),
    ]:
        assert (await bench.post("a", path, **fields)).status_code == 200
    bench.engine.max_model_len = 1_000_000
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a"}'}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "f(x[0]) {\n" * 100}]
    assert (await bench.post("a", CHAT, messages=turn * 5000)).status_code == 200


class Stalled:
    """Uploads that announce a size and never end."""

    def __init__(self, bench):
        self.bench, self.tasks = bench, []

    async def start(self, tenant, size):
        async def content():
            reading.set()
            yield b"{"
            await asyncio.Future()

        reading = asyncio.Event()
        post = self.bench.post(tenant, content=content(), headers={"Content-Length": str(size)})
        self.tasks.append(asyncio.create_task(post))
        await reading.wait()

    async def end(self):
        for task in self.tasks:
            task.cancel()
        await asyncio.wait(self.tasks)


@pytest.mark.parametrize(("count", "size"), [(4, body.MAX_BYTES), (8, 1)], ids=["bytes", "calls"])
async def test_a_scope_with_too_much_open_is_refused_alone_until_it_has_less(bench, monkeypatch, count, size):
    monkeypatch.setitem(shares.OF_A_SCOPE, "calls", 8)
    bench.apply(**bundles.merged(bundles.group("g", "a", "member"), bundles.private("b")))
    stalled = Stalled(bench)
    for _ in range(count):
        await stalled.start("a", size)
    assert code(await bench.post("a")) == code(await bench.post("member")) == (429, "too_much_open")
    assert (await bench.post("b")).status_code == 200
    await stalled.end()
    assert (await bench.post("a")).status_code == 200
    assert (bench.gate._shares.by_scope, bench.gate._shares.bytes) == ({}, 0)


async def test_a_pod_that_is_full_of_bodies_still_takes_small_ones(bench):
    bench.apply(**bundles.private(*"abcde"))
    stalled = Stalled(bench)
    for tenant in "abcd" * 4:
        await stalled.start(tenant, body.MAX_BYTES)
    assert code(await bench.post("e", content=bytes(shares.SPARE_BYTES + 1))) == (429, "too_much_open")
    assert (await bench.post("e")).status_code == 200
    await stalled.end()


@pytest.mark.parametrize("limit", ["MAX_PAUSE", "MAX_SECONDS"])
async def test_an_upload_that_stalls_or_trickles_is_ended(bench, monkeypatch, limit):
    async def trickle():
        while True:
            yield b" "
            await asyncio.sleep(0.01)

    monkeypatch.setattr(body, limit, 0)
    response = await bench.post(content=trickle())
    assert (code(response), response.headers["connection"]) == ((408, "body_timeout"), "close")


async def test_a_scopes_heavy_calls_are_prepared_one_at_a_time_beside_anothers(bench):
    entered, go_on = asyncio.Queue(), asyncio.Event()

    async def app(*asgi):
        entered.put_nowait(CURRENT.get().caller.tenant)
        await go_on.wait()
        await bench.one_prompt(*asgi)

    bench.app = app
    calls = asyncio.gather(*(bench.post(tenant, prompt="a" * 600_000) for tenant in "aaab"))
    assert {await entered.get(), await entered.get()} == {"a", "b"}
    assert len(bench.gate._shares.by_scope["tenant/a"].preparing._waiting) == 2
    go_on.set()
    assert [response.status_code for response in await calls] == [200] * 4


@pytest.mark.parametrize("granted", [False, True])
async def test_a_turn_that_is_given_up_passes_on(granted):
    turns = shares.Places()
    await turns.take(shares.PLACES)
    first, second = (asyncio.create_task(turns.take(shares.PLACES)) for _ in range(2))
    await asyncio.sleep(0)
    steps = [first.cancel, lambda: turns.give(shares.PLACES)]
    for step in steps[::-1] if granted else steps:
        step()
    await asyncio.wait_for(second, 60)
    assert first.cancelled()


async def test_a_scopes_backlog_on_the_threads_is_not_ahead_of_anothers_job():
    lanes, go_on, order, jobs = Lanes(threads=1, per_scope=1), threading.Event(), [], []
    for scope in "aaab":
        CURRENT.set(Call(holding=shares.Holding(shares.Shares(), scope)))
        jobs.append(lanes.submit(lambda: go_on.wait() and order.append(CURRENT.get().holding.scope)))
    go_on.set()
    await asyncio.gather(*map(asyncio.wrap_future, jobs))
    assert order == list("abaa")


async def test_an_answer_counts_against_its_scope_until_the_client_has_read_it(bench):
    async def app(connection, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(1 << 20)})

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    async def send(message):
        held.append(bench.gate._shares.bytes >> 20)

    held, bench.app = [], app
    headers = [(b"x-api-key", bundles.key_of("a").encode())]
    await bench.gate({"type": "http", "method": "POST", "path": COMPLETE, "headers": headers}, receive, send)
    assert (held, bench.gate._shares.bytes) == ([0, 1, 1], 0)


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize(
    ("path", "frame", "fields"),
    [
        (CHAT, "data: %s\n\ndata: [DONE]\n\n", {}),
        ("/v1/messages", "event: error\ndata: %s\n\n", {"type": "error"}),
        ("/v1/responses", "event: error\ndata: %s\n\n", {"code": "shutting_down", "sequence_number": 1}),
    ],
)
async def test_a_stream_that_is_cut_ends_with_its_apis_error_event(bench, path, frame, fields, raises):
    async def app(connection, receive, send):
        CURRENT.get().note(Outcome(100, 96, 0, "complete"))
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"token", "more_body": True})
        bench.gate.cut(CURRENT.get(), Refusal(503, "shutting_down", "Gone."))
        if raises:
            raise ValueError
        await send({"type": "http.response.body", "body": b"a dump", "more_body": True})

    bench.app = app
    text = (await bench.post("a", path)).text
    event = json.loads(data := text[text.index("{") : text.rindex("}") + 1])
    assert text == "token" + frame % data
    assert (event["error"]["message"], fields.items() <= event.items()) == ("Gone.", True)
