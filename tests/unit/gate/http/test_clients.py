"""What SDKs, agents and proxies send as a matter of course."""

import asyncio

import pytest

from kvscope_runtime.contract.engine import Outcome
from kvscope_runtime.gate.access import routes
from kvscope_runtime.gate.access.call import CURRENT
from tests.support import bundles
from tests.unit.gate.http.test_middleware import code


async def test_a_trailing_slash_names_the_same_route(bench):
    paths = []

    async def noting(connection, *asgi):
        paths.append(connection["path"])
        await bench.one_prompt(connection, *asgi)

    bench.app = noting
    posts = [path for path, route in routes.ALLOWED.items() if route.method == "POST"]
    for path in posts:
        assert (await bench.post("a", f"{path}/")).status_code == 200
    assert paths == [record["route"] for record in bench.records] == posts
    assert (await bench.http.get("/health/")).status_code == 200
    assert (await bench.http.get("/v1/models/")).status_code == 401
    assert code(await bench.post("a", "/v1/load_lora_adapter/")) == (403, "route_refused")


@pytest.mark.parametrize(
    ("bearer", "named", "result"),
    [
        ("a", "placeholder", "a"),
        ("placeholder", "a", "a"),
        ("a", "a", "a"),
        ("a", "b", "credential_ambiguous"),
        ("placeholder", "another", "credential_invalid"),
    ],
)
async def test_a_placeholder_beside_a_key_is_passed_over(bench, bearer, named, result):
    await bench.post(named, headers={"Authorization": f"Bearer {bundles.key_of(bearer)}"})
    (record,) = bench.records
    assert record.get("tenant", record.get("refusal")) == result


async def test_one_header_cannot_try_several_keys(bench):
    assert code(await bench.post("a", headers={"x-api-key": "guess"})) == (401, "credential_ambiguous")


@pytest.mark.parametrize("refused", [None, "max-wait"])
async def test_a_keep_alive_reaches_the_client_before_the_first_token(bench, refused):
    sent = []

    async def streaming(connection, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
        assert sent[-1]["body"] == b": keep-alive\n\n"
        CURRENT.get().note(Outcome(100, 96, 0, "complete", refused=refused))
        await send({"type": "http.response.body", "body": b"data: token\n\n"})

    async def send(message):
        sent.append(message)

    bench.app, unread = streaming, asyncio.Queue()
    unread.put_nowait({"type": "http.request", "body": b"{}"})
    headers = [(b"x-api-key", bundles.key_of("a").encode())]
    connection = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": headers}
    await bench.gate(connection, unread.get, send)
    assert dict(sent[0]["headers"])[b"cache-status"] == b"kvscope; detail=pending"
    assert (b"budget_exceeded" if refused else b"data: token") in sent[-1]["body"]
    assert bench.records[0].get("reason") == (None if refused else "complete")


@pytest.mark.parametrize("path", routes.ABSENT)
async def test_a_route_that_vllm_lacks_is_refused_for_that_reason(bench, path):
    response = await bench.post("a", path)
    assert code(response) == (404, "route_unknown")
    assert "No release of vLLM" in response.json()["error"]["message"]
    assert routes.reason_refused(path) is None  # So a release that adds it has an undecided route.


@pytest.mark.parametrize("conversation", ["conv_1", {"id": "conv_1"}])
async def test_a_conversation_that_vllm_would_forget_is_refused(bench, conversation):
    refused = await bench.post("a", "/v1/responses", input="and then?", conversation=conversation)
    assert (code(refused), refused.json()["error"]["param"]) == ((400, "field_refused"), "conversation")
    assert "send them in `input`" in refused.text
    assert (await bench.post("a", "/v1/responses", input="hello", conversation=None)).status_code == 200
    assert (await bench.post("a", "/v1/chat/completions", conversation=conversation)).status_code == 200
