"""Which pod real HAProxy chooses."""

import asyncio
import contextlib
import hashlib
import json
import random
from collections import Counter

import jwt
import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from kvscope_runtime.gate.access import routes
from kvscope_runtime.gate.access.conversations import conversation_of
from tests.support.router import ADDRESS, Network, echo
from tests.support.waiting import eventually

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GATEWAY = {
    "apiKeys": [{"secretRef": {"name": "k"}}],
    "tenantHeader": "X-Tenant",
    "principalHeader": "X-User",
    "tenantSelector": {},
}
PODS = 8
CALLERS = "abcdef"
"""Two conversations have the same pod for all of these once in 262,144 times."""


async def echo_or_hold(request):
    if "X-Hold" not in request.headers:
        return await echo(request)
    response = web.StreamResponse(headers={"X-Pod": request.app[ADDRESS]})
    response.headers["X-Route"] = request.headers["x-kvscope-route"]
    await response.prepare(request)
    while True:
        await response.write(b".")
        await asyncio.sleep(0.1)


class Fleet:
    def __init__(self, network, http):
        self.http = http
        for _ in range(PODS):
            network.pod(echo_or_hold)
        self.router = network.router(gateways=[GATEWAY])

    def send(self, body, path=CHAT, *, key="a", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        seen = (
            self.http.post(self.router.url + path, content=content, headers=headers).raise_for_status().json()
        )
        assert seen["body"] == hashlib.sha256(content).hexdigest()
        return seen

    def pod(self, *arguments, **options):
        return self.send(*arguments, **options)["pod"]

    def homes(self, *arguments, **options):
        return tuple(self.pod(*arguments, key=key, **options) for key in CALLERS)

    def hold(self, stack, body, *, key):
        headers = {"Authorization": f"Bearer {key}", "X-Hold": "1"}
        stream = self.http.stream("POST", self.router.url + CHAT, json=body, headers=headers)
        return stack.enter_context(stream).headers


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, http):
    with Network(tmp_path_factory.mktemp("router")) as network:
        yield Fleet(network, http)


def say(role, content):
    return {"role": role, "content": content}


def chat(text, *more, **fields):
    return {"messages": [say("system", "Be brief."), say("user", text), *more], **fields}


def block(text, **more):
    return {"type": "text", "text": text, **more}


LATER = [say("assistant", 'It is "so" \\'), say("user", "Why? ]}")]
MARK = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
TOOL = {"name": "t", "input_schema": {"session_id": "nested", "messages": [say("user", "nested")]}}
REQUESTS = [
    (CHAT, chat("one")),
    (CHAT, chat("one", *LATER, stream=True, session_id=None, prompt_cache_key="", metadata={})),
    (CHAT + "/", {"tools": [TOOL]} | chat([block("one", **MARK)], *LATER)),
    (CHAT + "/batch", {"messages": [chat("one")["messages"], chat("other")["messages"]]}),
    ("/tokenize", chat("one")),
    (RESPONSES, {"input": "one", "instructions": "Be brief."}),
    (
        RESPONSES,
        {
            "input": [say("user", [{"type": "input_text", "text": "one"}]), *LATER],
            "instructions": "Be brief.",
        },
    ),
    (MESSAGES, {"messages": [say("user", [block("one")]), *LATER], "system": [block("Be brief.", **MARK)]}),
    (MESSAGES + "/count_tokens", {"messages": [say("user", "one")], "system": "Be brief."}),
    (MESSAGES, {"messages": [say("user", "one")], "system": "Be long."}),
    (CHAT, chat("two")),
    (CHAT, {"messages": [say("assistant", None), say("developer", "Be brief."), say("user", "two")]}),
    (CHAT, chat('é "\\')),
    (CHAT, chat('é "\\', *LATER)),
    (MESSAGES, {"messages": [say("user", [IMAGE | MARK])]}),
    (MESSAGES, {"messages": [say("user", [dict(reversed(IMAGE.items()))]), *LATER]}),
    (MESSAGES, {"messages": [say("user", [IMAGE | {"source": {"data": "BBBB"}}])]}),
    (CHAT, chat("three", prompt_cache_key="named", session_id="ignored")),
    (RESPONSES, {"input": "four", "session_id": "named"}),
    (MESSAGES, {"messages": [say("user", "five")], "metadata": {"a": [1], "user_id": "named"}}),
    (CHAT, chat("three", prompt_cache_key='{"other": "name"}')),
    ("/v1/completions", {"prompt": "p" * 1024}),
    ("/v1/completions", {"prompt": ["p" * 1024 + " and on", "another"]}),
    ("/v1/embeddings", {"input": "p" * 1023 + "q"}),
    ("/v1/completions", {"prompt": list(range(256))}),
    ("/v1/completions", {"prompt": [list(range(300)), [1]]}),
    ("/v1/completions", {"prompt": list(range(255))}),
    ("/v1/rerank", {"query": "which", "documents": ["a"]}),
    ("/score", {"text_1": "which", "text_2": ["b"]}),
]


@pytest.mark.parametrize("style", [{"separators": (",", ":"), "ensure_ascii": False}, {"indent": 2}])
def test_requests_have_one_pod_just_if_the_gate_calls_them_one_conversation(fleet, style):
    named = [conversation_of(path, body, header="") for path, body in REQUESTS]
    homes = [fleet.homes(json.dumps(body, **style).encode(), path) for path, body in REQUESTS]
    assert [*map(homes.index, homes)] == [*map(named.index, named)]
    assert len(set(named)) == 13


def test_every_route_has_affinity_and_the_pod_is_told_by_what(fleet):
    paths = [path for path, route in routes.ALLOWED.items() if route.method == "POST"]
    seen = [fleet.send({}, path, x_session_id="named", x_kvscope_route="forged") for path in paths]
    seen.append(fleet.send(chat("any", session_id="named")))
    assert len({each["pod"] for each in seen}) == 1
    assert {each["headers"]["x-kvscope-route"] for each in seen} == {"session"}
    assert fleet.send(chat("any"))["headers"]["x-kvscope-route"] == "opening"


def test_a_name_after_a_long_conversation_counts(fleet):
    turns = [say("user", 'print("a\\b")\n' * 40)] * 2400
    assert 1_500_000 < len(json.dumps(turns)) < 2_000_000
    assert fleet.homes(chat("long", *turns, prompt_cache_key="x")) == fleet.homes({"session_id": "x"})


def test_a_body_too_large_to_hold_keeps_the_pod_of_its_opening(fleet):
    large = "x" * 3_000_000
    assert fleet.homes(chat("one", say("assistant", large))) == fleet.homes(chat("one"))
    assert fleet.homes(chat(large), x_padding="y" * 999) == fleet.homes(chat(large, *LATER))


def test_one_tenant_is_spread_over_all_pods_also_behind_a_gateway(fleet):
    for headers in ({}, {"x_tenant": "acme"}):
        counts = Counter(fleet.pod(chat(f"question {n}"), **headers) for n in range(400))
        assert len(counts) == PODS and max(counts.values()) < 2 * 400 / PODS


def test_the_same_conversation_of_another_caller_is_placed_on_its_own(fleet):
    callers = [{}, {"x_tenant": "acme"}, {"x_tenant": "globex"}, {"x_tenant": "acme", "x_user": "ann"}]
    assert len({fleet.homes(chat("one"), **caller) for caller in callers}) == len(callers)
    assert len(set(fleet.homes(chat("one")))) > 1


def test_a_key_may_come_in_either_header_and_a_token_may_be_renewed(fleet):
    def homes(**options):
        return [fleet.pod(chat(name), **options) for name in CALLERS]

    def token(subject, expiry):
        return jwt.encode({"exp": expiry, "iss": "https://issuer", "sub": subject}, "s" * 32)

    assert homes(key="", x_api_key="a") == homes(key="a") == homes(key="a", x_api_key="a")
    assert homes(key=token("ann", 1)) == homes(key=token("ann", 2)) != homes(key=token("bob", 1))


def test_a_caller_spills_over_from_a_pod_that_it_crowds_and_moves_no_one_else(fleet):
    home = fleet.pod(chat("hot"), key="loud")
    neighbour = next(body for n in range(999) if fleet.pod(body := chat(str(n)), key="quiet") == home)
    guess = fleet.pod(chat("hot"), key="quiet")
    with contextlib.ExitStack() as stack:
        held = [fleet.hold(stack, chat("hot"), key="loud") for _ in range(40)]
        assert [(each["X-Pod"], each["X-Route"]) for each in held[:16]] == [(home, "opening")] * 16
        assert {each["X-Route"] for each in held[16:]} == {"spilled"}
        assert sorted(Counter(each["X-Pod"] for each in held).values()) == [8, 16, 16]
        assert fleet.pod(neighbour, key="quiet") == home
        assert fleet.pod(chat("hot"), key="quiet") == guess
    eventually(lambda: fleet.pod(chat("hot"), key="loud") == home)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('"\\[]{},: auser', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["messages", "content", "role", "text", "prompt", "metadata", "system"]), inner
        )
    ),
)


@settings(max_examples=150)
@given(value=JSON, cut=st.none() | st.integers(0, 80))
def test_any_body_reaches_a_pod_whole(fleet, value, cut):
    for body in (value, {"messages": value}, {"prompt": value}):
        assert fleet.send(json.dumps(body).encode()[:cut])["headers"]["x-kvscope-route"] == "opening"


@pytest.mark.parametrize("unit", [b"[", b'"', b'\\"', b"\\", b"1,", b'{"a":', b" ", b"{},", b"\xff\0"])
def test_a_body_of_nothing_but_marks_reaches_a_pod(fleet, unit):
    for start in (b"{", b'{"messages":[', b'{"prompt":"'):
        assert fleet.send(start + unit * (1_900_000 // len(unit)))["headers"]["x-kvscope-route"] == "opening"


def test_credentials_pass_untouched_and_the_log_has_neither_them_nor_prompts(fleet):
    secret = random.Random(0).randbytes(12).hex()
    seen = fleet.send(chat(secret), key=f" {secret}", x_api_key=secret, x_tenant="Acme, Inc")["headers"]
    seen = {name.lower(): value for name, value in seen.items()}
    assert (seen["authorization"], seen["x-api-key"]) == (f"Bearer  {secret}", secret)
    assert seen["x-tenant"] == "Acme, Inc"
    fleet.send(b'{"messages": ["' + secret.encode(), key=f"a.{secret}.c")
    metrics = fleet.http.get(fleet.router.admin + "/metrics").text
    log = fleet.router.process.log.read_text()
    assert "haproxy_backend_http_responses_total" in metrics
    assert secret not in log + metrics and "Lua" not in log
