"""Whatever a tenant sends, the engine stays up. `make test-requests` runs many more."""

import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support import bundles
from tests.support.models import tiny_adapter
from tests.support.odd_requests import odd_request

FIRST = int(os.environ.get("KVSCOPE_TEST_SEED", "0"))
COUNT = int(os.environ.get("KVSCOPE_TEST_REQUESTS", "480"))
AT_ONCE = 8


def test_no_combination_of_allowed_fields_ends_the_engine_or_changes_anothers_answer(pod):
    adapter = bundles.adapter("tuned", pod.add_content(tiny_adapter()))
    pod.apply(**bundles.private("a", "b"), adapters=[adapter])
    # The first grammar picks the engine's backend for good, and later tests expect the usual one.
    assert pod.complete("a", "hello", structured_outputs={"regex": "a"}).status_code == 200

    def send(request):
        headers = pod.headers("a") | {"Content-Type": "application/json"}
        try:
            path, body = request
            return pod.http.post(path, content=json.dumps(body), headers=headers, timeout=60).status_code
        except httpx2.TransportError as error:
            return repr(error)

    def neighbours_answer():
        try:
            body = {"prompt": "hello world", "max_tokens": 4, "temperature": 0}
            answer = pod.http.post("/v1/completions", json=body, headers=pod.headers("b"), timeout=60).json()
        except httpx2.TransportError as error:
            return repr(error)
        return answer["choices"][0]["text"] if "choices" in answer else answer

    usual, statuses = neighbours_answer(), Counter()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        for first in range(FIRST, FIRST + COUNT, AT_ONCE):
            seeds = range(first, first + AT_ONCE)
            requests = [odd_request(seed, models=[bundles.MODEL, "tuned"]) for seed in seeds]
            answers = threads.map(send, requests)
            during = neighbours_answer()
            statuses.update(answers)
            if (during, after := neighbours_answer()) != (usual, usual):
                sent = "\n".join(ascii(request)[:600] for request in requests)
                pytest.fail(f"{during!r} and {after!r}, not {usual!r}, with {seeds}:\n{sent}")
    assert statuses[200] > COUNT // 3, statuses
    assert all(isinstance(status, int) for status in statuses), statuses
