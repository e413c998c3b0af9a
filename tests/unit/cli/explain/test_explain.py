import gzip
import json
from typing import get_args

import pytest

from kvscope.cli.explain import records
from kvscope_runtime.contract.engine import Reason
from kvscope_runtime.gate.access.call import Change
from kvscope_runtime.gate.telemetry import explain as gate
from tests.support.cli import kvscope

RECORD = {
    "event": gate.EVENT,
    "time": "2026-01-02T03:04:05.000+00:00",
    "request_id": "abc",
    "status": 200,
    "pod": "chat-1",
    "scope": "tenant/acme",
    "scope_kind": "Tenant",
    "policy": "private",
    "prompt_tokens": 1000,
    "block_size": 32,
    "reason": "cold",
}


def explain(*arguments, **fields):
    result = kvscope("explain", "abc", "-f", "-", *arguments, stdin=json.dumps(RECORD | fields))
    return " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("fields", "result", "expected"),
    [
        (
            {"reason": "complete", "matched_tokens": 992},
            "Hit",
            "992 of 1,000 prompt tokens (99%) were reused",
        ),
        ({"reason": "complete", "prompt_tokens": 9}, "Miss", "too short"),
        ({"pod_age_seconds": 40}, "Miss", "started 40s before"),
        ({"rank": 0}, "Miss", "only what was sent to rank 0 counts"),
        ({"rank": 1, "spilled": True}, "Miss", "not on its conversation's own"),
        ({"routed": "opening"}, "Miss", "by the caller and its opening"),
        ({"routed": "spilled"}, "Miss", "which this caller had overloaded"),
        ({"scope_kind": "Principal"}, "Miss", "the same key or subject"),
        ({"matched_tokens": 64, "public_tokens": 64}, "Partial hit", "after the public prefix"),
        (
            {"reason": "diverged", "matched_tokens": 96, "diverged_at_block": 3},
            "Partial hit",
            "first 96 tokens",
        ),
        (
            {"reason": "evicted", "eviction_cause": "limit"},
            "Miss",
            "Raise budget.limit in SharingPolicy private",
        ),
        ({"reason": "evicted", "eviction_cause": "pressure"}, "Miss", "Raise budget.guaranteed"),
        ({"reason": "evicted", "eviction_cause": "breach"}, "Miss", "despite its guarantee"),
        ({"reason": "expired"}, "Miss", "retention.maxIdle"),
        (
            {"reason": "complete", "matched_tokens": 96, "memory_tokens": 32, "disk_tokens": 64},
            "Hit",
            "32 from the memory tier and 64 from the disk tier",
        ),
        ({"reason": "rotated"}, "Miss", "has been retired since"),
        ({"reason": "adapter-changed", "adapter": "s", "adapter_revision": "v2"}, "Miss", "moved to v2"),
        ({"reason": "bypassed"}, "Bypassed", "no-store"),
        ({"reason": "bypassed", "scope_kind": "None"}, "Bypassed", "scope None"),
        ({"budget_wait_seconds": 2.5}, "Miss", "waited 2.5 s"),
        ({"queued_seconds": 2.5, "queued_for": "engine-full"}, "Miss", "raise budget.weight"),
        ({"queued_seconds": 2.5, "queued_for": "max-concurrent"}, "Miss", "raise budget.maxConcurrent"),
        ({"reason": None, "status": 429, "refusal": "queue_full"}, "Refused", "budget.maxQueued"),
        ({"reason": None, "status": 429, "refusal": "budget_exceeded"}, "Refused", "budget.maxWait"),
        ({"reason": None, "status": 400}, "Not run", "status 400"),
    ],
)
def test_each_outcome_has_its_own_words(fields, result, expected):
    text = explain(**fields)
    assert text.startswith(f"{result}: ")
    assert expected in text


def test_every_reason_of_the_runtime_is_known():
    assert records.EVENT == gate.EVENT
    assert [r for r in (*get_args(Reason), "newer") if "does not know" in explain(reason=r)] == ["newer"]


@pytest.mark.parametrize(
    ("changed", "change", "cause", "remedy"),
    [
        ("system", "start", "its system prompt began differently", "Move what varies"),
        ("system", "edited", "its system prompt was changed", "Keep the system prompt"),
        ("tools", "key-order", "JSON keys in another order", "SortToolKeys"),
        ("tools", "strict", "only in `strict`", "DropStrictFalse"),
        ("messages[4]", "system-message", "messages[4] is a system message", "SystemRemindersAsUser"),
        ("messages[2]", "edited", "messages[2] was changed", "only append"),
        ("reasoning_effort", "edited", "another reasoning_effort", "Keep reasoning_effort the same"),
    ],
)
def test_what_broke_the_prefix_is_named_with_its_remedy(changed, change, cause, remedy):
    why, advice = explain(changed=changed, change=change, compared_with="r1").split("What would help")
    assert ("this caller's request r1" in why, cause in why, remedy in advice) == (True, True, True)
    assert "variant" not in advice


def test_a_difference_from_a_public_prefix_may_be_declared():
    text = explain(changed="tools", change="strict", also_changed=["thinking"], compared_with_prefix="agent")
    assert "These differed too: thinking." in text
    assert "add a variant with strict to the public prefix agent" in text


def test_a_new_turn_needs_no_remedy_and_every_change_is_known():
    text = explain(reason="diverged", matched_tokens=96, changed="messages[3]", change="new")
    assert "Nothing broke: a new turn or question begins at messages[3]. Request" in text
    changes = (*get_args(Change), "newer")
    assert [c for c in changes if "does not know" in explain(changed="input[1]", change=c)] == ["newer"]


def test_a_saved_log_may_be_compressed_and_an_endless_line_is_refused(tmp_path):
    (tmp_path / "0.log.gz").write_bytes(gzip.compress(b"\xff\n" + json.dumps(RECORD).encode()))
    assert kvscope("explain", "abc", "-f", str(tmp_path)).stdout.startswith("Miss")
    assert "line 1: longer than" in kvscope("explain", "abc", "-f", "/dev/zero", code=2).stderr


def test_json_holds_the_whole_record():
    (request,) = json.loads(explain("-o", "json", added_later=1))["requests"]
    assert request["record"] == RECORD | {"added_later": 1}


def test_a_callers_text_stays_text():
    assert r"[red]doc\x1b]0;x\x07\u202e" in explain(evidence_revisions="[red]doc\x1b]0;x\x07\u202e")


def test_a_saved_log_may_have_prefixes_crlf_a_bom_and_noise():
    other = json.dumps(RECORD | {"request_id": "abcd"})
    log = f"\ufeff[pod/chat-1/engine] {json.dumps(RECORD)}\r\n\r\nINFO abc {{broken\r\n{other}\r\n"
    found = json.loads(kvscope("explain", "chatcmpl-abc", "-f", "-", "-ojson", stdin=log).stdout)["requests"]
    assert [request["record"] for request in found] == [RECORD]
    assert "no record of request ab;" in kvscope("explain", "ab", "-f", "-", stdin=log, code=1).stderr


def test_in_a_pods_log_a_record_is_a_whole_line():
    line = json.dumps(RECORD)
    assert len(list(records.records_in([line, "ERROR bad input " + line], "abc"))) == 1
