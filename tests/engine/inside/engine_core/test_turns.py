"""Scopes at a full engine, on vLLM's real scheduler. Time is counted in steps."""

import functools
import itertools
from collections import Counter

import pytest

from kvscope_runtime.contract.bundle import Amount, Budget
from tests.support.rig import Rig, policy, stamp

A, B = stamp("a"), stamp("b")
_seeds = itertools.count(1)


def text(length=33):
    seed = next(_seeds)
    return [1000 * seed + position for position in range(length)]


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def build(request):
    return functools.partial(Rig, asynchronous=request.param, blocks=1024, max_requests=8, max_model_len=512)


def run(rig, steps):
    for _ in range(steps):
        rig.now += 0.1
        rig.step()


def steps_to_first_token(rig, who, tokens):
    request_id = rig.add(who, tokens)
    for steps in range(5000):
        if request_id in rig.cached_tokens:
            return steps
        run(rig, 1)
    raise AssertionError("it never ran")


def saturate(rig, senders, *, steps):
    """Keeps 24 requests of each scope open, and returns the tokens computed for each."""
    computed, execute = Counter(), rig.execute

    def counting(plan):
        for request_id, tokens in plan.num_scheduled_tokens.items():
            computed[rig.scheduler.kvscope.jobs[request_id].stamp.scope] += tokens
        return execute(plan)

    rig.execute = counting
    for _ in range(steps):
        held = Counter(job.stamp.scope for job in rig.scheduler.kvscope.jobs.values())
        for scope, (prompt, max_tokens) in senders.items():
            for _ in range(24 - held[scope]):
                rig.add(stamp(scope), prompt(), max_tokens=max_tokens)
        run(rig, 1)
    rig.execute = execute
    return computed


FULL = {
    "seats": {},
    "blocks": {"blocks": 128, "max_requests": 64},
    "tokens": {"batch_tokens": 64, "max_requests": 64},
    "hybrid blocks": {"blocks": 200, "max_requests": 64, "layout": ("full", "window")},
}


@pytest.mark.parametrize("shape", FULL.values(), ids=FULL)
def test_a_quiet_scope_does_not_wait_for_anothers_backlog(build, shape):
    waits = {}
    for stock in True, False:
        rig = build(stock=stock, **shape)
        noise = [rig.add(B, text(), max_tokens=100) for _ in range(100)]
        run(rig, 20)
        waits[stock] = steps_to_first_token(rig, A, text())
        rig.drain()
        assert {rig.finished[request_id] for request_id in noise} == {"length"}
    assert waits[False] <= 5 < 100 < waits[True]


def test_a_short_prompt_overtakes_a_long_prefill_which_still_ends(build):
    rig = build(batch_tokens=16)
    long = rig.add(B, text(500))
    run(rig, 2)
    assert steps_to_first_token(rig, A, text(9)) <= 3
    answer = rig.add(A, text(9), max_tokens=8)
    run(rig, 12)
    assert (answer in rig.finished, long in rig.finished) == (True, False)
    saturate(rig, {"a": (lambda: text(9), 1)}, steps=100)
    assert rig.finished[long] == "length"


def test_a_prompt_that_needs_the_whole_pool_ends_under_a_stream_of_short_ones(build):
    rig = build(batch_tokens=16, blocks=128)
    long = rig.add(B, text(500))
    saturate(rig, {"a": (lambda: text(9), 20)}, steps=600)
    assert rig.finished[long] == "length"
    assert len(rig.finished) > 50


def test_a_long_prompt_that_is_cached_counts_as_short(build):
    rig, conversation = build(batch_tokens=16), text(200)
    rig.ask(A, conversation)
    rig.add(B, text(500))
    run(rig, 2)
    assert steps_to_first_token(rig, A, [*conversation, 1, 2]) <= 3


@pytest.mark.parametrize("shape", FULL.values(), ids=FULL)
@pytest.mark.parametrize(
    "other", [(33, 16), (120, 2), (5, 60)], ids=["alike", "long prompts", "long answers"]
)
def test_waiting_scopes_are_served_tokens_in_proportion_to_their_weights(build, shape, other):
    rig = build(**shape | {"max_requests": 16})
    rig.configure(policy("b", budgets={"a": Budget(weight=3)}))
    computed = saturate(rig, {"a": (text, 16), "b": (lambda: text(other[0]), other[1])}, steps=1000)
    assert computed["a"] / computed["b"] == pytest.approx(3, rel=0.1)


def test_a_hit_is_cheap_for_its_caller(build):
    rig, opening = build(), text(200)
    rig.configure(policy("a", "b"))
    saturate(rig, {"a": (lambda: [*opening, *text(5)], 2), "b": (lambda: text(205), 2)}, steps=200)
    answered = Counter(outcome.matched_tokens > 0 for outcome in rig.outcomes.values())
    assert answered[True] > 10 * answered[False] > 0


@pytest.mark.parametrize(
    "shape", [{"blocks": 256}, {"blocks": 160, "max_requests": 32}], ids=["seats", "blocks"]
)
def test_turns_do_not_part_the_questions_about_one_document(build, shape):
    documents, work = [text(200) for _ in range(24)], {}
    for stock in True, False:
        rig = build(stock=stock, **shape)
        for index, document in enumerate(documents):
            for _ in range(8):
                rig.add(stamp(f"t{index % 12}"), [*document, *text(5)], max_tokens=8)
        rig.drain()
        work[stock] = (sum(rig.cached_tokens.values()), rig.scheduler.current_step)
    assert work[False][0] == work[True][0] == 24 * 7 * 200
    assert work[False][1] <= 1.05 * work[True][1]


def test_an_idle_scope_banks_no_credit_and_a_lone_one_runs_up_no_debt(build):
    rig, senders = build(), dict.fromkeys("ab", (text, 8))
    saturate(rig, {"a": senders["a"], "c": senders["a"]}, steps=300)
    saturate(rig, {"a": senders["a"]}, steps=300)
    computed = saturate(rig, senders, steps=200)
    assert computed["a"] / computed["b"] == pytest.approx(1, rel=0.1)


def test_a_lone_scope_gets_the_whole_engine_as_on_stock_vllm(build):
    prompts, ended = [text(10 + 7 * index) for index in range(40)], []
    for stock in True, False:
        rig = build(stock=stock, blocks=200, batch_tokens=64)
        for prompt in prompts:
            rig.add(A, prompt, max_tokens=30)
        rig.drain()
        ended.append((list(rig.finished), rig.scheduler.current_step))
    assert ended[0] == ended[1]


def test_a_scope_cannot_keep_every_adapter_slot(build):
    rig = build(adapters=True)
    for _ in range(100):
        rig.add(stamp("b", revision="theirs"), text(), max_tokens=100)
    run(rig, 5)
    assert 40 < steps_to_first_token(rig, stamp("a", revision="mine"), text()) < 60
    rig.drain()


@pytest.mark.parametrize("stages", [1, 4])
def test_a_request_that_sits_out_a_step_keeps_its_adapters_slot(build, stages):
    rig = build(adapters=True, batch_tokens=16, stages=stages)
    long = rig.add(stamp("b", revision="theirs"), text(200), max_tokens=8)
    run(rig, 2)
    base, other = rig.add(A, text(9)), rig.add(stamp("c", revision="mine"), text(5), max_tokens=30)
    rig.drain()
    assert list(rig.finished.items()) == [(base, "length"), (long, "length"), (other, "length")]


def test_a_limit_allows_for_the_steps_that_a_pipeline_runs_past_max_tokens():
    rig = Rig(asynchronous=True, stages=4)
    rig.configure(policy(budgets={"a": Budget(limit=Amount(tokens=4 * 4))}))
    requests = [rig.add(A, text(2), max_tokens=6) for _ in range(2)]
    while rig.scheduler.has_requests():
        rig.step()
        assert rig.scheduler.kvscope.cache.account("a").running <= 4
    assert [rig.finished[each] for each in requests] == ["length"] * 2


def test_a_wait_is_reported_with_its_cause(build):
    rig = build(max_requests=2)
    rig.configure(policy("a", budgets={"b": Budget(max_concurrent=1)}))
    ids = [rig.add(who, text(), max_tokens=10) for who in (B, B, A, A)]
    run(rig, 3)
    usage = rig.cache_stats().scopes
    assert [(usage[scope].waiting, usage[scope].queued) for scope in "ab"] == [(0, 1), (1, 0)]
    assert rig.stats.num_waiting_reqs == 1
    run(rig, 40)
    outcomes = [rig.outcomes[request_id] for request_id in ids]
    assert [each.queued_for for each in outcomes] == [None, "max-concurrent", None, "engine-full"]
    assert [each.queued_seconds > 0.9 for each in outcomes] == [False, True, False, True]


@pytest.mark.parametrize("layout", [("full",), ("full", "window")])
@pytest.mark.parametrize("bound", ["engine", "max_concurrent"])
def test_past_max_queued_the_newest_are_refused_unrun(build, layout, bound):
    rig = build(layout=layout, max_requests=2 if bound == "engine" else 8)
    budget = Budget(max_queued=3, max_concurrent=2 if bound == "max_concurrent" else None)
    rig.configure(policy("b", budgets={"a": budget}))
    ids = [rig.add(A, text(), max_tokens=5) for _ in range(8)]
    run(rig, 2)
    others = [rig.add(B, text()) for _ in range(8)]
    rig.drain()
    assert [rig.outcomes[request_id].refused for request_id in ids] == [None] * 5 + ["max-queued"] * 3
    assert {rig.finished[request_id] for request_id in (*ids[:5], *others)} == {"length"}


@pytest.mark.parametrize(("width", "refused"), [(5, None), (6, "max-queued")])
def test_a_batch_counts_whole_though_it_arrives_in_parts(build, width, refused):
    rig, ids = build(), []
    rig.configure(policy(budgets={"a": Budget(max_concurrent=2, max_queued=3)}))
    for index in range(width):
        ids.append(rig.add(A, text(), max_tokens=50, ticket=7, width=0 if index else width))
        run(rig, 1)
    rig.drain()
    assert {rig.outcomes[request_id].refused for request_id in ids} == {refused}


def test_max_wait_spares_the_rest_of_a_batch_whose_first_part_has_already_ended(build):
    rig = build()
    rig.configure(policy(budgets={"a": Budget(max_concurrent=1, max_wait=0)}))
    rig.ask(A, text(), ticket=77, width=2)
    rig.add(A, text(), max_tokens=20)
    rest, stranger = rig.add(A, text(), ticket=77, width=0), rig.add(A, text())
    rig.drain()
    assert (rig.finished[rest], rig.outcomes[stranger].refused) == ("length", "max-wait")
