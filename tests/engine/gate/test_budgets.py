"""Budgets on a live engine, whose pool holds 32,768 tokens."""

from concurrent.futures import ThreadPoolExecutor

from kvscope_runtime.contract.bundle import Amount, Budget
from tests.benchmarks.flood import TENANTS, flood
from tests.support import bundles
from tests.support.engine import text
from tests.support.waiting import eventually


def test_a_guaranteed_tenant_keeps_everything_while_others_flood(pod):
    pod.apply(**TENANTS)
    breached = pod.metric("kvscope_guarantee_breached_blocks_total")
    result = flood(pod, waves=2)
    assert (result.kept_during, result.kept_after, result.failed) == (1, 1, 0)
    assert pod.metric("kvscope_queued_seconds_total", tenant="noisy0", cause="engine-full") > 0
    assert pod.metric("kvscope_guarantee_breached_blocks_total") == breached


def test_requests_that_grow_into_a_limit_are_suspended_and_answer_as_without_it(pod):
    limited = bundles.private("a", budget=Budget(limit=Amount(tokens=640)))
    pod.apply(**bundles.merged(limited, bundles.private("b")))
    prompts = [letter * 100 for letter in "wxyz"]
    preemptions = pod.metric("vllm:num_preemptions_total")
    answers = [pod.complete(tenant, prompts, max_tokens=120).json()["choices"] for tenant in "ab"]
    assert answers[0] == answers[1]
    eventually(lambda: pod.metric("vllm:num_preemptions_total") > preemptions)


def test_budget_waits_are_counted_apart_from_vllms_queue(pod):
    pod.apply(**bundles.private("a", budget=Budget(limit=Amount(tokens=256))))
    with ThreadPoolExecutor() as threads:
        with pod.stream("a", text(250), max_tokens=3800):
            waiting = [threads.submit(pod.complete, "a", text(250)) for _ in range(3)]
            eventually(lambda: pod.metric("kvscope_scope_waiting_requests", scope="tenant/a") == 3)
            assert pod.metric("vllm:num_requests_waiting") == 0
        assert [each.result().status_code for each in waiting] == [200] * 3


def test_max_wait_refuses_all_of_a_calls_choices_or_none(pod):
    pod.apply(**bundles.private("a", budget=Budget(limit=Amount(tokens=256), max_wait=0.05)))
    with pod.stream("a", text(250), max_tokens=3800):
        assert pod.complete("a", text(250), n=3, temperature=1).status_code == 429
    eventually(lambda: pod.metric("vllm:num_requests_running") == 0)
    batch = pod.complete("a", [text(250) for _ in range(4)], max_tokens=32)
    assert len(batch.json()["choices"]) == 4


def test_past_max_concurrent_a_request_waits_and_past_max_queued_it_gets_429(pod):
    pod.apply(
        **bundles.merged(
            bundles.private("a", budget=Budget(max_concurrent=1, max_queued=1)), bundles.private("b")
        )
    )
    with ThreadPoolExecutor() as threads:
        with pod.stream("a", "hello", max_tokens=4000, ignore_eos=True):
            waiting = threads.submit(pod.complete, "a", "second")
            eventually(lambda: pod.metric("kvscope_scope_waiting_requests", scope="tenant/a") == 1)
            refused = pod.complete("a", "third", stream=True)
            assert pod.complete("b", ["another's"] * 3).status_code == 200
        record = pod.record(waiting.result())
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
    assert "retry-after" in refused.headers
    assert (record["status"], record["queued_for"], record["queued_seconds"] > 0) == (
        200,
        "max-concurrent",
        True,
    )
    assert [pod.complete("a", "choices", n=n, temperature=1).status_code for n in (3, 2)] == [429, 200]
