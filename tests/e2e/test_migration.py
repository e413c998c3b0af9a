"""From a plain vLLM command to LiteLLM's teams and their bills, by the commands of the docs."""

import json
import secrets
import shlex
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx2
import openai
import pytest
import yaml

from kvscope.sandbox import observing
from kvscope.sandbox.demo.content import MODEL, download_model
from kvscope.sandbox.hub import Hub
from kvscope.sandbox.resources import policy
from tests.support import litellm
from tests.support.cli import Plugin, kvscope
from tests.support.monitoring import prometheus
from tests.support.pages import Page
from tests.support.waiting import eventually

KEY = secrets.token_urlsafe()
HEADER = "x-litellm-user_api_key_team_id"
TEAMS = {"search": "0b9f3c1e-7a52-4d0c-9c55-2f6f1d8a4e01", "support": "support"}
MORE_FLAGS = ["--block-size", "32", "--kv-cache-memory-bytes", "256M", "--sse-keep-alive-interval", "1"]


def old_server(hub):
    labels, port = {"app": "vllm"}, {"port": 8000, "targetPort": 8000}
    container = {
        "name": "vllm",
        "image": "vllm/vllm-openai:v0.11.0",
        "args": [MODEL, "--max-model-len", "2048", *MORE_FLAGS],
        "env": [{"name": "HF_ENDPOINT", "value": hub.url}],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
    }
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    for version, kind, spec in (
        ("apps/v1", "Deployment", {"selector": {"matchLabels": labels}, "template": template}),
        ("v1", "Service", {"selector": labels, "ports": [port]}),
    ):
        yield {"apiVersion": version, "kind": kind, "metadata": {"name": "vllm"}, "spec": spec}


@pytest.fixture(scope="module")
def moved(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("migration")
    with Hub(cluster.host) as hub, cluster.namespace("migration") as kubectl:
        hub.commit(MODEL, download_model(print))
        kubectl.apply(*old_server(hub))
        with Page("start/migration.md", folder, kubectl=kubectl, API_KEY=KEY) as page:
            page.run("get deployment")
            from_deployment = list(yaml.safe_load_all((folder / "chat.yaml").read_text()))
            more = {
                "chat --": f"chat --env HF_ENDPOINT={hub.url} --",
                "> chat": f"{shlex.join(MORE_FLAGS)} > chat",
            }
            notes = page.run("vllm serve", instead=more)
            text = (folder / "chat.yaml").read_text()
            assert notes in page.text and KEY not in text + notes
            engines = [found[1]["spec"]["engine"] for found in (from_deployment, [*yaml.safe_load_all(text)])]
            assert (
                engines
                == [{"blockSize": 32, "maxModelLen": 2048, "args": ["--sse-keep-alive-interval=1"]}] * 2
            )
            page.run("apply -f chat.yaml")
            assert "1/1 pods Ready" in page.inline("kvscope status")
            page.run("patch service")
            page.run("delete deployment")
            assert "acme" in page.run("key create")
        with Page("guides/litellm.md", folder, kubectl=kubectl) as page:
            page.run("litellm-gateway")
            gateway_key = page.shell('printf %s "$KVSCOPE_GATEWAY_KEY"')
        yield SimpleNamespace(kubectl=kubectl, gateway_key=gateway_key)


@pytest.fixture(scope="module")
def proxy(moved, tmp_path_factory):
    """The example, with two models that the hook does not cover, and one that is not served."""
    folder, config = tmp_path_factory.mktemp("litellm"), litellm.example_config()
    (example,) = config["model_list"]
    base, other = (f"{observing.service_url(moved.kubectl, name)}/v1" for name in ("chat", "vllm"))
    for name, change in {
        "obvious": {"api_base": other, "api_key": moved.gateway_key},
        "uncovered": {"api_base": other},
        "missing": {"model": "hosted_vllm/missing"},
    }.items():
        config["model_list"].append(
            {"model_name": name, "litellm_params": example["litellm_params"] | change}
        )
    config["litellm_settings"] |= {
        "add_user_information_to_llm_headers": True,
        "model_group_settings": {"forward_client_headers_to_llm_api": ["obvious", "uncovered"]},
    }
    with litellm.proxy(folder, config, KVSCOPE_GATEWAY_KEY=moved.gateway_key, KVSCOPE_API_BASE=base) as url:
        yield SimpleNamespace(url=url, folder=folder)


def new_messages():
    return [{"role": "user", "content": f"{secrets.randbelow(10**12):012}"}]


def client(url, key):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300)


def chat(proxy, team, messages, model=MODEL, max_tokens=2, **options):
    with client(proxy.url, f"sk-{TEAMS.get(team, team)}") as caller:
        answer = caller.chat.completions.create(
            model=model, messages=messages, max_tokens=max_tokens, **options
        )
        return [*answer][-1] if options.get("stream") else answer


def cached(answer):
    details = answer.usage.prompt_tokens_details
    return (details and details.cached_tokens) or 0


def post(proxy, team, route, body, **headers):
    headers["Authorization"] = f"Bearer sk-{TEAMS[team]}"
    url = f"{proxy.url}/v1/{route}"
    answer = httpx2.post(url, json={"model": MODEL, **body}, headers=headers, timeout=300, trust_env=False)
    assert answer.status_code == 200, answer.text
    return answer


def test_an_imported_command_serves_litellms_teams_and_usage_agrees_with_the_responses(
    moved, proxy, tmp_path
):
    messages, sums = new_messages(), defaultdict(Counter)

    def note(tenant, answer):
        tokens = {"promptTokens": answer.usage.prompt_tokens, "outputTokens": answer.usage.completion_tokens}
        sums[tenant].update(requests=1, cachedTokens=cached(answer), **tokens)
        return cached(answer) > 0

    def billed(*source, **options):
        report = kvscope("usage", "-n", moved.kubectl.namespace, *source, "-o", "json", **options)
        rows = {row["tenant"]: row for row in json.loads(report.stdout)["usage"]}
        return {name: Counter({key: row[key] for key in sums[name]}) for name, row in rows.items()}, rows

    with client(observing.service_url(moved.kubectl, "vllm"), KEY) as unchanged:
        asked = {"model": MODEL, "messages": messages, "max_tokens": 3}
        assert [note("chat", unchanged.chat.completions.create(**asked)) for _ in "12"] == [False, True]
    for team in TEAMS:
        assert not note(team, chat(proxy, team, messages))
        assert note(team, chat(proxy, team, messages, n=2))
        assert note(team, chat(proxy, team, messages, max_tokens=8, stop=[" "]))
        last = chat(proxy, team, messages, stream=True, stream_options={"include_usage": True})
        assert note(team, last)

    def the_records_agree():
        log = moved.kubectl("logs", "-l", "kvscope.dev/cache-namespace=chat", "-c", "engine", "--tail=-1")
        assert billed("-f", "-", stdin=log)[0] == sums
        return True

    def prometheus_agrees():
        assert query("kvscope_held_token_seconds_total")
        found, rows = billed("--prometheus", query.url)
        assert found == sums
        return all(row["heldTokenHours"] > 0 for row in rows.values())

    def litellm_agrees():
        records = [row for row in litellm.spend_records(proxy.folder) if row["team_id"] == "support"]
        details = [json.loads(row["metadata"])["usage_object"]["prompt_tokens_details"] for row in records]
        used = sums["support"]
        assert sum(each["cached_tokens"] for each in details) == used["cachedTokens"]
        price = used["promptTokens"] - 0.9 * used["cachedTokens"] + 4 * used["outputTokens"]
        return sum(row["spend"] for row in records) == pytest.approx(price / 1e6)

    eventually(the_records_agree)
    eventually(litellm_agrees)
    with prometheus(tmp_path, moved.kubectl.kubeconfig) as query:
        eventually(prometheus_agrees)


def test_a_caller_can_pick_its_team_in_the_obvious_set_up_and_not_with_the_hook(proxy):
    messages, forged = new_messages(), {HEADER: TEAMS["search"]}
    chat(proxy, "search", messages)
    assert cached(chat(proxy, "support", messages, "obvious", extra_body={"extra_headers": forged})) > 0
    with pytest.raises(openai.AuthenticationError):
        chat(proxy, "support", messages, "uncovered", extra_body={"extra_headers": forged})
    provider = {"custom_llm_provider": "hosted_vllm", "extra_headers": forged}
    for options in (
        {"extra_headers": forged},
        {"extra_body": {"extra_headers": forged}},
        {"extra_body": {"extra_headers": {HEADER.upper(): TEAMS["search"]}}},
        {"extra_body": {"headers": forged, "provider_specific_header": provider}},
        {"model": "missing", "extra_body": {"fallbacks": [{"model": MODEL, "extra_headers": forged}]}},
    ):
        chat(proxy, "search", messages := new_messages())
        assert [cached(chat(proxy, "support", messages, **options)) > 0 for _ in "12"] == [False, True]
    for stranger in ("", "a-team-without-a-tenant"):
        with pytest.raises(openai.PermissionDeniedError):
            chat(proxy, stranger, messages, extra_body={"extra_headers": forged})


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "messages"])
def test_on_every_route_the_team_and_no_store_get_through(moved, proxy, route):
    messages = new_messages()
    body = {
        "completions": {"prompt": messages[0]["content"] * 3, "max_tokens": 1},
        "responses": {"input": messages, "max_output_tokens": 1},
    }.get(route, {"messages": messages, "max_tokens": 1})
    body["extra_headers"] = {HEADER: TEAMS["search"]}
    answers = [
        post(proxy, "support", route, body, **{"Cache-Control": "no-store"}),
        post(proxy, "support", route, body),
        post(proxy, "support", route, body | {"cache": {"no-store": True}}),
        post(proxy, "support", route, body | {"stream": True}),
    ]
    cli, ids = Plugin(moved.kubectl), [answer.headers["x-litellm-call-id"] for answer in answers]
    records = eventually(
        lambda: [cli.json("explain", each)["requests"][0]["record"] for each in ids], timeout=30
    )
    assert {(record["tenant"], record["principal"]) for record in records} == {("support", "ann")}
    assert [record["reason"] for record in records] == ["bypassed", "cold", "bypassed", "complete"]
    if route == "chat/completions":
        assert answers[1].headers["llm_provider-cache-status"].endswith("detail=cold")


def test_a_team_moves_to_its_own_budget_warm_and_past_it_takes_the_model_from_no_other(moved, proxy):
    chat(proxy, "search", messages := new_messages())
    budget = {"maxConcurrent": 1, "maxQueued": 0}
    moved.kubectl.apply(policy("own", cache="chat", tenants=["search"], priority=1, budget=budget))
    moved.kubectl.wait_ready("sharingpolicy/own")
    assert cached(chat(proxy, "search", messages)) > 0

    def status(_):
        try:
            chat(proxy, "search", new_messages(), max_tokens=16, extra_body={"num_retries": 0})
        except openai.RateLimitError as error:
            return "cooldown" if "cooldown" in error.message else 429
        return 200

    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(status, range(6))) == {200, 429}
    assert chat(proxy, "support", new_messages(), extra_body={"num_retries": 0}).choices


def test_a_client_with_a_trailing_slash_and_a_placeholder_key_is_kept_alive_while_it_waits(moved):
    moved.kubectl.patch("sharingpolicy/chat", {"spec": {"budget": {"maxConcurrent": 1}}})
    moved.kubectl.wait_ready("sharingpolicy/chat")
    headers = {"Authorization": f"Bearer {KEY}", "x-api-key": "placeholder"}
    url = f"{observing.service_url(moved.kubectl, 'vllm')}/v1/completions/"
    body = {"model": MODEL, "prompt": "a", "stream": True, "ignore_eos": True}
    with (
        httpx2.Client(headers=headers, timeout=300, trust_env=False) as http,
        http.stream("POST", url, json=body | {"max_tokens": 2000}) as first,
    ):
        running = first.iter_lines()
        next(line for line in running if line.startswith("data:"))
        with http.stream("POST", url, json=body | {"max_tokens": 1}) as second:
            lines = second.iter_lines()
            assert next(lines).startswith(":") and second.headers["cache-status"].endswith("pending")
            first.close()
            assert "data: [DONE]" in lines
