import asyncio
import json
import logging
import time

import pytest

from kvscope_runtime.contract.engine import CacheStats, Outcome, TierStats
from kvscope_runtime.gate.access import fields, routes
from kvscope_runtime.gate.access.call import CURRENT
from kvscope_runtime.gate.http import body
from kvscope_runtime.gate.http.middleware import DRAIN_GRACE
from kvscope_runtime.gate.telemetry import metrics, redaction
from tests.support import bundles

REFUSED_PATHS = " ".join(routes.REFUSED.values()).replace("*", "x").split()
NEAR_MISSES = ["/v1/completions//", "//v1/completions", "/V1/completions", "/v1/completions;x", "/health/x"]


def code(response):
    return response.status_code, response.json()["error"]["code"]


async def test_without_a_key_every_route_is_401(bench):
    for path in [*routes.ALLOWED, *REFUSED_PATHS, "/nowhere"]:
        response = await bench.post(None, path)
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer"), path
    assert bench.seen == []


async def test_a_caller_may_ask_only_for_a_tier_that_the_pod_has(bench):
    bench.pod.cache.stats = CacheStats(1, 1, {}, 0, {}, 1.0, 0, {}, tiers={"memory": TierStats(1, {})})
    for tier in ("disk", "none"):
        refused = await bench.post(headers={"Cache-Control": f"kvscope-tier={tier}"})
        assert (code(refused), "kvscope-tier" in refused.text) == ((400, "header_invalid"), True)
    await bench.post(headers={"Cache-Control": "kvscope-tier=memory"})
    assert [seen["stamp"].from_tier for seen in bench.seen] == ["memory"]


async def test_only_allowed_routes_reach_the_engine(bench):
    for path in REFUSED_PATHS:
        assert code(await bench.post("a", path)) == (403, "route_refused"), path
    for path in NEAR_MISSES:
        assert code(await bench.post("a", f"http://pod{path}")) == (404, "route_unknown"), path
    assert code(await bench.post("a", "/v1/models")) == (405, "method_not_allowed")
    assert bench.seen == []
    assert (await bench.post("a")).status_code == 200


async def test_a_tenant_that_no_policy_selects_gets_403_in_its_apis_format(bench):
    bench.apply(tenants={"a": bundles.tenant("a", None), "b": bundles.tenant("b", "tenant/gone")})
    assert code(await bench.post("a")) == code(await bench.post("b")) == (403, "tenant_not_admitted")
    anthropic = (await bench.post("a", "/v1/messages")).json()
    assert (anthropic["type"], anthropic["error"]["type"]) == ("error", "permission_error")
    assert (bench.records[0]["tenant"], bench.records[0]["status"]) == ("a", 403)


@pytest.mark.parametrize("name", [*fields.REFUSED, "brand_new"])
async def test_a_field_that_cannot_be_isolated_is_refused_unless_it_asks_for_nothing(bench, name):
    refused = await bench.post(**{name: {"x": 1}})
    assert (code(refused), refused.json()["error"]["param"]) == ((400, "field_refused"), name)
    assert (await bench.post(prompt="p", **{name: None})).status_code == 200
    assert json.loads(bench.seen[0]["body"]) == {"prompt": "p"}


async def test_the_engine_sees_only_the_last_of_a_repeated_field_as_the_gate_did(bench):
    await bench.post(content=b'{"priority": 9, "prompt": "p", "priority": 0, "not_vllms": 1}')
    assert bench.seen[0]["body"] == b'{"prompt": "p"}'


async def test_a_plain_body_passes_untouched_and_headers_are_filtered(bench):
    content = b'\xef\xbb\xbf{ "prompt":\r\n"p" }\r\n'
    sent = {"X-Vllm-Priority": "-9", "X-Session-ID": "s", "traceparent": "00-1", "X-Request-Id": "mine"}
    response = await bench.post(content=content, headers=sent)
    (seen,) = bench.seen
    assert seen["body"] == content
    assert seen["headers"].keys() == {b"host", b"accept", b"traceparent", b"content-length", b"x-request-id"}
    assert response.headers["x-request-id"] == "mine" != seen["headers"][b"x-request-id"].decode()


@pytest.mark.parametrize("given", ['a"b', "a b", "x" * 129])
async def test_a_request_id_that_is_not_plain_is_replaced(bench, given):
    response = await bench.post(headers={"X-Request-Id": given})
    assert response.headers["x-request-id"] == bench.records[0]["request_id"] != given


@pytest.mark.parametrize("field", ["model", "cache_salt", "session_id"])
async def test_a_scoped_field_must_be_text(bench, field):
    assert code(await bench.post(**{field: ["tiny"]})) == (400, "body_invalid")
    assert code(await bench.post(**{field: "x" * 513})) == (400, "body_invalid")


async def test_a_body_is_not_read_before_its_sender_is_admitted_or_when_it_is_too_large(bench):
    async def unread():
        raise AssertionError("the body was read")
        yield

    assert (await bench.post(None, content=unread())).status_code == 401
    announced = {"Content-Length": str(body.MAX_BYTES + 1)}
    assert code(await bench.post(content=unread(), headers=announced)) == (413, "body_too_large")


async def test_a_body_of_unknown_length_is_read_only_to_the_limit(bench):
    async def endless():
        while True:
            yield bytes(1 << 20)

    assert code(await bench.post(content=endless())) == (413, "body_too_large")


@pytest.mark.parametrize(
    "headers",
    [{"X-Big": "x" * 66000}, {f"X-{n}": "1" for n in range(201)}, {"X-Evidence-Revisions": "x" * 1025}],
    ids=["bytes", "count", "evidence"],
)
async def test_headers_past_a_limit_get_431(bench, headers):
    assert code(await bench.post(headers=headers)) == (431, "headers_too_large")


async def test_a_slow_upload_does_not_outlast_a_revocation(bench):
    async def slowly():
        yield b"{"
        bench.apply(**bundles.private("b"))
        yield b"}"

    assert code(await bench.post(content=slowly())) == (401, "credential_invalid")


async def test_a_new_policy_ends_only_the_calls_that_it_would_refuse(bench):
    inside, go_on = asyncio.Barrier(4), asyncio.Event()

    async def waiting(*asgi):
        await inside.wait()
        await go_on.wait()
        await bench.one_prompt(*asgi)

    bench.app = waiting
    bench.apply(**bundles.private("gone", "kept", "moved"))
    calls = asyncio.gather(*map(bench.post, ["gone", "kept", "moved"]))
    await inside.wait()
    changed = bundles.group("new", "kept", "heir")
    changed["tenants"]["heir"] = bundles.tenant("moved", "group/new")
    bench.apply(**changed)
    go_on.set()
    assert [response.status_code for response in await calls] == [401, 200, 401]
    assert {cut.args[0].caller.tenant for cut in bench.engine.cut.call_args_list} == {"gone", "moved"}


@pytest.mark.parametrize(("refused", "status"), [(False, 200), (True, 429)])
async def test_a_stream_is_held_until_its_outcome(bench, refused, status):
    async def streaming(connection, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"created ", "more_body": True})
        CURRENT.get().note(Outcome(100, 96, 0, "complete", refused=refused))
        await send({"type": "http.response.body", "body": b"token", "more_body": True})
        await send({"type": "http.response.body"})

    bench.app = streaming
    response = await bench.post()
    assert (response.status_code, response.text == "created token") == (status, not refused)
    assert ("detail=complete" in response.headers["cache-status"]) == (not refused)


async def test_a_crash_is_answered_and_logged_without_its_message(bench, caplog, request):
    async def crashing(*_):
        prompt = "top " + "secret"
        logging.getLogger("vllm").warning("Cannot parse %r after %d tokens", prompt, 7)
        raise ValueError(prompt)

    factory = logging.getLogRecordFactory()
    request.addfinalizer(lambda: logging.setLogRecordFactory(factory))
    redaction.install()
    bench.app = crashing
    assert code(await bench.post()) == (500, "engine_error")
    assert "after 7 tokens" in caplog.text
    assert "in crashing" in caplog.text
    assert "top secret" not in caplog.text


async def test_a_pod_cut_off_for_too_long_stops_until_it_is_confirmed(bench):
    bench.pod.policy._confirmed = float("-inf")  # As in a container that has just restarted.
    bench.apply(**bundles.private("a"), issued_at=time.time() - 61, max_policy_age=60)
    assert code(await bench.post()) == (503, "policy_stale")
    assert (await bench.http.get("/health")).status_code == 503
    bench.pod.policy.confirm(bench.pod.policy.serial + 1, wait=0)
    assert "maxPolicyAge" in bench.pod.report().problem
    bench.pod.policy.confirm(bench.pod.policy.serial, wait=0)
    assert (await bench.post()).status_code == 200


async def test_a_draining_pod_admits_requests_only_for_a_while(bench):
    bench.pod.life.draining_since = time.monotonic()
    assert (await bench.post()).status_code == 200
    bench.pod.life.draining_since -= DRAIN_GRACE + 1
    assert code(await bench.post()) == (503, "shutting_down")


async def test_an_unknown_path_stays_out_of_the_record(bench):
    await bench.post("a", "/my-secret")
    assert "secret" not in json.dumps(bench.records)


async def test_series_are_bounded_and_no_count_is_lost(bench, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_LABELS", 3)
    bench.apply(**bundles.private(*"abcdef"))
    for tenant in "abcdefa":
        await bench.post(tenant)
    (family,) = (each for each in bench.metrics.collect() if each.name == "kvscope_requests")
    counts = {sample.labels["tenant"]: sample.value for sample in family.samples}
    assert counts == {"a": 2, "b": 1, "c": 1, metrics.OTHER: 3}


@pytest.mark.parametrize(("said", "recorded"), [("spilled", "spilled"), ("a caller's own text", None)])
async def test_the_routers_word_is_recorded_and_no_other(bench, said, recorded):
    await bench.post(headers={"X-Kvscope-Route": said})
    assert bench.records[0].get("routed") == recorded
