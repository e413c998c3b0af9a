"""Where the gate places a call. `tests/engine/test_ranks.py` runs it on real ranks."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvscope_runtime.gate.access.call import CURRENT
from kvscope_runtime.gate.access.conversations import conversation_of
from kvscope_runtime.gate.access.ranks import Ranks
from tests.support import bundles

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
MARK = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/1.png"}}


def said(role, content):
    return {"role": role, "content": content}


def block(text, **more):
    return {"type": "text", "text": text, **more}


LATER = [said("assistant", "Yes."), said("user", "Go on.")]
TURNS = {
    "chat": (
        CHAT,
        lambda q: {"messages": [said("system", "S"), said("user", q)]},
        lambda q: {"messages": [said("system", "S"), said("user", [block(q)]), *LATER]},
    ),
    "batch": (
        f"{CHAT}/batch",
        lambda q: {"messages": [[said("user", q)]]},
        lambda q: {"messages": [[said("user", q), *LATER]]},
    ),
    "anthropic": (
        MESSAGES,
        lambda q: {"system": "S", "messages": [said("user", [block(q), IMAGE | MARK])]},
        lambda q: {"system": [block("S", **MARK)], "messages": [said("user", [block(q), IMAGE]), *LATER]},
    ),
    "responses": (
        RESPONSES,
        lambda q: {"instructions": "S", "input": q},
        lambda q: {"instructions": "S", "input": [said("user", [{"type": "input_text", "text": q}]), *LATER]},
    ),
    "text": ("/v1/completions", lambda q: {"prompt": q * 1024}, lambda q: {"prompt": [q * 1024 + "more"]}),
    "tokens": (
        "/v1/completions",
        lambda q: {"prompt": [ord(q)] * 256},
        lambda q: {"prompt": [[ord(q)] * 300]},
    ),
    "rerank": (
        "/rerank",
        lambda q: {"query": q, "documents": ["x"]},
        lambda q: {"query": q, "documents": ["y"]},
    ),
}


@pytest.mark.parametrize(("path", "first", "later"), TURNS.values(), ids=TURNS)
def test_later_turns_have_the_first_ones_opening_and_other_conversations_do_not(path, first, later):
    one, again, other = (
        conversation_of(path, body, header="") for body in (first("a"), later("a"), first("b"))
    )
    assert one == again != other


def test_a_session_has_one_name_wherever_it_is_given():
    bodies = [{"prompt_cache_key": "s"}, {"session_id": "s"}, {"metadata": {"user_id": "s"}}]
    named = {conversation_of(CHAT, body | {"prompt": str(body)}, header="") for body in bodies}
    assert named == {conversation_of(CHAT, {"session_id": "other"}, header="s")}
    assert conversation_of(CHAT, {"prompt": "s"}, header="") not in named


KEYS = st.sampled_from(
    ["messages", "input", "prompt", "system", "metadata", "user_id", "role", "content", "text"]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "user", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from([CHAT, RESPONSES]), st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_body_has_a_conversation(path, body):
    assert len(conversation_of(path, body, header="")) == 64


@pytest.fixture
def ranks(bench):
    bench.gate._binder._ranks = Ranks(4, seats=8)
    return bench.gate._binder._ranks


async def placed(bench, tenant="a", **request):
    """The ranks of 24 conversations."""
    for number in range(24):
        await bench.post(tenant, prompt=f"conversation {number}", **request)
    return [record["rank"] for record in bench.records[-24:]]


async def test_a_rank_follows_from_the_scope_and_outlives_a_rotation(bench, ranks):
    before = await placed(bench)
    assert set(before) == {0, 1, 2, 3}
    assert await placed(bench, headers={"X-data-parallel-rank": "1"}, data_parallel_rank=1) == before
    assert await placed(bench, "b") != before
    bench.apply(**bundles.private("a"))
    assert await placed(bench) == before
    bench.apply(**bundles.group("team", "a", "b"))
    assert await placed(bench, "a") == await placed(bench, "b")


async def test_a_session_keeps_its_rank_unless_nothing_is_cached_for_it(bench, ranks):
    assert len(set(await placed(bench, headers={"X-Session-ID": "s"}))) == 1
    assert len(set(await placed(bench, path=CHAT, prompt_cache_key="s"))) == 1
    assert len(set(await placed(bench, headers={"X-Session-ID": "s", "Cache-Control": "no-store"}))) > 1


async def test_only_a_scopes_own_crowd_moves_its_calls(bench, ranks):
    others, release, running = await placed(bench, "b"), asyncio.Event(), []

    async def slow(connection, receive, send):
        CURRENT.get().holding.prepared()
        running.append(connection)
        await release.wait()
        await bench.one_prompt(connection, receive, send)

    bench.app = slow
    crowd = asyncio.gather(*(bench.post("a", prompt="one opening") for _ in range(40)))
    async with asyncio.timeout(30):
        while len(running) < 40:
            await asyncio.sleep(0)
    bench.app = bench.one_prompt
    assert await placed(bench, "b") == others
    release.set()
    await crowd

    records = bench.records[-40:]
    (home,) = {record["rank"] for record in records if "spilled" not in record}
    loads = Counter(record["rank"] for record in records)
    assert 8 <= loads[home] == max(loads.values()) <= 17
    await bench.post("a", prompt="one opening")
    assert (bench.records[-1]["rank"], ranks._open) == (home, {})
