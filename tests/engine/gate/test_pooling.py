"""Embeddings and scoring, on the tiny model run as an embedder."""

import pytest

from tests.support import bundles
from tests.support.engine import text
from tests.support.tiered_pod import FROM_MEMORY, TieredPod

BODIES = {
    "/v1/embeddings": lambda prompt: {"input": prompt},
    "/pooling": lambda prompt: {"input": prompt, "task": "embed"},
    "/v1/score": lambda prompt: {"queries": "hello", "documents": [prompt]},
    "/v2/rerank": lambda prompt: {"query": "hello", "documents": [prompt]},
}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    flags = {"runner": "pooling", "convert": "embed"}
    with TieredPod(tmp_path_factory.mktemp("embedder"), flags=flags, **bundles.private("a", "b")) as pod:
        yield pod


@pytest.mark.parametrize("path", BODIES)
def test_a_repeat_hits_and_another_tenant_misses(embedder, path):
    body = BODIES[path](text(257))
    responses = [embedder.post(tenant, path, body) for tenant in "aab"]
    assert [response.status_code for response in responses] == [200] * 3
    assert [embedder.record(response)["matched_tokens"] for response in responses] == [0, 256, 0]


@pytest.mark.parametrize("headers", [None, FROM_MEMORY], ids=["device", "memory"])
def test_a_cached_embedding_equals_a_computed_one(embedder, headers):
    body = {"input": text(257)}
    computed, hit = (embedder.post("a", "/v1/embeddings", body, headers=headers) for _ in range(2))
    assert embedder.served(hit) == (256 * bool(headers), 0)
    assert hit.headers["cache-status"] == "kvscope; hit; detail=complete"
    assert hit.json()["data"][0]["embedding"] == pytest.approx(
        computed.json()["data"][0]["embedding"], abs=1e-3
    )
