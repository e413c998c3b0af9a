"""The router in front of live pods. Only `make test-router` runs the tests that start more engines."""

import base64
import contextlib
import os
import ssl

import anthropic
import httpx2
import openai
import pytest

from kvscope.api import names
from kvscope.sandbox import observing
from kvscope.sandbox.certificates import write_certificate
from tests.e2e.site import CACHE, MODEL, new_prompt, serving
from tests.e2e.test_traffic import steady_traffic
from tests.support.monitoring import DASHBOARD, ROUTER_PANELS, interpolate, prometheus
from tests.support.waiting import eventually

more_engines = pytest.mark.skipif("KVSCOPE_TEST_ROUTER" not in os.environ, reason="run make test-router")
ROUTER = f"--selector={names.ROUTER}={CACHE}"


def routers(site):
    return site.kubectl.get("pods", ROUTER)["items"]


def await_router(site):
    eventually(lambda: site.status()["router"] == {"readyReplicas": 2, "inService": True})


@contextlib.contextmanager
def routed(site):
    def route(affinity):
        site.kubectl.patch(f"cachenamespace/{CACHE}", {"spec": {"routing": {"affinity": affinity}}})

    route("Conversation")
    try:
        await_router(site)
        yield
    finally:
        route("None")
        eventually(lambda: f"{CACHE}-direct" not in site.kubectl("get", "services", "-oname"))


def talk(site, tenant, opening):
    """Two turns on each API, with no header of ours. Gives what each second turn reused."""
    client = site.client(tenant)
    claude = anthropic.Anthropic(base_url=site.url, api_key=site.keys[tenant], max_retries=0)
    claude = claude.with_options(default_headers={"Connection": "close"})

    def chat(turns):
        usage = client.chat.completions.create(model=MODEL, messages=turns, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    def respond(turns):
        usage = client.responses.create(model=MODEL, input=turns, max_output_tokens=16).usage
        return usage.input_tokens_details.cached_tokens

    def message(turns):
        return claude.messages.create(model=MODEL, messages=turns, max_tokens=1).usage.cache_read_input_tokens

    reused = []
    for api in (chat, respond, message):
        messages = [{"role": "user", "content": api.__name__ + opening}]
        assert not api(messages)
        reused.append(
            api([*messages, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "?"}])
        )
    return reused


def test_it_is_turned_on_and_off_under_streams_and_the_tools_know_it(site, tmp_path):
    (a, b, steady), prompt, pods = site.admitted(3), new_prompt(), site.restarts()
    chosen = {"namespace": site.kubectl.namespace, "cache_namespace": CACHE, "tenant": steady}
    with steady_traffic(site, steady) as (answers, flowing):
        flowing()
        with routed(site), prometheus(tmp_path, site.kubectl.kubeconfig) as query:
            eventually(lambda: "routed by opening" in site.kvscope("explain", answers[-1].request_id))
            assert (site.ask(a, prompt).cached, site.ask(a, prompt).cached) == (0, 256)
            assert site.ask(b, prompt).cached == 0
            with pytest.raises(openai.AuthenticationError):
                site.ask("nobody", "x" * 3_000_000)
            assert all(talk(site, a, new_prompt()))

            assert "Router  keeps each conversation on one pod" in site.kvscope("status")
            assert "% by opening" in site.kvscope("top", "--once", "--direct")
            panels = [panel for panel in DASHBOARD["panels"] if panel["title"] in ROUTER_PANELS]
            assert len(panels) == len(ROUTER_PANELS)
            for panel in panels:
                eventually(lambda panel=panel: query(interpolate(panel["targets"][0]["expr"], **chosen)))
            logs = site.kubectl("logs", ROUTER, "--tail=-1")
            assert "is UP" in logs and prompt[:32] not in logs and site.keys[a] not in logs
        flowing()
    assert site.restarts() == pods and not routers(site)
    print(f"{len(answers)} streams while the router came and went, none lost")


@pytest.fixture(scope="module")
def pair(cluster):
    with serving(cluster, "routed", replicas=2, routing={"affinity": "Conversation"}) as site:
        await_router(site)
        yield site


@more_engines
def test_conversations_stay_on_one_of_two_pods_and_verify_passes(pair):
    (tenant,) = pair.admitted(1)
    assert all(reused for _ in range(8) for reused in talk(pair, tenant, new_prompt()))
    *pods, router = pair.verify()
    assert len(pods) == 2 and router["checks"]["affinity"]["hits"] == 32
    (service,) = pair.verify(f"--url={pair.url}", "--pools=2", "--dtype=float32")
    assert service["checks"]["own-scope"]["pools"] == 2


@more_engines
def test_streams_run_through_rolls_of_the_router_and_the_pods_and_a_scale_down(pair):
    (tenant,), before = pair.admitted(1), {pod["metadata"]["name"] for pod in routers(pair)}
    with steady_traffic(pair, tenant) as (answers, flowing):
        flowing()
        pair.kubectl.patch(f"cachenamespace/{CACHE}", {"spec": {"rollout": {"drainTimeout": "90s"}}})
        pair.follow(f"model/{MODEL}", pair.commit(MODEL))
        pair.settle(version=2, pods=2)
        eventually(lambda: not before & {pod["metadata"]["name"] for pod in routers(pair)})
        flowing()
        pair.scale(1)
        flowing()
        pair.follow(f"model/{MODEL}", pair.commit(MODEL))
        pair.settle(version=3, pods=1)
        flowing()
    assert pair.status()["router"]["inService"]
    print(f"{len(answers)} streams through two rolls and a scale-down, none lost")


@more_engines
def test_it_serves_https_and_calls_the_pod_over_it(pair, tmp_path):
    (tenant,), certificate, key = pair.admitted(1), tmp_path / "tls.crt", tmp_path / "tls.key"
    write_certificate(certificate=certificate, key=key)
    data = {path.name: base64.b64encode(path.read_bytes()).decode() for path in (certificate, key)}
    metadata = {"name": "tls", "labels": {names.WATCH: names.WATCH_USER}}
    pair.kubectl.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})
    tls = {"replicas": 1, "service": {"tls": {"secretRef": {"name": "tls"}}}}
    pair.kubectl.patch(f"cachenamespace/{CACHE}", {"spec": tls})
    pair.settle(version=pair.status()["version"])
    pair.kubectl("rollout", "status", f"deployment/{CACHE}-haproxy", "--timeout=120s")
    eventually(lambda: [*map(observing.is_ready, routers(pair))] == [True, True])
    with httpx2.Client(verify=ssl.create_default_context(cafile=certificate), trust_env=False) as http:
        answer = http.post(
            pair.url.replace("http:", "https:") + "/v1/completions",
            json={"model": MODEL, "prompt": new_prompt(), "max_tokens": 1},
            headers={"x-api-key": pair.keys[tenant]},
            extensions={"sni_hostname": "localhost"},
            timeout=60,
        ).raise_for_status()
    assert "routed by opening" in pair.kvscope("explain", answer.headers["X-Request-Id"])
