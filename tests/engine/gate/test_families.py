"""Each family with checkpoints, live: a hit gives the answer that computing the whole prompt does."""

import json
import random

import numpy as np
import pytest

from kvscope.sandbox.weights import random_matrix, safetensors
from kvscope_runtime.contract.bundle import PublicPrefix
from tests.support import bundles, families, kv_probe
from tests.support.engine import BLOCK, LORA, cached
from tests.support.models import tiny_adapter
from tests.support.tiered_pod import FROM_DISK, FROM_MEMORY, TieredPod
from tests.support.waiting import eventually

TOLERANCE = 0.12
"""In bfloat16, cutting a prompt into other steps moves a log probability by up to 0.05."""


@pytest.fixture
def text():
    """The same on every run, and a token for each character in every family."""
    rng = random.Random(0)
    return lambda tokens: "".join(
        rng.choice("abcdefgh") + rng.choice("0123456789") for _ in range(tokens // 2)
    )


@pytest.fixture(scope="module", params=families.TINY)
def engine(request, tmp_path_factory):
    flags = families.FLAGS | LORA | kv_probe.PLANTING | {"lora-target-modules": "o_proj"}
    with TieredPod(tmp_path_factory.mktemp("pod"), model=families.tiny(request.param), flags=flags) as pod:
        pod.layers = families.layers_of(json.loads(families.tiny(request.param)["config.json"]))
        yield pod
        assert pod.metric("kvscope_owner_mismatches_total") == 0


@pytest.fixture
def size(engine):
    report = engine.apply(**bundles.merged(bundles.private("a", "b"), bundles.group("team", "c", "d")))
    assert not report.disabled
    return report.block_size


def adapter():
    """For the layer of full attention, which every family has."""
    rng, name = np.random.default_rng(0), "base_model.model.model.layers.1.self_attn.o_proj"
    tensors = {f"{name}.lora_A.weight": random_matrix(rng, 8, 64)}
    tensors[f"{name}.lora_B.weight"] = random_matrix(rng, 64, 8, gain=2)
    return tiny_adapter(target_modules=["o_proj"]) | {"adapter_model.safetensors": safetensors(tensors)}


def ask(pod, tenant, content, **fields):
    """The tokens reused, and the log probabilities of the 20 likeliest next ones."""
    response = pod.chat(tenant, content, logprobs=True, top_logprobs=20, **fields)
    reused = cached(response)
    return reused, [
        each["logprob"] for each in response.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    ]


def error_of_a_hit(pod, tenant, content, *, at_least, **fields):
    reused, answer = ask(pod, tenant, content, **fields)
    none, truth = ask(pod, tenant, content, **fields | {"headers": {"Cache-Control": "no-store"}})
    assert (reused >= at_least, none) == (True, 0)
    return np.abs(np.subtract(answer, truth)).max()


def test_private_group_public_and_adapter_hits_agree_with_no_cache(engine, size, text):
    system, prompt = text(3 * size), text(3 * size)
    tenants = {"tenants": engine.bundle.tenants, "scopes": engine.bundle.scopes}
    adapters = [bundles.adapter("tuned", engine.add_content(adapter()))]
    engine.apply(**tenants, adapters=adapters)
    report = engine.apply(
        **tenants, adapters=adapters, public_prefixes=[PublicPrefix(name="p", system=system)]
    )
    assert {each.state for each in (*report.adapters.values(), *report.public_prefixes.values())} == {"ready"}
    base, tuned = ask(engine, "a", prompt), ask(engine, "a", prompt, model="tuned")
    assert (base[0], tuned[0], ask(engine, "b", prompt)[0], ask(engine, "c", prompt)[0]) == (0, 0, 0, 0)
    assert base[1] != pytest.approx(tuned[1], abs=TOLERANCE)
    errors = {
        "private": error_of_a_hit(engine, "a", prompt, at_least=3 * size),
        "group": error_of_a_hit(engine, "d", prompt, at_least=3 * size),
        "adapter": error_of_a_hit(engine, "a", prompt, at_least=3 * size, model="tuned"),
        "public": error_of_a_hit(engine, "b", "hi", at_least=3 * size, system=system),
        "public, adapter": error_of_a_hit(engine, "b", "hi", at_least=3 * size, system=system, model="tuned"),
    }
    assert max(errors.values()) < TOLERANCE, errors


def test_a_hit_from_each_tier_agrees_with_no_cache(engine, size, text):
    ask(engine, "a", prompt := text(5 * size))
    eventually(lambda: len(engine.files()) > 5)
    for tier, headers in {"memory": FROM_MEMORY, "disk": FROM_DISK}.items():
        assert error_of_a_hit(engine, "a", prompt, at_least=5 * size, headers=headers) < TOLERANCE
        eventually(lambda tier=tier: engine.metric("kvscope_tier_reused_tokens_total", tier=tier) >= 5 * size)
    assert ask(engine, "b", prompt, headers=FROM_DISK)[0] == 0


def test_the_check_fails_when_another_prompts_checkpoint_is_planted(engine, size, text):
    ours, theirs = text(3 * size), text(3 * size)
    for prompt in ours, theirs, theirs:
        ask(engine, "a", prompt)
    (plant := engine.folder / "tmp" / kv_probe.PLANT).touch()
    try:
        assert error_of_a_hit(engine, "a", ours, at_least=3 * size) > TOLERANCE
    finally:
        plant.unlink()


def test_an_opening_hits_on_its_second_use_with_the_right_state(engine, size, text):
    system = text(3 * size)
    assert ask(engine, "a", text(3 * size), system=system)[0] == 0
    assert error_of_a_hit(engine, "a", text(3 * size), at_least=3 * size, system=system) < TOLERANCE
    assert ask(engine, "b", text(3 * size), system=system)[0] == 0


def test_simulate_reads_the_layout_that_the_engine_has(engine, size):
    assert size == max(-(-engine.layers.state_tokens // BLOCK), 1) * BLOCK
    page = 2 * 32 * 2 * size
    pages = families.FLAGS["kv-cache-memory-bytes"] // page - 1
    assert engine.report().blocks == pages // len(engine.layers.kinds)


def test_a_prompt_of_one_token_is_answered(engine, size):
    assert engine.complete("a", "x", max_tokens=2).json()["usage"]["completion_tokens"] == 2
