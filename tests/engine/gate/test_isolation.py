"""Who hits whose state, on real vLLM."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvscope_runtime.contract.bundle import PublicPrefix
from tests.support import bundles
from tests.support.engine import BLOCK, cached, reason, text
from tests.support.models import tiny_adapter
from tests.support.waiting import eventually

NO_STORE = {"Cache-Control": "no-store"}


def user(prompt):
    return [{"role": "user", "content": prompt}]


BODIES = {
    "/v1/completions": lambda prompt: {"prompt": prompt, "max_tokens": 2},
    "/v1/chat/completions": lambda prompt: {"messages": user(prompt), "max_tokens": 2},
    "/v1/responses": lambda prompt: {"input": prompt, "max_output_tokens": 2},
    "/v1/messages": lambda prompt: {"messages": user(prompt), "max_tokens": 2},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_repeat_hits_and_another_tenant_misses(pod, path, stream):
    body = BODIES[path](text(300)) | {"stream": stream}
    first, repeat, other = (pod.post(tenant, path, body) for tenant in "aab")
    assert first.headers["cache-status"] == "kvscope; fwd=miss; detail=cold"
    assert repeat.headers["cache-status"] == "kvscope; hit; detail=complete"
    assert other.headers["cache-status"] == "kvscope; fwd=miss; detail=cold"
    assert pod.record(repeat)["matched_tokens"] >= 288
    assert pod.record(other)["matched_tokens"] == 0


def test_a_client_salt_or_header_only_narrows(pod):
    prompt = text(257)
    pod.complete("a", prompt, cache_salt="mine")
    assert cached(pod.complete("a", prompt, cache_salt="mine")) == 256
    assert cached(pod.complete("a", prompt, cache_salt="another")) == 0
    assert cached(pod.complete("a", prompt)) == 0
    posing = {"X-Tenant": "a", "kvscope-stamp": "[1]", "X-Session-ID": "a"}
    assert cached(pod.complete("b", prompt, cache_salt="mine", headers=posing)) == 0
    assert cached(pod.complete("b", prompt, cache_salt=pod.bundle.scopes["tenant/a"].secret)) == 0


def test_concurrent_requests_keep_their_own_scopes(pod):
    names = [f"t{number}" for number in range(24)]
    pod.apply(**bundles.private(*names))
    prompt, paths = text(200), list(BODIES) * 6

    def ask(name, path):
        return reason(pod.post(name, path, BODIES[path](prompt) | {"stream": True}))

    with ThreadPoolExecutor(len(names)) as pool:
        assert set(pool.map(ask, names, paths)) == {"cold"}
        assert set(pool.map(ask, names, paths)) == {"complete"}


def test_a_group_shares_until_a_member_leaves(pod):
    prompt = text(257)
    pod.apply(**bundles.group("acme", "a", "b"))
    pod.complete("a", prompt)
    assert cached(pod.complete("b", prompt)) == 256
    rotations = pod.metric("kvscope_rotations_total", cause="epoch")

    pod.apply(**bundles.merged(bundles.group("acme", "a"), bundles.private("b")))
    stayer, leaver = pod.complete("a", prompt), pod.complete("b", prompt)
    assert (cached(stayer), reason(stayer), cached(leaver)) == (0, "rotated", 0)
    assert cached(pod.complete("a", prompt)) == 256
    eventually(lambda: pod.metric("kvscope_rotations_total", cause="epoch") == rotations + 1)


@pytest.mark.parametrize(("kind", "colleague"), [("Tenant", 256), ("Principal", 0)])
def test_principals_share_unless_the_scope_is_principal(pod, kind, colleague):
    pod.apply(**bundles.private("a", kind=kind, principals=["main", "other"]))
    prompt = text(257)
    pod.complete("a", prompt)
    assert cached(pod.complete("a", prompt)) == 256
    assert cached(pod.complete("a", prompt, headers=pod.headers("a", "other"))) == colleague


def test_scope_none_and_no_store_neither_read_nor_fill(pod):
    pod.apply(**bundles.merged(bundles.private("a"), bundles.private("b", kind="None")))
    prompt = text(257)
    for response in pod.complete("b", prompt), pod.complete("b", prompt):
        assert response.headers["cache-status"] == "kvscope; fwd=bypass; detail=bypassed"
        assert cached(response) == 0
    pod.complete("a", prompt, headers=NO_STORE)
    assert [cached(pod.complete("a", prompt)) for _ in range(2)] == [0, 256]
    assert cached(pod.complete("a", prompt, headers=NO_STORE)) == 0


def test_a_scope_rotates_on_schedule_with_no_new_bundle(pod):
    pod.apply(**bundles.private("a", rotate_every=2))
    prompt = text(257)
    eventually(lambda: cached(pod.complete("a", prompt)) == 256)
    turned = time.monotonic() + 2
    eventually(lambda: time.monotonic() > turned)
    later = pod.complete("a", prompt)
    assert (cached(later), reason(later)) == (0, "rotated")
    eventually(lambda: pod.metric("kvscope_rotations_total", cause="schedule"))


@pytest.mark.parametrize(
    ("path", "build", "prompts"),
    [
        ("/v1/completions", lambda p: {"prompt": p, "n": 3, "temperature": 1}, 1),
        ("/v1/completions", lambda p: {"prompt": p, "n": 2, "use_beam_search": True}, 1),
        ("/v1/completions", lambda p: {"prompt": [p, p[::-1]]}, 2),
        ("/v1/chat/completions/batch", lambda p: {"messages": [user(p), user(p[::-1])]}, 2),
    ],
    ids=["samples", "beams", "prompts", "chats"],
)
def test_every_engine_request_of_one_call_is_scoped(pod, path, build, prompts):
    body = build(text(257)) | {"max_tokens": 3}
    first, repeat, other = (pod.record(pod.post(tenant, path, body)) for tenant in "aab")
    assert [each["status"] for each in (first, repeat, other)] == [200] * 3
    assert 256 * prompts <= repeat["matched_tokens"] < repeat["prompt_tokens"] < 320 * prompts
    assert (other["matched_tokens"], other["reason"]) == (first["matched_tokens"], first["reason"])
    assert other["matched_tokens"] <= BLOCK  # Chats of one batch may share the template's opening.


def test_what_a_caller_sees_does_not_depend_on_what_others_cached(pod):
    system = text(200)
    pod.apply(**bundles.private("a", "b", "c"), public_prefixes=[PublicPrefix(name="p", system=system)])

    def story(tenant, prompt):
        turns = [prompt, prompt, prompt[:150] + prompt[:150], prompt + prompt]
        responses = [pod.chat(tenant, turn, system=each) for each in (None, system) for turn in turns]
        told = ("reason", "matched_tokens", "public_tokens", "diverged_at_block", "evicted_tokens")
        return [
            (each.headers["cache-status"], each.json()["usage"], [pod.record(each).get(key) for key in told])
            for each in responses
        ]

    seen_by_a = text(300)
    story("a", seen_by_a)
    after_a, alone = story("b", seen_by_a), story("c", text(300))
    assert after_a == alone
    assert {record[0] for _, _, record in alone} >= {"cold", "complete", "diverged"}


def logprobs(response):
    tokens = response.json()["choices"][0]["logprobs"]["content"]
    return [top["logprob"] for token in tokens for top in token["top_logprobs"]]


@pytest.mark.parametrize("kind", ["private", "group", "public", "adapter", "public on an adapter"])
def test_a_hit_gives_the_logprobs_of_no_cache(pod, kind):
    system, question = text(400), text(100)
    pod.apply(
        **(bundles.group("acme", "a", "b") if kind == "group" else bundles.private("a", "b")),
        adapters=[bundles.adapter("tuned", pod.add_content(tiny_adapter(1)))],
        public_prefixes=[PublicPrefix(name="p", system=system)] if "public" in kind else [],
    )
    asked = {"system": system, "max_tokens": 4, "logprobs": True, "top_logprobs": 5}
    model, other_model = ("tuned", bundles.MODEL) if "adapter" in kind else (bundles.MODEL, "tuned")
    if "public" in kind:
        eventually(lambda: pod.record(pod.chat("b", text(40), model=model, **asked))["public_tokens"])
    else:
        pod.chat("b" if kind == "group" else "a", question, model=model, **asked)

    hit = pod.chat("a", question, model=model, **asked)
    plain, wrong = (pod.chat("a", question, model=m, headers=NO_STORE, **asked) for m in (model, other_model))
    assert cached(hit) >= 384
    assert cached(plain) == 0
    assert logprobs(hit) == pytest.approx(logprobs(plain), abs=1e-3)
    assert logprobs(hit) != pytest.approx(logprobs(wrong), abs=1e-2)
