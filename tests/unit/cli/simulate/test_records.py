"""Records as the gate writes them, replayed and turned into sizes and budgets."""

import gzip
import json
import random
from datetime import UTC, datetime

import pytest
import yaml

from kvscope.api.base import amount_of
from kvscope.sandbox.resources import policy, resource
from kvscope_runtime.contract.fingerprints import fingerprints
from tests.support.cli import as_stream, kvscope

SIZE = 64


def record(second, tenant, blocks, **fields):
    """A prompt of these `blocks`, and one token more."""
    tokens = [block for block in blocks for _ in range(SIZE)] + [0]
    chain = {"tokens": len(tokens), "blocks": fingerprints(tokens, key=tenant.encode(), size=SIZE, most=99)}
    about = {"event": "kvscope.request", "time": datetime.fromtimestamp(second, UTC).isoformat()}
    about |= {"request_id": f"r{second}", "pod": "chat-0", "namespace": "ai", "cache_namespace": "chat"}
    about |= {"tenant": tenant, "scope": f"tenant/{tenant}", "scope_kind": "Tenant", "policy": "private"}
    about |= {"prompt_tokens": len(tokens), "pool_tokens": 10 * SIZE, "duration_seconds": 0.5}
    return json.dumps(about | {"fingerprint_tokens": SIZE, "fingerprints": [chain]} | fields)


def simulate(lines, *options, code=0):
    return kvscope("simulate", "-", *options, stdin="\n".join(lines), code=code)


def reused(lines, *options):
    result = json.loads(simulate(lines, "--json", *options).stdout)
    return round(result["kvscope"] * result["prompt_tokens"] / SIZE)


TURNS = [record(0, "a", [1, 2]), record(1, "b", [1, 2]), record(2, "a", [1, 2, 3], matched_tokens=2 * SIZE)]


def test_a_scope_reuses_its_own_prompts_in_a_cache_of_the_pods_size():
    result = json.loads(simulate(TURNS, "--json").stdout)
    assert result["kvscope"] == result["stock"] == pytest.approx(result["recorded"]) == 128 / 451
    assert (result["blocks"], result["block_size"], result["unisolated"]) == (10, SIZE, None)
    assert reused(TURNS, "--blocks", 4) == 1
    table = simulate(TURNS).stdout
    assert "The pods reused 28.4%, with 640 tokens each" in table and "solation" not in table


@pytest.mark.parametrize("elsewhere", [{"pod": "chat-1"}, {"rank": 1}])
def test_each_pod_and_rank_has_a_cache_of_its_own(elsewhere):
    assert reused([*TURNS, record(3, "a", [1, 2, 3])]) == 5
    assert reused([*TURNS, record(3, "a", [1, 2, 3], **elsewhere)]) == 2


def test_public_blocks_are_left_out_and_no_store_never_hits():
    public = [record(second, "a", [7, 8, 9], public_tokens=2 * SIZE) for second in (3, 4)]
    unkept = [record(s, "a", [1, 2], fingerprints=[{"tokens": 129, "blocks": ""}]) for s in (5, 6)]
    result = json.loads(simulate(public, "--json").stdout)
    assert (result["prompt_tokens"], result["kvscope"], result["blocks"]) == (130, 64 / 130, 8)
    assert reused([*TURNS, *unkept]) == 2


def test_logs_as_people_save_them_give_the_same_result(tmp_path):
    one, two, three = TURNS
    held = json.dumps(json.loads(one) | {"event": "kvscope.held", "prompt_tokens": 0})
    (tmp_path / "a.log").write_bytes(f"\ufeffINFO started\r\n\r\n{three}\r\n{held}\r\n{one}".encode())
    (tmp_path / "b.log.gz").write_bytes(gzip.compress(f"[pod/chat-0/engine] {two}\n{three}\n".encode()))
    assert kvscope("simulate", tmp_path, "--json").output == simulate(TURNS, "--json").stdout


def test_what_is_left_out_is_said():
    older, bare = record(-1, "a", [1], fingerprint_tokens=32), record(4, "a", [1], fingerprints=[])
    result = simulate([older, *TURNS, TURNS[0][:-9], bare, record(5, "a", [1], public_tokens=-1)], "--json")
    assert result.stdout == simulate(TURNS, "--json").stdout
    assert [line.removeprefix("warning: left out ") for line in result.stderr.splitlines()] == [
        "2 damaged records",
        "1 record without fingerprints",
        "1 record with an earlier fingerprintTokens",
    ]


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ([record(0, "a", [1], fingerprints=[])], (), "set cache.fingerprintTokens"),
        ([*TURNS, record(3, "a", [1], namespace="b")], (), "ai/chat, b/chat; choose one with --cache"),
        (TURNS, ("--cache", "other"), "check --cache"),
        (TURNS, ("--block-size", 512), "have 64 tokens; leave out --block-size"),
        (TURNS, ("--recommend", "--json"), "cannot be given with --recommend"),
        (TURNS, ("--devices", 2), "needs --recommend"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(lines, options, message):
    assert message in simulate(lines, *options, code=2).stderr


def test_one_cache_namespace_of_several_is_chosen():
    assert reused([*TURNS, record(3, "a", [1, 2, 3], namespace="b")], "--cache", "ai/chat") == 2


def busy_day():
    """`y` asks about 10 documents of 8 blocks and `n` about 2, while `batch` never repeats itself."""
    rng = random.Random(0)
    for second in range(0, 600, 3):
        for offset, (tenant, documents) in enumerate({"y": 10, "n": 2}.items()):
            yield record(second + offset, tenant, [rng.randrange(documents)] * 8, scope_kind="Principal")
        yield record(second + 2, "batch", [second] * 8, policy="jobs", duration_seconds=4)


def recommended(lines, *options):
    text = simulate(lines, "--recommend", *options).stdout
    assert "valid" in kvscope("validate", "-f", "-", stdin=text).stdout
    return text, {each["metadata"]["name"]: each["spec"] for each in yaml.safe_load_all(text)}


def test_the_recommendation_holds_what_is_reused_and_guards_it():
    lines = list(busy_day())
    text, specs = recommended(lines, "--token-bytes", 2**21, "--devices", 2)
    blocks = int(amount_of(specs["chat"]["cache"]["sizePerDevice"])) // 2**20 // SIZE
    assert 96 <= blocks <= 200
    assert reused(lines, "--blocks", blocks) >= 0.9 * reused(lines, "--blocks", 9999)
    assert reused(lines, "--blocks", blocks // 2) < 0.9 * reused(lines, "--blocks", 9999)
    assert (specs["private"]["tenants"], specs["private"]["scope"]) == (["n", "y"], "Principal")
    assert 16 * SIZE <= specs["private"]["budget"]["guaranteed"] <= blocks * SIZE / 4
    assert specs["jobs"]["budget"] == {"limit": 33 * SIZE}
    assert "tenant/n 1,024" in " ".join(text.replace("#", "").split())


def test_it_is_set_in_ones_own_manifests_and_changes_nothing_else(tmp_path):
    engine = {"maxModelLen": "32K", "tensorParallelSize": 4}
    cache = resource("CacheNamespace", "chat", modelRef={"name": "m"}, engine=engine)
    own = policy("private", cache="chat", tenantSelector={}, rotateEvery="1h", budget={"limit": 1000})
    (tmp_path / "own.yaml").write_text(as_stream(cache, own))
    config = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 8}))
    text, specs = recommended(list(busy_day()), "--manifests", tmp_path / "own.yaml", "--model", tmp_path)
    assert specs == {
        "chat": cache["spec"] | {"cache": {"sizePerDevice": "1024Mi"}},
        "private": own["spec"] | {"budget": {"limit": 1000, "guaranteed": 1000}},
    }
    assert "SharingPolicy jobs is not in --manifests" in text


def test_beside_a_device_that_is_too_small_it_sizes_a_memory_tier():
    lines = list(busy_day())
    specs = recommended(lines, "--blocks", 20, "--token-bytes", 2**20)[1]
    assert list(specs["chat"]["cache"]) == ["offload"]
    slots = int(amount_of(specs["chat"]["cache"]["offload"]["memory"])) // 2**20 // SIZE
    got = [reused(lines, "--blocks", 20, "--offload-blocks", size) for size in (slots // 2, slots, 9999)]
    assert got[0] < 0.9 * got[2] <= got[1]
    assert specs["private"]["budget"]["offload"] == {"guaranteed": slots // 4 * SIZE}
    assert "needs no memory tier" in recommended(lines, "--blocks", 500)[0]


def test_a_trace_gets_one_too_and_its_names_stay_in_comments():
    lines = [json.dumps({"input_length": 1100, "hash_ids": [1, 2], "tenant": "é\nkind: Secret"})] * 20
    text, specs = recommended(lines)
    assert (text.isascii(), list(specs), "cache" in specs["chat"]) == (True, ["chat", "everyone"], False)
    assert "needs 1,536 tokens" in text
