"""Whatever the bytes, the gate's own parsers answer or refuse."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvscope_runtime.gate.access import fields
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.access.headers import RequestHeaders, is_request_id
from kvscope_runtime.gate.http import body

PIECES = [*(bytes([each]) for each in b'{}[]",:\\ 1\x00\xff'), b'"a":', b"\\ud800", b"\xef\xbb\xbf", b"NaN"]
NAMES = [b"authorization", b"x-api-key", b"content-length", b"cache-control", b"x-evidence-revisions"]
VALUES = st.binary(max_size=12) | st.sampled_from([b"Bearer ", b"9" * 5000, "²".encode(), b"-1"])


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@given(st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join), st.booleans())
def test_the_gate_reads_a_body_as_vllm_does_or_not_at_all(inner, wrapped):
    raw = b'{"a":"%s"}' % inner if wrapped else inner
    with contextlib.suppress(Refusal):
        assert repr(body.parse(raw)) == repr(json.loads(raw))


@pytest.mark.parametrize(
    ("raw", "code"),
    [
        (nested(body.MAX_DEPTH + 1), "body_too_deep"),
        (nested(500_000), "body_too_deep"),
        (b'{"a":[' + b"[]," * body.MAX_MARKS, "body_too_large"),
        (b'{"b":[%s1]}' % (b"{}," * body.MAX_CONTAINERS), "body_too_large"),
        (json.dumps(dict.fromkeys(range(body.MAX_STRINGS + 1))).encode(), "body_too_large"),
        ('{"priority": 1}'.encode("utf-16"), "body_invalid"),
        ('{"priority": 1}'.encode("utf-16-le"), "body_invalid"),
        (b'{"n": ' + b"9" * 5000 + b"}", "body_invalid"),
        (b"[]", "body_invalid"),
        (b"", "body_invalid"),
    ],
    ids=lambda value: str(value[:16]),
)
def test_a_body_past_a_limit_or_not_an_object_is_refused(raw, code):
    with pytest.raises(Refusal) as raised:
        body.parse(raw)
    assert raised.value.code == code


def test_real_use_is_within_the_limits():
    assert body.parse(nested(body.MAX_DEPTH))
    assert body.parse(json.dumps({"prompt": '"' * 1_000_000}).encode())
    assert body.parse(json.dumps({"prompt": "[{" * 100_000}).encode())
    assert len(body.parse(json.dumps({"prompt": [[1] * 1_000_000]}).encode())["prompt"][0]) == 1_000_000


@given(st.dictionaries(st.sampled_from([*fields.REFUSED, "prompt", "model", "new", "x"]), st.integers(0, 1)))
def test_only_decided_fields_survive_screening(sent):
    with contextlib.suppress(Refusal):
        kept = fields.screen(sent, allowed=fields.COMPLETION, unknown={"new"})
        assert kept == {name: sent[name] for name in sent.keys() & {"prompt", "model"}}


@given(st.lists(st.tuples(st.sampled_from(NAMES), VALUES), max_size=5))
def test_any_headers_are_read_or_refused(raw):
    headers = RequestHeaders(raw)
    assert headers.content_length() >= 0
    assert headers.forwarded() == []
    with contextlib.suppress(Refusal):
        assert headers.evidence() != ""
    with contextlib.suppress(Refusal):
        credentials = headers.credentials()
        assert 1 <= len(credentials) <= 2
        assert all(each and any(each in value for _, value in raw) for each in credentials)


@pytest.mark.parametrize(
    ("value", "expected"), [(b"no-store", True), (b"max-age=0, No-Store", True), (b"no-stored", False)]
)
def test_no_store_is_one_directive_of_a_list(value, expected):
    assert RequestHeaders([(b"cache-control", value)]).cache_control().no_store == expected


def test_a_request_id_cannot_end_a_line():
    assert is_request_id("req_1.2-3")
    assert not is_request_id("req\n")
