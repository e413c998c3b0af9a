"""The demo's first seven scenes, with the `openai` client and real vLLM on the tiny model."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from kvscope.sandbox import observing, resources
from kvscope.sandbox.kubectl import KubectlError
from kvscope_runtime.contract.pod import SERVING_PORT
from tests.e2e.site import ADAPTER, CACHE, MODEL, POOL_TOKENS, new_prompt
from tests.support.waiting import eventually

ENGINE_ROUTES = [
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"),
    *("/invocations", "/score", "/v1/score", "/rerank", "/pooling", "/classify", "/inference/v1/generate"),
]


def test_1_kubectl_shows_the_commit_the_version_and_the_ready_pods(site):
    site.admitted(1)

    table = site.kubectl("get", "kvscope")

    rows = {row[0].split(".")[0]: row for row in map(str.split, table.splitlines()) if row and "/" in row[0]}
    assert rows.keys() == {"model", "adapter", "tenant", "sharingpolicy", "cachenamespace"}
    assert f"main@{site.hub.repository(f'example/{MODEL}').branches['main']}" in rows["model"]
    assert {str(site.status()["version"]), "1/1", "True"} <= set(rows["cachenamespace"])


@pytest.mark.parametrize("salt", [None, "known-to-both"])
def test_2_a_tenant_hits_its_own_prompt_and_never_anothers(site, salt):
    alice, bob = site.admitted(2)
    prompt, body = new_prompt(), {"cache_salt": salt}
    posing = {"X-Tenant": alice, "X-Kvscope-Tenant": alice, "X-Cache-Salt": "known-to-both"}

    first, repeat = site.ask(alice, prompt, extra_body=body), site.ask(alice, prompt, extra_body=body)
    other = site.ask(bob, prompt, extra_body=body, extra_headers=posing)

    assert [(a.cached, a.reason) for a in (first, repeat, other)] == [
        (0, "cold"),
        (256, "complete"),
        (0, "cold"),
    ]
    assert repeat.is_from(site.resolved_files(f"model/{MODEL}"))


def test_2_members_of_a_group_hit_each_other_when_streaming_chat(site):
    web, mobile = site.admitted(2, scope="Group")
    (outsider,) = site.admitted(1)
    messages = [{"role": "user", "content": new_prompt(256)}]

    def cached(tenant):
        *_, last = site.client(tenant).chat.completions.create(
            model=MODEL, messages=messages, max_tokens=4, stream=True, stream_options={"include_usage": True}
        )
        return last.usage.prompt_tokens_details.cached_tokens

    assert [cached(web), cached(mobile), cached(outsider)] == [0, 256, 0]


def test_2_no_key_gets_401_on_every_route_that_can_run_the_engine(site):
    with httpx2.Client(base_url=site.url, timeout=60) as client:
        body = {"model": MODEL, "prompt": "hello"}
        statuses = {route: client.post(route, json=body).status_code for route in ENGINE_ROUTES}

    assert statuses == dict.fromkeys(ENGINE_ROUTES, 401)


def test_2_a_tenant_gets_403_until_a_policy_selects_it(site):
    (tenant,) = site.tenants(1)
    site.kubectl.wait_ready(f"tenant/{tenant}")

    with pytest.raises(openai.PermissionDeniedError):
        site.ask(tenant, new_prompt())

    site.admit([tenant])
    assert site.ask(tenant, new_prompt()).text


def test_3_neither_side_hits_the_old_state_after_a_member_leaves(site):
    stays, leaves = site.admitted(2)
    group = site.admit([stays, leaves], scope="Group", priority=1)
    prompt, restarts = new_prompt(), site.restarts()
    assert [site.ask(tenant, prompt).cached for tenant in (stays, leaves)] == [0, 256]

    site.kubectl.patch(f"sharingpolicy/{group}", {"spec": {"tenants": [stays]}})
    site.kubectl.wait_ready(f"sharingpolicy/{group}")

    assert [site.ask(tenant, prompt).cached for tenant in (leaves, stays)] == [0, 0]
    assert [site.ask(tenant, prompt).cached for tenant in (leaves, stays)] == [256, 256]
    assert site.restarts() == restarts


def test_4_a_moved_adapter_misses_answers_rightly_and_leaves_the_base_warm(site):
    (tenant,) = site.admitted(1)
    prompt, restarts = new_prompt(), site.restarts()
    model, old = site.resolved_files(f"model/{MODEL}"), site.resolved_files(f"adapter/{ADAPTER}")
    site.ask(tenant, prompt)
    site.ask(tenant, prompt, model=ADAPTER)
    before = site.ask(tenant, prompt, model=ADAPTER)
    assert before.cached == 256
    assert before.is_from(model, old)

    commit = site.commit(ADAPTER)
    site.follow(f"adapter/{ADAPTER}", commit)

    after = site.ask(tenant, prompt, model=ADAPTER)
    assert (after.cached, after.reason) == (0, "adapter-changed")
    assert after.is_from(model, site.files[commit])
    assert not after.is_from(model, old)
    assert site.ask(tenant, prompt).cached == 256
    assert site.restarts() == restarts


def test_5_a_readme_commit_found_by_polling_rolls_nothing(site):
    (tenant,) = site.admitted(1)
    prompt, restarts, version = new_prompt(), site.restarts(), site.status()["version"]
    files = site.resolved_files(f"model/{MODEL}")
    site.ask(tenant, prompt)
    site.kubectl.patch(f"model/{MODEL}", {"spec": {"interval": "1s"}})
    site.kubectl.wait_ready(f"model/{MODEL}")

    commit = site.hub.commit(f"example/{MODEL}", {"README.md": b"Reworded."})
    site.files[commit] = files

    eventually(lambda: observing.serves(site.kubectl.get(f"model/{MODEL}"), commit))
    site.kubectl.patch(f"model/{MODEL}", {"spec": {"interval": "1h"}})
    site.kubectl.wait_ready(f"model/{MODEL}")
    # A policy that is enforced now shows that the operator has planned with the new commit.
    site.admitted(1)
    assert (site.status()["version"], site.restarts()) == (version, restarts)
    assert site.ask(tenant, prompt).cached == 256


def test_5_new_weights_roll_and_a_later_pod_gets_the_same_content(site):
    (tenant,) = site.admitted(1)
    prompt, old_pods, version = new_prompt(), site.restarts(), site.status()["version"]
    site.ask(tenant, prompt)

    pinned = site.commit(MODEL)
    site.follow(f"model/{MODEL}", pinned)
    site.settle(version=version + 1)

    assert any("weights" in event for event in observing.events(site.kubectl, CACHE))
    assert old_pods.keys().isdisjoint(site.restarts())

    site.commit(MODEL)
    site.scale(2)

    answers = [
        site.ask(tenant, prompt, url=f"http://{pod['status']['podIP']}:{SERVING_PORT}") for pod in site.pods()
    ]
    assert [(answer.cached, answer.is_from(site.files[pinned])) for answer in answers] == [(0, True)] * 2
    site.hub.repository(f"example/{MODEL}").branches["main"] = pinned
    site.scale(1)


@pytest.mark.parametrize("eviction", ["LRU", "Adaptive"])
def test_6_a_guarantee_keeps_its_tokens_through_a_flood(site, eviction):
    site.kubectl.patch(f"cachenamespace/{CACHE}", {"spec": {"cache": {"eviction": eviction}}})
    site.settle(version=site.status()["version"])
    (guaranteed,) = site.admitted(1, budget={"guaranteed": 1024})
    unguarded, flooder = site.admitted(2)
    prompt = new_prompt(1025)
    for tenant in (guaranteed, unguarded):
        site.ask(tenant, prompt)

    with ThreadPoolExecutor(4) as pool:
        flood = [new_prompt(1024) for _ in range(3 * POOL_TOKENS // 1024)]
        assert all(answer.text for answer in pool.map(lambda text: site.ask(flooder, text), flood))

    assert site.ask(guaranteed, prompt).cached == 1024
    if eviction == "LRU":
        lost = site.ask(unguarded, prompt)
        assert (lost.cached, lost.reason) == (0, "evicted")


def test_7_a_bad_spec_is_refused_with_the_name_of_the_field(site):
    with pytest.raises(KubectlError, match=r"spec\.budget\.guaranteed.*0% to 100%"):
        site.kubectl.apply(resources.policy("bad", cache=CACHE, tenants=["a"], budget={"guaranteed": "120%"}))


@pytest.mark.parametrize(
    ("repository", "secret", "advice"),
    [
        ("misspelt", None, "check that it exists"),
        ("private", "stale-token", "credentials"),
        (MODEL, "forgotten", "forgotten"),
    ],
    ids=["unknown repo", "refused token", "missing Secret"],
)
def test_7_a_broken_source_says_what_to_do_and_serving_goes_on(site, repository, secret, advice):
    (tenant,) = site.admitted(1)
    prompt, restarts, model = new_prompt(), site.restarts(), f"model/{MODEL}"
    resolved = site.kubectl.get(model)["status"]["resolved"]
    site.ask(tenant, prompt)
    site.hub.repository("example/private").token = "the-right-token"
    site.kubectl.apply(resources.secret("stale-token", token="the-wrong-token"))

    site.kubectl.patch(
        model, {"spec": {"source": site.source(repository) | {"secretRef": secret and {"name": secret}}}}
    )
    try:
        site.kubectl("wait", "--for=condition=Ready=False", "--timeout=120s", model)
        broken = site.kubectl.get(model)

        assert advice in observing.condition(broken)["message"]
        assert "the-wrong-token" not in str(broken)
        assert broken["status"]["resolved"] == resolved
        assert site.ask(tenant, prompt).cached == 256
    finally:
        site.kubectl.patch(model, {"spec": {"source": site.source(MODEL) | {"secretRef": None}}})
    site.kubectl.wait_ready(model)
    assert site.restarts() == restarts
