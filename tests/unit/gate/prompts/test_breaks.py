"""What broke a prefix, through the gate, around a prefix cache with a token for each character."""

import json
import random
import tracemalloc

import pytest
from hypothesis import given, settings

from kvscope_runtime.contract.bundle import PrefixVariant, PublicPrefix
from kvscope_runtime.contract.engine import CacheStats, Outcome
from kvscope_runtime.gate.access.call import CURRENT
from kvscope_runtime.gate.prompts.outline import sketch
from kvscope_runtime.gate.prompts.past import Past, Seen
from tests.support import bundles
from tests.support.agents import APIS, body_for, prose, reversed_keys, tools, with_strict
from tests.support.agents import JSON as ANY_JSON

BLOCK = 32
SYSTEM, TOOLS = prose(0, 900), tools(3)
TURNS = [prose(number, 300) for number in range(1, 8)]


def common(one, other):
    return next(
        (at for at, pair in enumerate(zip(one, other + "\0", strict=False)) if len({*pair}) > 1), len(one)
    )


@pytest.fixture
def send(bench):
    """Returns the record's `changed` and `change`. `prints` are the fields that the template prints."""
    bench.pod.cache.stats = CacheStats(100, BLOCK, {}, 0, {}, 1.0, 0, {})
    cached = {}

    async def send(turns, *, tenant="a", path=APIS[0], prints=("tools",), headers=(), **parts):
        parts = {"system": SYSTEM, "tools": TOOLS} | parts
        prompt = "".join([*(json.dumps(parts.get(name)) for name in prints), parts["system"], *turns])

        async def engine(connection, receive, reply):
            call = CURRENT.get()
            earlier = cached.setdefault(call.stamp.salt, [""])
            matched = min(max(common(prompt, each) for each in earlier), len(prompt) - 1)
            matched -= matched % BLOCK
            earlier.append(prompt)
            reason = "complete" if len(prompt) - matched <= BLOCK else "diverged" if matched else "cold"
            call.note(Outcome(len(prompt), matched, 0, reason))
            await reply({"type": "http.response.start", "status": 200, "headers": []})
            await reply({"type": "http.response.body", "body": b"{}"})

        bench.app = engine
        send.response = await bench.post(tenant, path, headers=headers, **body_for(path, turns, **parts))
        return bench.records[-1].get("changed"), bench.records[-1].get("change")

    return send


def message(path, number):
    """Only a chat has its system prompt among its messages."""
    return f"{'input' if path == '/v1/responses' else 'messages'}[{number + (path == APIS[0])}]"


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize(
    ("turns", "parts", "part", "change"),
    [
        (TURNS[:5], {}, 3, "new"),
        ([*TURNS[:2], TURNS[6]], {}, 2, "new"),
        ([TURNS[6]], {}, 0, "new"),
        ([TURNS[0], TURNS[6], *TURNS[2:5]], {}, 1, "edited"),
        ([*TURNS[:2], TURNS[6], *TURNS[3:5]], {}, 2, "edited"),
        ([TURNS[6], *TURNS[1:5]], {}, 0, "edited"),
        (TURNS[2:5], {}, 0, "removed"),
        ([TURNS[0], *TURNS[5:], *TURNS[1:3]], {}, 1, "inserted"),
        (["12:01. " + TURNS[0]], {}, 0, "start"),
        (TURNS[:5], {"system": "It is 12:01. " + SYSTEM}, "system", "start"),
        (TURNS[:5], {"system": SYSTEM + " It is 12:01."}, "system", "edited"),
        (TURNS[:5], {"system": SYSTEM + "\n"}, "system", "whitespace"),
        (TURNS[:5], {"tools": tools(4)}, "tools", "edited"),
        (TURNS[:5], {"tools": TOOLS[::-1]}, "tools", "order"),
        (TURNS[:5], {"tools": reversed_keys(TOOLS)}, "tools", "key-order"),
        ([TURNS[6]], {"tools": with_strict(TOOLS, False)}, "tools", "strict"),
        ([TURNS[6]], {"effort": "high", "prints": ("effort", "tools")}, "reasoning_effort", "edited"),
    ],
)
async def test_each_change_is_named_on_each_api(bench, send, path, turns, parts, part, change):
    prints = {"prints": parts.get("prints", ("tools",))}
    await send(TURNS[:1], path=path, **prints)
    assert await send(TURNS[:3], path=path, **prints) == (message(path, 1), "new")
    part = part if isinstance(part, str) else message(path, part)
    assert await send(turns, path=path, **parts) == (part, change)
    header = send.response.headers.get("x-prefix-break")
    assert header == (None if change == "new" else f"{part}; change={change}")
    assert bench.records[-1]["compared_with"] in [each["request_id"] for each in bench.records[:2]]


async def test_a_difference_that_the_template_ignores_is_not_blamed(send):
    await send(TURNS[:1])
    assert await send(TURNS[:3], effort="high") == ("messages[2]", "new")
    assert await send([TURNS[0], TURNS[6], TURNS[2]], effort="low") == ("messages[2]", "edited")


@pytest.mark.parametrize("path", [*APIS, "/v1/completions"])
@pytest.mark.parametrize("where", ["system", "message"])
async def test_a_timestamp_is_found_in_requests_that_have_no_message_in_common(bench, send, path, where):
    for number, day in enumerate(["Monday", "Tuesday", "Wednesday"]):
        stamped = f"{day} 12:0{number}. {SYSTEM}{number}"
        system, turn = (stamped, TURNS[number]) if where == "system" else ("", stamped + TURNS[number])
        changed, change = await send([turn], path=path, system=system, tools=None, prints=())
    assert (bench.records[-1]["reason"], change) == ("cold", "start")
    assert (changed == "system") == (where == "system" and path in APIS)
    counts = {(s.name, *s.labels.values()): s.value for m in bench.metrics.collect() for s in m.samples}
    assert counts["kvscope_openings_total", "a", "", "never"] == 3
    assert counts["kvscope_prefix_breaks_total", "a", "", changed.partition("[")[0], "start"] == 2


async def test_a_prompt_like_no_other_has_no_cause(send):
    await send(TURNS[:3])
    assert await send(TURNS[4:], system=prose(9, 900), tools=None) == (None, None)


async def test_the_closest_variant_of_a_public_prefix_is_compared_with(bench, send):
    prefix = PublicPrefix(name="agent", system=SYSTEM, tools=TOOLS, variants=[PrefixVariant(strict=False)])
    bench.apply(**bundles.private("a", "b"), public_prefixes=[prefix])
    assert await send(TURNS[:1], tools=with_strict(TOOLS, False), effort="low") == (
        "reasoning_effort",
        "edited",
    )
    assert await send(TURNS[:1], tools=TOOLS[::-1], effort="low", tenant="b") == ("tools", "order")
    assert bench.records[-1]["compared_with_prefix"] == "agent"
    assert bench.records[-1]["also_changed"] == ["reasoning_effort"]


async def test_only_the_caller_s_own_past_counts(bench, send):
    bench.apply(**bundles.merged(bundles.private("a", "b"), bundles.group("team", "c", "d")))
    stamped = {"system": "12:01. " + SYSTEM}
    for first, other in ("a", "b"), ("c", "d"):
        await send(TURNS[:3], tenant=first)
        assert await send(TURNS[:3], tenant=other, **stamped) == (None, None)
        assert await send(TURNS[:3], tenant=first, cache_salt="apart", **stamped) == (None, None)
        assert await send(TURNS[:3], tenant=first, system="12:02. " + SYSTEM) == ("system", "start")


async def test_no_store_leaves_nothing_and_neither_does_a_retired_scope(bench, send):
    private = {"Cache-Control": "no-store"}
    await send(TURNS[:3], headers=private)
    assert bench.breaks.past.cost == 0
    await send(TURNS[:3])
    assert await send(TURNS[:3], system="12:01. " + SYSTEM, headers=private) == (None, None)
    assert bench.breaks.past.cost > 0
    assert SYSTEM[:16] not in repr([shelf.in_order for shelf in bench.breaks.past._shelves.values()])
    bench.apply(**bundles.private("a"))
    assert bench.breaks.past.cost == 0


def test_a_flood_is_bounded_and_spares_a_quiet_scope():
    past, rng = Past(capacity=10_000), random.Random(0)

    def add(scope):
        drawn = sketch(
            APIS[0], body_for(APIS[0], [rng.randbytes(200).hex()], system=rng.randbytes(200).hex())
        )
        own = past.of(scope, "1", hash(scope))
        past.add(own, Seen(drawn.outline, 1000, "x" * 128, own.keys(drawn)))
        return drawn.outline.head

    tracemalloc.start()
    quiet, first, *_, last = add("quiet"), *(add("flood") for _ in range(1500))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    kept = [
        past.of(s, "1", hash(s)).get(head)
        for s, head in [("quiet", quiet), ("flood", first), ("flood", last)]
    ]
    assert ([*map(bool, kept)], past.cost <= 10_000, held < 1_500_000) == ([True, False, True], True, True)


def test_cache_control_and_the_spelling_of_a_text_change_nothing():
    block = {"type": "text", "text": "hello", "cache_control": {"type": "ephemeral"}}
    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1"}
    plain = {"system": "hello", "messages": [{"role": "user", "content": "hello"}]}
    marked = {"system": [billing, block], "messages": [{"role": "user", "content": [block]}]}
    assert sketch("/v1/messages", plain) == sketch("/v1/messages", marked)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(ANY_JSON, ANY_JSON)
def test_any_body_has_an_outline_or_none(one, other):
    body = dict.fromkeys(("tools", "system", "reasoning", "thinking", "tool_choice"), other)
    drawn = sketch("/v1/messages", body | {"messages": one})
    assert (drawn is None) == (not isinstance(one, str | list))
