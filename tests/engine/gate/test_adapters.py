"""Adapters, loaded and swapped on a running engine."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from kvscope.sandbox.weights import random_adapter, random_matrix, safetensors
from kvscope_runtime.contract.artifacts import FetchFailure
from kvscope_runtime.contract.pod import artifact_dir, failure_file
from tests.support import bundles
from tests.support.engine import cached, reason, text
from tests.support.kv_probe import kv_bytes
from tests.support.models import CONFIG, tiny_adapter
from tests.support.waiting import eventually

WEIGHTS = "adapter_model.safetensors"


def test_a_swap_retires_only_that_adapters_state(pod):
    tenants, prompt = bundles.private("a"), text(257)
    old, new = (pod.add_content(tiny_adapter(seed)) for seed in (1, 2))

    def ask(model="support", **options):
        return pod.complete("a", prompt, model=model, logprobs=0, max_tokens=3, **options)

    def logprobs(response):
        return response.json()["choices"][0]["logprobs"]["token_logprobs"]

    pod.apply(**tenants, adapters=[bundles.adapter("support", old)])
    ask(bundles.MODEL), ask()
    pod.apply(**tenants, adapters=[bundles.adapter("support", old, new)])
    before = ask()
    assert (cached(before), before.json()["model"]) == (256, "support")

    pod.apply(**tenants, adapters=[bundles.adapter("support", new)])
    after = ask()
    assert (cached(after), reason(after)) == (0, "adapter-changed")
    assert pod.record(after)["adapter_digest"] == new
    assert logprobs(after) == pytest.approx(logprobs(ask(headers={"Cache-Control": "no-store"})), abs=1e-3)
    assert logprobs(after) != pytest.approx(logprobs(before), abs=1e-2)
    assert cached(ask()) == cached(ask(bundles.MODEL)) == 256
    eventually(lambda: pod.report().adapters.keys() == {new})
    eventually(lambda: old not in pod.admin.get("/metrics").text)


def test_a_stream_finishes_on_its_revision_even_when_the_files_are_gone(pod):
    """Three more revisions push it out of the engine's memory, so vLLM must read it again."""
    tenants, prompt = bundles.private("a"), text(64)
    old, *others = (pod.add_content(tiny_adapter(seed)) for seed in (11, 12, 13, 14))
    pod.apply(**tenants, adapters=[bundles.adapter("support", old)])
    expected = pod.complete("a", prompt, model="support", max_tokens=600).json()["choices"][0]["text"]

    with pod.stream("a", prompt, model="support", max_tokens=600) as stream:
        shutil.rmtree(artifact_dir(pod.store, old))
        report = pod.apply(**tenants, adapters=[bundles.adapter("support", *others)])
        assert old in report.adapters, "the stream ended too early to show anything"
        assert pod.record(pod.complete("a", prompt, model="support"))["adapter_digest"] == others[0]
        chunks = [json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")]

    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
    assert pod.record(stream)["adapter_digest"] == old
    eventually(lambda: old not in pod.report().adapters)


def test_a_base_request_in_a_batch_with_an_adapters_gets_none_of_its_weights(pod):
    """With every slot filled, since vLLM's CPU build gives base tokens the last one."""
    digests = {name: pod.add_content(tiny_adapter(seed)) for name, seed in (("one", 31), ("two", 32))}
    pod.apply(**bundles.private("a", "b"), adapters=[bundles.adapter(*each) for each in digests.items()])
    prompt = text(97)

    def base(**options):
        response = pod.complete("a", prompt, logprobs=0, max_tokens=4, **options)
        return cached(response), response.json()["choices"][0]["logprobs"]["token_logprobs"]

    _, alone = base(headers={"Cache-Control": "no-store"})
    pod.complete("b", prompt, model="one")
    with pod.stream("b", prompt, model="two", max_tokens=2000) as stream:
        lines = stream.iter_lines()
        next(lines)
        assert base() == (0, pytest.approx(alone, abs=1e-3))
    assert base() == (96, pytest.approx(alone, abs=1e-3))


def adapter_for(modules, *, seed, **settings):
    """`modules` gives the shape of each weight that it changes."""
    random, tensors = np.random.default_rng(seed), {}
    for name, (rows, columns) in modules.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = random_matrix(random, 8, columns)
        tensors[f"base_model.model.{name}.lora_B.weight"] = random_matrix(random, rows, 8, gain=0.2)
    targets = [name.rpartition(".")[2] for name in modules]
    return tiny_adapter(target_modules=targets, **settings) | {WEIGHTS: safetensors(tensors)}


def test_a_prompts_logprobs_come_from_its_own_adapter_in_any_batch(pod):
    head = {"lm_head": (CONFIG["vocab_size"], CONFIG["hidden_size"])}
    digests = {name: pod.add_content(adapter_for(head, seed=seed)) for seed, name in enumerate("xy")}
    pod.apply(**bundles.private("a", "b"), adapters=[bundles.adapter(*each) for each in digests.items()])
    prompt, expected = text(8), {}
    for model in (bundles.MODEL, "x"):
        # Sampled tokens take another path through the output layer, which vLLM gets right.
        choice = pod.complete("a", prompt, model=model, max_tokens=6, logprobs=0).json()["choices"][0]
        expected[model] = prompt + choice["text"], choice["logprobs"]["token_logprobs"]
    assert expected["x"][1] != pytest.approx(expected[bundles.MODEL][1], abs=1e-2)

    with pod.stream("b", prompt, model="y", max_tokens=2000) as stream:
        lines = stream.iter_lines()
        next(lines)
        for model, (whole, logprobs) in expected.items():
            response = pod.complete("a", whole, model=model, n=2, temperature=1, prompt_logprobs=0)
            for choice in response.json()["choices"]:
                found = [next(iter(each.values()))["logprob"] for each in choice["prompt_logprobs"][-6:]]
                assert found == pytest.approx(logprobs, abs=1e-3)
    assert pod.complete("a", "hello world", n=2, temperature=1, prompt_logprobs=1).status_code == 200


def test_an_adapter_that_overflows_fails_its_own_requests_and_changes_nobody_elses(pod):
    """Its files pass, its first layer overflows, and its second leaves NaNs in the cache."""
    shape = (CONFIG["intermediate_size"], CONFIG["hidden_size"])
    mlp = {f"model.layers.0.mlp.{name}_proj": shape for name in ("gate", "up")}
    good, wild = map(pod.add_content, (tiny_adapter(51), adapter_for(mlp, seed=0, lora_alpha=1e21)))
    adapters = [bundles.adapter("good", good), bundles.adapter("wild", wild)]
    pod.apply(**bundles.private("a", "b"), adapters=adapters)
    prompt, poison = text(35), text(127)

    def answer(model=bundles.MODEL, **options):
        response = pod.complete("b", prompt, model=model, logprobs=0, max_tokens=4, **options)
        return cached(response), response.json()["choices"][0]["logprobs"]["token_logprobs"]

    alone = {model: pytest.approx(answer(model)[1], abs=1e-3) for model in (bundles.MODEL, "good")}
    for options in ({}, {"stream": True}, {"n": 3, "temperature": 1, "top_p": 0.9, "logprobs": 2}):
        refused = pod.complete("a", poison, model="wild", max_tokens=8, **options)
        assert (refused.status_code, refused.json()["error"]["code"]) == (422, "adapter_overflow")
        # There is something to contain, once a choice that came late has refilled the zeroed blocks.
        eventually(lambda: np.isnan(np.frombuffer(kv_bytes(pod), np.float32)).any(), timeout=30)
        for model in alone:  # In the blocks that it has just given back.
            assert answer(model, headers={"Cache-Control": "no-store"}) == (0, alone[model])

    with ThreadPoolExecutor(2) as pool:  # In the same batches.
        attempts = [pool.submit(pod.complete, "a", poison, model="wild") for _ in range(12)]
        while not attempts[-1].done():
            assert answer() == (32, alone[bundles.MODEL])
    assert {each.result().status_code for each in attempts} == {422}

    eventually(lambda: pod.metric("kvscope_adapter_overflows_total", adapter="wild") >= 15)
    report = pod.report()
    assert (report.overflowed, report.adapters[wild].state) == ((wild,), "ready")
    assert pod.metric("kvscope_scope_blocks", scope="tenant/a") == 0
    assert pod.metric("kvscope_scope_blocks", scope="tenant/b") > 0


def test_an_overflow_that_a_norm_turns_into_zeros_is_an_error_too(pod):
    digest = pod.add_content(tiny_adapter(52, lora_alpha=1e15))
    pod.apply(**bundles.private("a"), adapters=[bundles.adapter("wild", digest)])
    assert pod.complete("a", "hello", model="wild").json()["error"]["code"] == "adapter_overflow"


def with_nan(files):
    return files | {WEIGHTS: files[WEIGHTS][:-4] + np.float32("nan").tobytes()}


def test_swaps_under_traffic_lose_no_request(pod):
    tenants, prompt = bundles.private("a"), text(100)
    digests = [pod.add_content(tiny_adapter(seed)) for seed in (21, 22, 23)]
    pod.apply(**tenants, adapters=[bundles.adapter("support", digests[0])])
    swaps = [digests[turn % 3] for turn in range(1, 7)]

    def traffic():
        responses = []
        while swaps:
            responses.append(pod.complete("a", prompt, model="support", max_tokens=8))
        return responses

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(traffic) for _ in range(3)]
        try:
            for digest in list(swaps):
                pod.apply(**tenants, adapters=[bundles.adapter("support", digest)])
        finally:
            swaps.clear()
    responses = [response for client in clients for response in client.result()]
    assert {response.status_code for response in responses} == {200}
    answers = {(pod.record(each)["adapter_digest"], each.json()["choices"][0]["text"]) for each in responses}
    assert len(answers) == len(dict(answers)) > 1


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (tiny_adapter(rank=32), "maxLoraRank"),
        (random_adapter(CONFIG | {"hidden_size": 64}, seed=0), "The shape is not that of the model's"),
        (random_adapter(CONFIG | {"num_hidden_layers": 3}, seed=0), "has no layer model.layers.2"),
        (adapter_for({"_orig_mod.model.layers.0.mlp.up_proj": (256, 128)}, seed=0), "2 of its 2 tensors"),
        (adapter_for({"lm_head": (200, 128)}, seed=0), "lm_head.lora_B.weight: The shape"),
        (tiny_adapter() | {"adapter_model.safetensors": b"a pickle"}, "not a safetensors file"),
        (with_nan(tiny_adapter()), "holds a NaN"),
        (tiny_adapter(lora_alpha=1e30), "which overflows"),
        (tiny_adapter() | {"adapter_config.json": b"{}"}, "vLLM cannot load it"),
    ],
    ids=["rank", "width", "depth", "names", "head", "format", "nan", "alpha", "config"],
)
def test_a_broken_revision_leaves_the_old_one_serving(pod, files, cause):
    good, broken = pod.add_content(tiny_adapter(1)), pod.add_content(files)
    pod.apply(**bundles.private("a"), adapters=[bundles.adapter("support", good)])
    ask = partial(pod.complete, "a", "hello", model="support", logprobs=0, max_tokens=3)
    before = ask().json()["choices"]
    report = pod.apply(**bundles.private("a"), adapters=[bundles.adapter("support", broken)])
    assert report.adapters[broken].state == "failed"
    assert cause in report.adapters[broken].message
    after = ask()
    assert (pod.record(after)["adapter_digest"], after.json()["choices"]) == (good, before)
    assert pod.admin.get("/readyz").status_code == 200


def test_swapped_and_unfetched_files_never_reach_the_engine(pod):
    swapped, unfetched = pod.add_content(tiny_adapter(31)), "sha256:" + "0" * 64
    weights = "adapter_model.safetensors"
    (artifact_dir(pod.store, swapped) / weights).write_bytes(tiny_adapter(32)[weights])
    failure = FetchFailure(reason="AccessDenied", message="the token was refused")
    failure_file(pod.state, unfetched).write_text(failure.model_dump_json())

    adapters = [bundles.adapter("swapped", swapped), bundles.adapter("unfetched", unfetched)]
    report = pod.apply(**bundles.private("a"), adapters=adapters)
    assert "differ from the pinned ones" in report.adapters[swapped].message
    assert report.adapters[unfetched].message == "AccessDenied: the token was refused"
    assert pod.complete("a", "hello", model="swapped").status_code == 503


def test_a_hidden_adapter_looks_like_a_missing_one(pod):
    digest = pod.add_content(tiny_adapter(1))
    missing = pod.complete("b", "hello", model="secret")
    pod.apply(**bundles.private("a", "b"), adapters=[bundles.adapter("secret", digest, tenants=["a"])])
    hidden = pod.complete("b", "hello", model="secret")
    assert (hidden.status_code, hidden.text) == (404, missing.text)
    assert pod.complete("a", "hello", model="secret").status_code == 200
    assert pod.complete("a", "hello", model=digest).status_code == 404

    def models(tenant):
        return [card["id"] for card in pod.http.get("/v1/models", headers=pod.headers(tenant)).json()["data"]]

    assert (models("a"), models("b")) == ([bundles.MODEL, "secret"], [bundles.MODEL])


def test_the_models_names_change_live(pod):
    pod.apply(**bundles.private("a"), served_names=["renamed", "alias"])
    assert pod.complete("a", "hello", model="alias").json()["model"] == "renamed"
    assert pod.complete("a", "hello").status_code == 404
