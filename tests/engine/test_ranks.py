"""Two live data-parallel ranks in one pod. `make test-ranks` also runs one in each of two pods.

The last test ends the engine.
"""

import json
import os

import numpy as np
import psutil
import pytest

from kvscope_runtime.contract.bundle import Amount, Budget, PublicPrefix
from tests.engine.test_verify import verdicts, verify
from tests.support import bundles, kv_probe, ranks
from tests.support.engine import BLOCK, LORA, EnginePod, cached, is_computed_from, reason, text
from tests.support.group import EngineGroup
from tests.support.models import tiny_adapter
from tests.support.waiting import eventually

POOL_BLOCKS = 255
FLAGS = ranks.FLAGS | LORA | kv_probe.FLAGS | {"kv-cache-memory-bytes": 8 << 20}
SHAPES = [EnginePod, EngineGroup] if "KVSCOPE_TEST_RANKS" in os.environ else [EnginePod]


@pytest.fixture(scope="module", params=SHAPES)
def engine(request, tmp_path_factory):
    # Forking is quicker. vLLM's image spawns, which the shape outside `make test` can afford.
    fork = request.param is EnginePod
    with request.param(tmp_path_factory.mktemp("ranks"), flags=FLAGS, fork=fork) as engine:
        engine.apply(**bundles.private("a", "b"))
        engine.homes = {tenant: ranks.sessions(engine, tenant) for tenant in "ab"}
        yield engine


@pytest.fixture(params=range(ranks.RANKS))
def rank(request):
    return request.param


@pytest.fixture
def ask(engine, rank):
    def complete(tenant, prompt, **fields):
        response = engine.complete(tenant, prompt, headers=engine.homes[tenant][rank], **fields)
        assert engine.record(response)["rank"] == rank
        return response

    return complete


def chunks(stream):
    return (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {"))


def test_every_feature_is_on_and_the_capacity_is_one_ranks(engine):
    report = engine.report()
    assert (report.disabled, report.missing_hooks, report.blocks) == ({}, (), POOL_BLOCKS)
    assert [engine.metric("kvscope_cache_blocks", rank=rank) for rank in "01"] == [POOL_BLOCKS] * 2


def test_ranks_in_one_pod_meet_on_loopback_alone(engine):
    if isinstance(engine, EngineGroup):
        pytest.skip("a NetworkPolicy closes a group's ports")
    assert ranks.undeclared_listeners(engine) == {"127.0.0.1"}


def test_each_rank_hits_in_a_scope_and_not_across_and_says_why(engine, ask):
    engine.apply(**bundles.private("a", "b"))
    prompt = text(257)
    answers = [ask(tenant, prompt, logprobs=0, max_tokens=3) for tenant in "aab"]
    assert [(cached(each), reason(each)) for each in answers] == [(0, "cold"), (256, "complete"), (0, "cold")]
    assert all(is_computed_from(each, prompt) for each in answers)
    assert reason(ask("a", prompt[:130] + text(100))) == "diverged"
    engine.apply(**bundles.private("a", "b"))
    assert reason(ask("a", prompt)) == "rotated"


@pytest.mark.parametrize(
    ("path", "field", "limit"),
    [
        ("/v1/chat/completions", "messages", "max_tokens"),
        ("/v1/messages", "messages", "max_tokens"),
        ("/v1/responses", "input", "max_output_tokens"),
    ],
)
def test_conversations_spread_and_each_stays_on_its_rank_whatever_the_client_asks(engine, path, field, limit):
    engine.apply(**bundles.private("a"))
    homes = set()
    for number in range(8):
        messages, records = [], []
        for turn in range(3):
            messages.append({"role": "user", "content": f"{number} {turn} ".ljust(70, "x")})
            headers = {"X-data-parallel-rank": str(turn % 2)}
            records.append(
                engine.record(engine.post("a", path, {field: messages, limit: 1}, headers=headers))
            )
            messages.append({"role": "assistant", "content": "Yes."})
        (home,) = {record["rank"] for record in records}
        homes.add(home)
        assert 0 < records[1]["matched_tokens"] < records[2]["matched_tokens"]
    assert homes == {0, 1}


def test_a_limit_and_a_guarantee_hold_on_each_rank(engine, rank, ask):
    guaranteed = bundles.private("a", budget=Budget(guaranteed=Amount(tokens=512), limit=Amount(tokens=512)))
    engine.apply(**bundles.merged(guaranteed, bundles.private("b")))
    old, kept = text(385), text(385)
    ask("a", old), ask("a", kept)
    ask("b", [text(1000) for _ in range(10)])
    assert cached(ask("a", kept)) == 384
    record = engine.record(ask("a", old))
    assert (record["reason"], record["eviction_cause"]) == ("evicted", "limit")
    held = {"name": "kvscope_scope_blocks", "scope": "tenant/a"}
    eventually(lambda: 0 < engine.metric(**held, rank=str(rank)) <= 512 / BLOCK)
    assert engine.metric(**held, rank=str(1 - rank)) == 0


def test_a_scope_that_crowds_its_rank_spills_and_moves_nobody_else(engine, rank, ask):
    engine.apply(**bundles.private("a", "b"))
    ask("b", prompt := text(65))
    home = engine.homes["a"][rank]
    with engine.stream("a", "x", n=32, temperature=1, max_tokens=4000, ignore_eos=True, headers=home):
        spilled = engine.record(engine.complete("a", "x", headers=home))
        assert cached(ask("b", prompt)) == 64
    assert (spilled["rank"], spilled["spilled"]) == (1 - rank, True)


def test_a_public_prefix_is_warm_on_each_rank_for_the_model_and_an_adapter(engine):
    system, tuned = text(256), bundles.adapter("tuned", engine.add_content(tiny_adapter(1)))
    public = [PublicPrefix(name="p", system=system)]
    engine.apply(**bundles.private("a"), adapters=[tuned], public_prefixes=public)
    eventually(lambda: engine.metric("kvscope_public_blocks") == 2 * 2 * 256 / BLOCK)
    for home in engine.homes["a"]:
        for model in (bundles.MODEL, "tuned"):
            answer = engine.chat("a", "hello", system=system, model=model, headers=home)
            assert engine.record(answer)["public_tokens"] == 256


def test_a_new_adapter_revision_reaches_each_rank(engine, ask):
    tenants, prompt = bundles.private("a"), text(65)
    for seed, why in ((2, "cold"), (3, "adapter-changed")):
        files = tiny_adapter(seed)
        engine.apply(**tenants, adapters=[bundles.adapter("tuned", engine.add_content(files))])
        answers = [ask("a", prompt, model="tuned", logprobs=0, max_tokens=3) for _ in range(2)]
        assert [(cached(each), reason(each)) for each in answers] == [(0, why), (64, "complete")]
        assert all(is_computed_from(each, prompt, files) for each in answers)


def test_a_retired_tenants_bytes_are_overwritten_on_each_rank(engine):
    def numbers():
        pods = (engine, getattr(engine, "worker", engine))
        return [np.frombuffer(kv_probe.kv_bytes(pod, rank), np.uint32) for rank, pod in enumerate(pods)]

    def tokens_held():
        pairs = zip(numbers(), start, strict=True)
        return [round(np.count_nonzero((now != 0) & (now != before)) / 256) for now, before in pairs]

    def replace_tenant():
        engine.apply(**bundles.private("a"))
        eventually(lambda: engine.report().erased == engine.bundle.serial)

    replace_tenant()
    start = numbers()
    for home, tokens in zip(engine.homes["a"], (127, 63), strict=True):
        engine.complete("a", text(tokens), headers=home)
    assert tokens_held() == [127, 63]
    replace_tenant()
    assert tokens_held() == [0, 0]


def test_a_revocation_ends_a_stream_on_each_rank(engine, rank):
    engine.apply(**bundles.private("a"))
    with engine.stream("a", "x", max_tokens=4000, headers=engine.homes["a"][rank]) as stream:
        engine.apply(**bundles.private("b"))
        *_, last = chunks(stream)
    assert "error" in last
    eventually(lambda: engine.metric("vllm:num_requests_running") == 0)


@pytest.mark.skipif("KVSCOPE_TEST_RANKS" not in os.environ, reason="run make test-ranks")
def test_verify_finds_both_pools_and_passes(engine):
    engine.apply(**bundles.private("a", "b"))
    code, checks = verify(engine, "--key-env=A", "--key-env=B", "--pools=2")
    assert (code, verdicts(checks), checks["own-scope"]["pools"]) == (0, {}, 2), checks


def test_the_engine_ends_with_any_of_its_ranks(engine):
    """A pod whose rank fails exits. A worker pod that is told to stop lets its rank's stream finish first."""
    assert engine.metric("kvscope_owner_mismatches_total") == 0
    engine.apply(**bundles.private("a"))
    if isinstance(engine, EngineGroup):
        with engine.stream("a", "x", max_tokens=1500, headers=engine.homes["a"][1]) as stream:
            engine.worker.process.popen.terminate()
            *_, last = chunks(stream)
        assert last["choices"][0]["finish_reason"] == "length"
        assert [pod.process.popen.wait(120) for pod in (engine, engine.worker)] == [0, 0]
    else:
        processes = psutil.Process(engine.process.popen.pid).children()
        next(each for each in processes if "EngineCore_DP1" in each.cmdline()[0]).kill()
        eventually(lambda: engine.process.popen.poll() is not None)
