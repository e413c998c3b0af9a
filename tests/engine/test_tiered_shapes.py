"""Tiers on live engines that have two ranks, two pods, or both."""

import os

import pytest

from kvscope_runtime.contract.features import TIERS
from tests.support import bundles, ranks, tiered_pod
from tests.support.engine import EnginePod, cached, text
from tests.support.group import EngineGroup
from tests.support.models import tiny_model
from tests.support.tiered_pod import FROM_DISK
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif("KVSCOPE_TEST_RANKS" not in os.environ, reason="run make test-ranks")

MEMORY = 4 << 20
FLAGS = {"kv-cache-memory-bytes": 1 << 20, "max-model-len": 512}
SHAPES = {
    "ranks": (EnginePod, ranks.FLAGS),
    "stages-in-two-pods": (EngineGroup, {"pipeline-parallel-size": 2}),
    "ranks-in-two-pods": (EngineGroup, ranks.FLAGS),
}


@pytest.fixture(scope="module", params=SHAPES)
def engine(request, tmp_path_factory):
    (kind, shape), folder = SHAPES[request.param], tmp_path_factory.mktemp("tiers")
    env = tiered_pod.variables(MEMORY, 64 << 20, folder / "claim")
    with kind(folder, flags=FLAGS | shape, env=env) as engine:
        assert not engine.apply(**bundles.private("a", "b")).disabled
        engine.homes = {t: ranks.sessions(engine, t) if shape is ranks.FLAGS else [{}] for t in "ab"}
        engine.files = lambda: set((folder / "claim").glob("*/*/*"))
        yield engine
        assert engine.metric("kvscope_owner_mismatches_total") == 0


def ask(engine, tenant, prompt, *, rank, headers=None):
    """The tokens reused, those from memory and from disk, and the answer."""
    headers = engine.homes[tenant][rank] | (headers or {})
    response = engine.complete(tenant, prompt, logprobs=0, max_tokens=3, headers=headers)
    reused, record = cached(response), engine.record(response)
    logprobs = response.json()["choices"][0]["logprobs"]["token_logprobs"]
    return reused, record["memory_tokens"], record["disk_tokens"], pytest.approx(logprobs, abs=1e-3)


def test_each_pool_gets_a_prompt_back_from_each_tier_and_for_its_owner_only(engine):
    report = engine.report()
    # So many prompts of 15 whole blocks push one out of the device, and then out of memory.
    near, far = (blocks // 15 + 1 for blocks in (report.blocks, report.tier_blocks["memory"]))
    for rank in range(len(engine.homes["a"])):
        prompt = text(133)
        *counts, answer = ask(engine, "a", prompt, rank=rank)
        assert counts == [0, 0, 0]
        for floods, expected in ((near, (128, 128, 0)), (far, (128, 0, 128))):
            for _ in range(floods):
                ask(engine, "b", text(481), rank=rank)
            *counts, again = ask(engine, "a", prompt, rank=rank)
            assert (tuple(counts), again.expected) == (expected, answer)
        assert ask(engine, "b", prompt, rank=rank, headers=FROM_DISK)[:3] == (0, 0, 0)


def test_a_pods_ranks_and_stages_stay_within_its_memory_tier(engine):
    """A layer's block takes 16 KiB."""
    layers = 2 if "data-parallel-size" in engine.flags else 1
    pools = 1 if isinstance(engine, EngineGroup) else ranks.RANKS
    taken = engine.report().tier_blocks["memory"] * pools * layers * (16 << 10)
    assert 0.9 * MEMORY < taken <= MEMORY


def test_a_rotation_empties_the_disk(engine):
    for rank in range(len(engine.homes["a"])):
        ask(engine, "a", text(133), rank=rank)
    eventually(engine.files)
    engine.apply(**bundles.private("a", "b"))
    eventually(lambda: engine.report().erased == engine.bundle.serial)
    assert not engine.files()


def test_stages_that_this_vllm_sizes_differently_serve_without_tiers_and_say_why(tmp_path):
    env = tiered_pod.variables(MEMORY, 0, tmp_path) | {"VLLM_PP_LAYER_PARTITION": "1,2"}
    model, flags = tiny_model(num_hidden_layers=3), FLAGS | {"pipeline-parallel-size": 2}
    with EnginePod(tmp_path, model=model, flags=flags, env=env) as pod:
        disabled, prompt = pod.apply(**bundles.private("a")).disabled, text(133)
        assert "stages of unequal size" in disabled[TIERS]
        assert [cached(pod.complete("a", prompt)) for _ in range(2)] == [0, 128]
