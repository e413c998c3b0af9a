"""What is retired is gone from the engine's KV tensors, which these tests read."""

import numpy as np
import pytest

from kvscope_runtime.contract.bundle import PublicPrefix
from tests.support import bundles
from tests.support.engine import cached, text
from tests.support.kv_probe import kv_bytes
from tests.support.models import tiny_adapter
from tests.support.waiting import eventually

NUMBERS_PER_TOKEN = 256


def wait_erased(pod):
    eventually(lambda: pod.report().erased == pod.bundle.serial)


@pytest.fixture
def tokens_held(pod):
    """Counts the tokens whose state is in memory, but for what the engine's start left there."""
    wait_erased(pod)
    start = np.frombuffer(kv_bytes(pod), np.uint32)

    def count():
        now = np.frombuffer(kv_bytes(pod), np.uint32)
        return round(np.count_nonzero((now != 0) & (now != start)) / NUMBERS_PER_TOKEN)

    return count


def without(pod, name):
    """The bundle in force, as if this Tenant had been deleted."""
    tenants = {key: each for key, each in pod.bundle.tenants.items() if key != name}
    return {"tenants": tenants, "scopes": {t.scope: pod.bundle.scopes[t.scope] for t in tenants.values()}}


def test_a_retired_tenants_bytes_are_overwritten_on_an_idle_engine_and_nobody_elses(pod, tokens_held):
    prompt = text(70)
    pod.complete("a", text(127))
    pod.complete("a", text(63), headers={"Cache-Control": "no-store"})
    assert tokens_held() >= 127
    # Its last block was one of a's, and it writes 6 of the 32 tokens.
    before = pod.complete("b", prompt, logprobs=0)
    pod.complete("a", text(45))
    pod.complete("b", text(3))

    pod.apply(**without(pod, "a"))
    wait_erased(pod)
    assert 64 + 3 <= tokens_held() <= 70 + 3
    assert pod.metric("kvscope_erased_serial") == pod.bundle.serial
    after = pod.complete("b", prompt, logprobs=0)
    assert cached(after) == 64
    logprobs = [each.json()["choices"][0]["logprobs"]["token_logprobs"] for each in (before, after)]
    assert logprobs[1] == pytest.approx(logprobs[0], abs=1e-3)


def test_erasure_waits_for_a_request_that_runs_through_a_rotation(pod, tokens_held):
    with pod.stream("a", text(40), max_tokens=4000) as stream:
        lines = stream.iter_lines()
        next(lines)
        report = pod.apply(**bundles.private("a", "b"))
        eventually(lambda: pod.metric("kvscope_scope_blocks") > 0)
        assert pod.report().erased < report.serial
        assert tokens_held() >= 40
    wait_erased(pod)
    assert tokens_held() == 0


def test_a_retired_revision_and_an_unpinned_prefix_are_overwritten_too(pod, tokens_held):
    tenants, digest = bundles.private("a"), pod.add_content(tiny_adapter(41))
    public = [PublicPrefix(name="p", system=text(100))]
    pod.apply(**tenants, adapters=[bundles.adapter("tuned", digest)], public_prefixes=public)
    pod.complete("a", text(70), model="tuned")
    pod.complete("a", prompt := text(33))
    assert tokens_held() >= 96 + 64 + 33

    pod.apply(**tenants)
    wait_erased(pod)
    assert 32 <= tokens_held() <= 33
    assert cached(pod.complete("a", prompt)) == 32
