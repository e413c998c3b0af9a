"""The serving port as clients see it."""

import json
import socket

import anthropic
import httpx2
import openai
import pytest

from kvscope_runtime.contract.bundle import Amount, Budget
from kvscope_runtime.contract.pod import SERVING_PORT
from tests.support import bundles
from tests.support.engine import cached, text
from tests.support.waiting import eventually

COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
QUESTION = [{"role": "user", "content": "Pick a colour."}]
# A random model would fill its answer with the white space that JSON allows.
NO_SPACES = dict.fromkeys(("9", "10", "13", "32"), -100)


def test_the_openai_client_works_with_tools_and_structured_output(pod):
    client = openai.OpenAI(base_url=f"{pod.url}/v1", api_key=bundles.key_of("a"), max_retries=0)
    asked = {"model": bundles.MODEL, "messages": QUESTION, "max_tokens": 200, "logit_bias": NO_SPACES}
    structured = client.chat.completions.create(
        **asked, response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": COLOUR}}
    )
    assert json.loads(structured.choices[0].message.content)["colour"] in ("red", "blue")

    with client.chat.completions.stream(
        **asked,
        store=False,
        tools=[{"type": "function", "function": {"name": "paint", "parameters": COLOUR, "strict": True}}],
        tool_choice={"type": "function", "function": {"name": "paint"}},
    ) as stream:
        (call,) = stream.until_done().current_completion_snapshot.choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["colour"] in ("red", "blue")

    assert client.responses.create(model=bundles.MODEL, input="Hello", max_output_tokens=3).output_text
    assert [model.id for model in client.models.list()] == [bundles.MODEL]
    with pytest.raises(openai.AuthenticationError, match="not accepted"):
        client.with_options(api_key="wrong").models.list()


def test_the_anthropic_client_works_with_tools_and_structured_output(pod):
    client = anthropic.Anthropic(base_url=pod.url, api_key=bundles.key_of("a"), max_retries=0)
    asked = {"model": bundles.MODEL, "messages": QUESTION}
    called = client.messages.create(
        **asked,
        max_tokens=200,
        extra_body={"temperature": 0},
        tools=[{"name": "paint", "input_schema": COLOUR, "strict": True}],
        tool_choice={"type": "tool", "name": "paint"},
    )
    assert called.content[-1].input["colour"] in ("red", "blue")

    schema = {"format": {"type": "json_schema", "schema": COLOUR}}
    with client.messages.stream(**asked, max_tokens=200, output_config=schema) as stream:
        assert json.loads(stream.get_final_text())["colour"] in ("red", "blue")

    assert client.messages.count_tokens(**asked).input_tokens > 14
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="wrong").messages.create(**asked, max_tokens=1)
    assert refused.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/invocations", "/inference/v1/generate", "/metrics"]
)
def test_no_key_gets_401(pod, path):
    response = pod.http.post(path, json={"messages": QUESTION})
    assert (response.status_code, response.json()["error"]["code"]) == (401, "credential_missing")


def test_a_websocket_is_refused(pod):
    upgrade = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "a3ZzY29wZS10ZXN0LWtleQ==",
    }
    assert pod.http.get("/v1/realtime", headers=upgrade).status_code == 401
    assert pod.http.get("/v1/realtime", headers=upgrade | pod.headers("a")).status_code == 403


def test_a_head_without_end_is_cut_off(pod):
    with socket.create_connection((pod.address, SERVING_PORT), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Long: ")
        with pytest.raises(ConnectionError):
            for _ in range(1024):
                connection.sendall(b"a" * 65536)
    assert pod.http.get("/health").status_code == 200


def test_revocation_ends_open_streams_of_that_tenant_only(pod):
    with (
        pod.stream("a", "hello", max_tokens=4000, n=2, temperature=1, ignore_eos=True) as revoked,
        pod.stream("b", "hello", max_tokens=300) as kept,
    ):
        tenants = pod.bundle.tenants | {"a": bundles.tenant("a", None)}
        pod.apply(scopes=pod.bundle.scopes, tenants=tenants)
        assert "is suspended" in revoked.read().decode()[-500:]
        assert '"finish_reason":"length"' in kept.read().decode()[-1000:]
    assert pod.record(revoked)["refusal"] == "tenant_not_admitted"
    assert pod.complete("a", "hello").status_code == 403
    eventually(lambda: pod.metric("vllm:num_requests_running") == 0, timeout=30)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_each_client_raises_when_a_revocation_ends_its_stream(pod):
    gpt = openai.OpenAI(base_url=f"{pod.url}/v1", api_key=bundles.key_of("a"), max_retries=0)
    claude = anthropic.Anthropic(base_url=pod.url, api_key=bundles.key_of("a"), max_retries=0)
    asked = {"model": bundles.MODEL, "stream": True, "extra_body": {"temperature": 0}}
    streams = [
        gpt.completions.create(**asked, prompt="hello", max_tokens=4000),
        gpt.chat.completions.create(**asked, messages=QUESTION, max_tokens=4000),
        gpt.responses.create(**asked, input="hello", max_output_tokens=4000),
    ]
    messages = claude.messages.create(**asked, messages=QUESTION, max_tokens=4000)
    pod.apply(scopes=pod.bundle.scopes, tenants=pod.bundle.tenants | {"a": bundles.tenant("a", None)})
    for stream in streams:
        with pytest.raises(openai.APIError, match="is suspended") as ended:
            list(stream)
        assert ended.value.code == "tenant_not_admitted"
    with pytest.raises(anthropic.APIStatusError, match="is suspended") as ended:
        list(messages)
    assert ended.value.body["error"]["type"] == "permission_error"
    assert pod.complete("b", "hello").status_code == 200


@pytest.mark.parametrize(
    ("path", "stream"),
    [("/v1/chat/completions", False), ("/v1/chat/completions", True), ("/v1/messages", True)],
)
def test_a_request_that_outwaits_its_budget_gets_429(pod, path, stream):
    budget = Budget(limit=Amount(tokens=256), max_wait=0.1)
    pod.apply(**bundles.merged(bundles.private("a", budget=budget), bundles.private("b")))
    body = {"messages": [{"role": "user", "content": text(250)}], "max_tokens": 1, "stream": stream}
    refusals = pod.metric("kvscope_budget_refusals_total", tenant="a")
    with pod.stream("a", text(250), max_tokens=3000) as running:
        eventually(lambda: pod.metric("kvscope_scope_budget_blocks", scope="tenant/a", bound="limit") == 8)
        refused = pod.post("a", path, body)
        assert pod.post("b", path, body).status_code == 200
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert refused.json()["error"]["type"] == "rate_limit_error"
    assert pod.record(running)["status"] == 499
    assert pod.metric("kvscope_budget_refusals_total", tenant="a") == refusals + 1
    eventually(lambda: pod.post("a", path, body).status_code == 200)


def test_a_record_explains_the_request_and_nothing_secret_is_shown(pod):
    prompt = text(257)
    pod.complete("a", prompt, cache_salt="a-client-salt")
    reused = pod.metric("kvscope_reused_tokens_total", tenant="a", source="private")
    headers = {"X-Request-Id": "order-17", "X-Evidence-Revisions": 'faq="v3"'}
    response = pod.complete("a", prompt[:128] + text(129), cache_salt="a-client-salt", headers=headers)
    assert response.headers["cache-status"] == "kvscope; fwd=partial; detail=diverged"
    expected = {
        "request_id": "order-17",
        "pod": "chat-0",
        "version": 1,
        "model_revision": "main@0",
        "tenant": "a",
        "scope": "tenant/a",
        "evidence_revisions": 'faq="v3"',
        "prompt_tokens": 257,
        "matched_tokens": cached(response),
        "reason": "diverged",
        "diverged_at_block": 4,
    }
    record = pod.record(response)
    assert expected.items() <= record.items()
    assert record["prefill_seconds"] > 0
    assert response.json()["id"] == f"cmpl-{record['engine_request_id']}"
    assert pod.metric("kvscope_reused_tokens_total", tenant="a", source="private") == reused + 128

    metrics = pod.admin.get("/metrics").text
    assert "vllm:prefix_cache_hits_total" in metrics
    shown = pod.log.read_text() + metrics + pod.report().model_dump_json()
    secrets = [prompt[:32], "a-client-salt", bundles.key_of("a"), pod.bundle.scopes["tenant/a"].secret]
    assert [secret for secret in secrets if secret in shown] == []


def test_a_rejected_prompt_is_not_logged(pod):
    prompt = text(40)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{" + prompt}}
    image = {"type": "image", "source": {"type": "url", "url": prompt}}
    for path, body in [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": prompt}]}]}),
        ("/v1/chat/completions", {"messages": [{"role": "assistant", "tool_calls": [call]}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": [image]}]}),
        ("/v1/messages", {"messages": QUESTION, "output_config": {"format": {"schema": {"type": prompt}}}}),
        ("/v1/responses", {"input": [{"type": prompt}]}),
    ]:
        pod.record(pod.post("a", path, body | {"max_tokens": 1}))
    assert "<withheld>" in pod.log.read_text()
    assert prompt not in pod.log.read_text()


def test_a_grammar_is_not_logged(pod):
    secret = text(24)
    grammars = [
        {"json": {"type": "string", "pattern": f"a^{secret}"}},
        {"json": {"$ref": secret}},
        {"regex": f"a^{secret}"},
        {"grammar": f'start: "{secret}" x\nx: /a/ & /{secret}/'},
        # llguidance passes this one, and then xgrammar fails on it in the engine core.
        {
            "json": {
                "anyOf": [{"type": "integer", "multipleOf": 2}, {"$ref": f"#/$defs/{secret}%20"}],
                "$defs": {f"{secret} ": {}},
            }
        },
    ]
    assert pod.complete("a", "hello", structured_outputs={"regex": secret}).status_code == 200
    for grammar in grammars:
        pod.record(pod.complete("a", "hello", max_tokens=3, structured_outputs=grammar))
    assert "Failed to compile grammar" in pod.log.read_text()
    assert secret not in pod.log.read_text()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ["a"] * 200, "n": 1000}, "prompts times choices"),
        ({"prompt": ["a" * 4000] * 20, "logprobs": 20, "echo": True, "stream": True}, "logprobs"),
        ({"n": 2, "max_tokens": 4000, "logprobs": 20}, "logprobs"),
        ({"structured_outputs": {"json": {"type": "array", "minItems": 2**40}}}, "minItems"),
        ({"structured_outputs": {"regex": "a" * 20_000}, "n": 1000}, "grammar times choices"),
        ({"bad_words": [letter * 250 for letter in "abcde"]}, "bad_words"),
    ],
)
def test_a_request_past_a_limit_is_told_which(pod, fields, words):
    refused = pod.complete("a", **{"prompt": "hello", "temperature": 1} | fields)
    assert words in refused.text
    assert pod.record(refused)["refusal"] == "request_too_large"
    assert pod.complete("a", ["a", "b"], n=2, temperature=1, logprobs=20, bad_words=["a"]).status_code == 200


def test_vllms_own_errors_carry_the_headers_too(pod):
    response = pod.complete("a", text(5000))
    assert response.status_code == 400
    assert response.headers["cache-status"] == "kvscope; fwd=bypass"
    assert pod.record(response)["status"] == 400


def test_health_is_open_and_the_control_call_is_not(pod):
    assert httpx2.get(f"{pod.url}/health", trust_env=False).status_code == 200
    assert pod.admin.get("/control/status", headers=pod.headers("a")).status_code == 401
    report = pod.report()
    assert (report.blocks, report.block_size, report.problem) == (1023, 32, None)
