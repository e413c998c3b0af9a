"""The router example in front of a live pod."""

import anthropic
import httpx2
import openai
import pytest

from tests.e2e.site import MODEL, new_prompt
from tests.support.router import router


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("router")


@pytest.fixture(scope="module")
def url(site, folder):
    with router(site.kubectl, folder, service_url=site.url) as url:
        yield url


@pytest.fixture(scope="module")
def tenants(site):
    return site.admitted(2)


def test_credentials_and_explanations_pass_through(site, url, tenants, folder):
    (a, b), prompt = tenants, new_prompt()
    assert site.ask(a, prompt, url=url).reason == "cold"
    again = site.ask(a, prompt, url=url)
    assert (again.cached, again.reason) == (256, "complete")
    assert site.ask(b, prompt, url=url).cached == 0
    assert site.ask(a, prompt, url=url, extra_headers={"Cache-Control": "no-store"}).reason == "bypassed"
    assert site.ask(a, prompt, url=url, extra_body={"cache_salt": "narrower"}).cached == 0
    with pytest.raises(openai.AuthenticationError):
        site.ask("nobody", prompt, url=url)
    logs = "".join(log.read_text() for log in folder.glob("*.log"))
    assert prompt[:32] not in logs and site.keys[a] not in logs


def test_chat_is_rendered_as_without_the_router(site, url, tenants):
    """The router parses and rewrites a chat, and a reordered tool would miss a public prefix."""
    tool = {
        "name": "f",
        "parameters": {"type": "object", "properties": {"z": {}, "a": {}}},
        "description": "F",
    }
    chat = {
        "model": MODEL,
        "messages": [{"role": "user", "content": new_prompt()}],
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": "none",
        "max_tokens": 1,
    }
    direct = site.client(tenants[0]).chat.completions.create(**chat).usage
    streamed = site.client(tenants[0], url=url).chat.completions.create(
        **chat, stream=True, stream_options={"include_usage": True}
    )
    salted = site.client(tenants[0], url=url).chat.completions.create(**chat, extra_body={"cache_salt": "x"})
    assert salted.usage.prompt_tokens_details.cached_tokens == 0
    assert (
        list(streamed)[-1].usage.prompt_tokens_details.cached_tokens == (direct.prompt_tokens - 1) // 32 * 32
    )


def test_the_other_apis_pass_through(site, url, tenants):
    client = site.client(tenants[0], url=url)
    assert MODEL in [model.id for model in client.models.list()]
    assert client.responses.create(model=MODEL, input="Hello", max_output_tokens=16).usage.input_tokens
    claude = anthropic.Anthropic(base_url=url, api_key=site.keys[tenants[0]], max_retries=0)
    assert claude.messages.create(
        model=MODEL, messages=[{"role": "user", "content": "Hi"}], max_tokens=1
    ).usage


@pytest.mark.parametrize(
    "path", ["/add_worker", "/remove_worker", "/workers", "/list_workers", "/flush_cache"]
)
def test_callers_cannot_reach_the_routers_admin_routes(url, path):
    for method in ("GET", "POST"):
        answer = httpx2.request(method, url + path, trust_env=False)
        assert answer.json()["error"]["code"] == "credential_missing"
