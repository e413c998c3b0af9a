"""The self-test against a real vLLM that has been changed, as a later release might be."""

import pytest
import uvicorn
import vllm
from vllm.entrypoints.launchers.api_server import entry
from vllm.entrypoints.launchers.app import build_app
from vllm.v1.core import kv_cache_utils

from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.gate.access import fields, routes
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.vllm_bridge.compat import releases
from kvscope_runtime.vllm_bridge.compat.patches import DoesNotFit, Patches
from tests.support.front_end import front_end, post


def bypass(monkeypatch, name):
    """vLLM keeps the method, but no longer calls what is put in its place."""
    put = Patches._set
    monkeypatch.setattr(Patches, "_set", lambda self, *what: what[1] == name or put(self, *what))


async def reuse(app, **fields):
    body = {"prompt": "hello " * 20, "max_tokens": 1} | fields
    responses = [await post(app, tenant, "/v1/completions", body) for tenant in "aab"]
    return [each.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for each in responses]


async def test_an_engine_that_ignores_salts_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(kv_cache_utils, "generate_block_hash_extra_keys", lambda *args, **_: (None, args[3]))
    with pytest.raises(Unfit, match="ignores salts"):
        async with front_end(tmp_path):
            pass


async def test_an_owner_check_that_passes_anything_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(ScopedCache, "owns", lambda *_: True)
    with pytest.raises(Unfit, match="past the owner check"):
        async with front_end(tmp_path):
            pass


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("get_computed_blocks", "hits"),
        ("add_request_async", "stamps"),
        ("middleware_stack", "gate"),
        ("lora_requests", "adapters"),
        ("submit", "threads"),
        ("finish_requests", "scheduler"),
    ],
)
async def test_without_a_hook_that_isolation_needs_the_pod_refuses_to_start(
    monkeypatch, tmp_path, name, hook
):
    bypass(monkeypatch, name)
    with pytest.raises(Unfit, match=f"the hook `{hook}`, by which .* did not call `{name}`"):
        async with front_end(tmp_path):
            pass


@pytest.mark.parametrize(
    ("name", "hook", "off"),
    [
        ("free_block_queue", "free-list", {"budgets", "publicPrefixes", "adaptiveEviction", "expiry"}),
        ("schedule", "queue", {"budgets", "fairQueue"}),
        ("waiting", "turns", {"fairQueue"}),
        ("get_num_blocks_to_allocate", "guarantees", {"budgets"}),
        (
            "record_prefix_cache_stats",
            "findings",
            {"explanations", "budgets", "fairQueue", "adaptiveEviction"},
        ),
        ("process_outputs", "outcomes", {"explanations", "budgets", "fairQueue"}),
        ("model_name", "names", {"modelNames"}),
    ],
)
async def test_without_any_other_its_features_go_off_and_the_pod_serves(
    monkeypatch, tmp_path, name, hook, off
):
    bypass(monkeypatch, name)
    async with front_end(tmp_path) as app:
        report = app.pod.report()
        assert (report.missing_hooks, report.disabled.keys()) == ((hook,), off)
        assert all(f"the hook `{hook}`" in why for why in report.disabled.values())
        assert report.public_prefixes["p"].state == ("failed" if "publicPrefixes" in off else "ready")
        assert await reuse(app) == [0, 112, 0]
        assert app.pod.cache.stats.owner_mismatches == 0


async def test_a_newer_release_serves_refuses_what_is_new_and_says_so(monkeypatch, tmp_path):
    def with_a_new_route(*args, **kwargs):
        app = build_app(*args, **kwargs)
        app.get("/v1/novelty")(lambda: "shared")
        return app

    monkeypatch.setattr(vllm, "__version__", "1.0.0")
    monkeypatch.setattr(entry, "build_app", with_a_new_route)
    monkeypatch.setitem(routes.ALLOWED, "/v1/completions", routes.Route("POST", fields.COMPLETION - {"seed"}))
    assert releases.require_supported() == "1.0.0"
    async with front_end(tmp_path) as app:
        report = app.pod.report()
        assert "vLLM 1.0.0 is newer" in report.unreviewed
        assert "refuses /v1/novelty, `seed` of /v1/completions" in report.unreviewed
        assert (await post(app, "a", "/v1/novelty", {})).json()["error"]["code"] == "route_unknown"
        refused = await post(app, "a", "/v1/completions", {"prompt": "a", "seed": 1})
        assert refused.json()["error"]["code"] == "field_refused"
        assert await reuse(app) == [0, 112, 0]


async def test_a_server_that_starts_in_another_way_opens_no_port(tmp_path):
    async with front_end(tmp_path) as app:
        with pytest.raises(DoesNotFit, match="without the gate"):
            await uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0)).startup()
