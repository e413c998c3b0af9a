"""vLLM's real front end, of either version, with kvscope's hooks in it. Only the model is pretended.

The app, its renderer and `AsyncLLM` are built as the launcher builds them. The engine core's client is
replaced by one that steps vLLM's real scheduler in this process.
"""

import asyncio
import contextlib
import json
from functools import partial
from typing import get_args
from unittest import mock

import httpx
import pytest
import pytest_asyncio
from vllm import SamplingParams, envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server import entry
from vllm.entrypoints.launchers.app import build_app
from vllm.exceptions import GracefulHTTPError
from vllm.inputs import tokens_input
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.platforms import current_platform
from vllm.tasks import SupportedTask
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.request import Request

from kvscope_runtime.contract import identity
from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.contract.engine import Stamp
from kvscope_runtime.gate.access import routes
from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.access.policy import Policy
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.gate.telemetry.metrics import Metrics
from kvscope_runtime.vllm_bridge.api_server import schemas, server, settings
from kvscope_runtime.vllm_bridge.compat import releases, wire
from tests.support import bundles
from tests.support.content import store_content, version_of
from tests.support.models import tiny_adapter, tiny_model
from tests.support.rig import Rig

SYSTEM = "You answer for Example Corp. " * 4
in_one_loop = pytest.mark.asyncio(loop_scope="module")


class SchedulerOnlyCore(Rig):
    def __init__(self):
        super().__init__(blocks=512, block_size=16, max_model_len=512)
        self.resources = mock.Mock(engine_dead=False)
        self.requests = []
        self._outputs = asyncio.Queue()

    async def add_request_async(self, request):
        self.requests.append(request)
        self.scheduler.add_request(Request.from_engine_core_request(request, self._hasher))

    async def abort_requests_async(self, request_ids):
        for request_id in request_ids:
            self.abort(request_id)

    async def get_output_async(self):
        while self._outputs.empty():
            await asyncio.sleep(0.001)
            self.step()
        return self._outputs.get_nowait()

    def receive(self, batch):
        self._outputs.put_nowait(batch)

    async def call_utility_async(self, method, *arguments):
        if method == wire.STATS_METHOD:
            return wire.STATS.dump_json(self.cache_stats())
        return self.configure(wire.decode_policy(*arguments))

    async def get_supported_tasks_async(self):
        return ("generate",)

    add_lora_async = remove_lora_async = mock.AsyncMock()
    shutdown = mock.Mock()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def app(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    store, model = StoreView(folder / "store", folder), tiny_model()
    store_content(store.root, model)
    bundle = bundles.bundle(
        **bundles.private("a", "b"),
        version=version_of(model),
        adapters=[bundles.adapter("tuned", store_content(store.root, tiny_adapter()), tenants=["a"])],
        public_prefixes=[PublicPrefix(name="p", system=SYSTEM)],
    )
    pod = PodState(name="chat-0", identity="sha256:0")
    pod.policy.enforce(Policy(bundle))
    args = settings.parse(["--max-model-len=512", "--enable-lora", "--enforce-eager", "--disable-log-stats"])
    settings.complete(args, bundle, store=store, scratch=folder, host="127.0.0.1")
    with (
        mock.patch.object(type(current_platform), "check_and_update_config"),
        mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=SchedulerOnlyCore()),
    ):
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        engine = AsyncLLM(config, executor_class=None, log_stats=False)

    built = asyncio.Future()

    async def hand_over(app, **_):
        built.set_result(app)
        await asyncio.Future()

    with (
        mock.patch.object(
            entry, "serve_http", partial(server.serve, hand_over, pod, Metrics(pod), store, folder)
        ),
        mock.patch.object(ProcessorInputs, "get_mm_hashes", ProcessorInputs.get_mm_hashes),
    ):
        serving = asyncio.create_task(entry.build_and_serve(engine, "", None, args))
        done, _ = await asyncio.wait([built, serving], return_when=asyncio.FIRST_COMPLETED)
        yield done.pop().result()
        serving.cancel()
        envs.disable_envs_cache()
        engine.shutdown()


async def post(app, tenant, path, body):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://pod") as client:
        headers = {"x-api-key": bundles.key_of(tenant)}
        return await client.post(path, json={"model": bundles.MODEL} | body, headers=headers)


def detail(response):
    assert response.status_code == 200, response.text
    return response.headers["cache-status"].rpartition("=")[2]


@in_one_loop
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
async def test_each_api_is_salted_and_explained(app, path, stream):
    prompt = f"{path} {stream} " * 10
    body = {
        "prompt": prompt if path == "/v1/completions" else None,
        "input": prompt,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": 2,
        "max_output_tokens": 2,
        "stream": stream,
        "cache_salt": f"{len(path)}{stream}",
    }
    assert [detail(await post(app, tenant, path, body)) for tenant in "aab"] == ["cold", "complete", "cold"]


@in_one_loop
async def test_an_adapter_runs_under_its_digest_and_answers_under_its_name(app):
    body = {"model": "tuned", "prompt": "hello", "max_tokens": 1}
    assert (await post(app, "a", "/v1/completions", body)).json()["model"] == "tuned"
    assert app.state.engine_client.engine_core.requests[-1].lora_request.lora_name.startswith("sha256:")
    assert (await post(app, "b", "/v1/completions", body)).status_code == 404


@in_one_loop
async def test_a_public_prefix_is_warm_before_the_first_request(app):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "hello"}]
    response = await post(app, "b", "/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 128


@in_one_loop
async def test_a_clients_ids_do_not_reach_the_engine(app):
    body = {"input": "hello", "max_output_tokens": 1, "request_id": "mine", "session_id": "mine"}
    for tenant in "ab":
        assert (await post(app, tenant, "/v1/responses", body)).headers["x-request-id"] == "mine"
    one, other = app.state.engine_client.engine_core.requests[-2:]
    assert one.session_id != other.session_id
    assert "mine" not in one.request_id + one.session_id


@in_one_loop
async def test_a_turn_that_the_server_starts_keeps_the_callers_stamp(app):
    """As after a built-in tool's result: the serving code loops, and the next prompt has no client salt."""
    from vllm.entrypoints.openai.responses.context import SimpleContext

    with (
        mock.patch.object(SimpleContext, "need_builtin_tool_call", side_effect=[True, False]),
        mock.patch.object(SimpleContext, "call_tool", mock.AsyncMock()),
        mock.patch.object(SimpleContext, "append_tool_output"),
    ):
        detail(await post(app, "a", "/v1/responses", {"input": "hello", "max_output_tokens": 1}))
    first, second = app.state.engine_client.engine_core.requests[-2:]
    assert "_1-" in second.request_id
    assert second.cache_salt == first.cache_salt
    assert second.cache_salt.startswith(wire.SALT_MARK)


@in_one_loop
async def test_only_allowed_routes_are_left_and_a_preflight_runs_none(app):
    assert {route.path for route in app.routes} <= routes.ALLOWED.keys()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://pod") as client:
        headers = {"Origin": "https://app.example.com", "Access-Control-Request-Method": "POST"}
        assert "Disallowed CORS origin" in (await client.options("/v1/completions", headers=headers)).text
        assert (await client.post("/v1/completions", headers=headers)).status_code == 401


@in_one_loop
async def test_a_request_that_did_not_pass_the_gate_never_runs(app):
    engine = app.state.engine_client
    before = len(engine.engine_core.requests)
    with pytest.raises(GracefulHTTPError, match="did not pass the gate"):
        await anext(engine.generate(tokens_input([1, 2, 3]), SamplingParams(), "stray"))
    assert len(engine.engine_core.requests) == before
    assert not engine.output_processor.has_unfinished_requests()


@in_one_loop
@pytest.mark.parametrize("uuid", [None, "1"])
async def test_media_is_keyed_by_scope_on_the_renderers_threads(app, uuid):
    from PIL import Image

    items = MultiModalDataParser().parse_mm_data({"image": Image.new("RGB", (8, 8))})
    inputs = ProcessorInputs([], items, {"image": [uuid]})

    async def key(salt):
        CURRENT.set(Call(stamp=Stamp(salt, "scope", "1", "caller")))
        threads = app.state.engine_client.renderer._mm_executor
        return await asyncio.get_running_loop().run_in_executor(threads, inputs.get_mm_hashes, "m", "sha256")

    first, repeat, other = await asyncio.gather(*map(key, "aab"))
    assert first == repeat != other


@pytest.fixture(scope="module")
def widest_app():
    """Every route that this vLLM can have, for any task and with every switch on."""
    switches = ("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    flags = ["--enable-scale-out", "--enable-tokenizer-info-endpoint", "--enable-offline-docs"]
    args = settings.parse([*flags, "--profiler-config", json.dumps({"profiler": "cuda"})])
    args.enable_fault_tolerance = args.tokens_only = True
    model = mock.MagicMock()
    model.get_pooling_task.return_value = "embed"
    with contextlib.ExitStack() as stack:
        for name in switches:
            stack.enter_context(mock.patch(f"vllm.envs.{name}", True))
        app = build_app(args, tuple(_literals(SupportedTask)), model)
        model.get_pooling_task.return_value = "classify"
        app.router.routes += build_app(args, ("classify",), model).routes
    return app


def _literals(annotation):
    return [
        each for arg in get_args(annotation) for each in ([arg] if isinstance(arg, str) else _literals(arg))
    ]


def test_every_route_is_allowed_or_refused_on_purpose(widest_app):
    paths = {route.path for route in widest_app.routes}
    assert paths >= {
        *routes.ALLOWED,
        "/invocations",
        "/v1/realtime",
        "/collective_rpc",
        "/v1/load_lora_adapter",
    }
    assert [path for path in paths - routes.ALLOWED.keys() if not routes.reason_refused(path)] == []


def test_every_field_of_every_allowed_route_is_decided(widest_app):
    declared = schemas.declared_fields(widest_app)
    assert declared.keys() == {path for path, route in routes.ALLOWED.items() if route.method == "POST"}
    assert all("model" in names for names in declared.values())
    assert {path: names for path, names in schemas.undecided_fields(widest_app).items() if names} == {}


def test_the_hooks_fit_this_version():
    assert releases.require_supported().startswith(("0.32.", "0.35."))


def test_every_refused_flag_is_one_that_vllm_has():
    assert set(" ".join(settings.REFUSED_FLAGS.values()).split()) <= vars(settings.parse([])).keys()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ('--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_both"}', "--kv-transfer-config"),
        ("--kv-events-config.enable_kv_cache_events=true", "--kv-events-config"),
        ("--enable_log_requests", "prompts to the log"),
        ("--scheduler-c=my.Scheduler", "--scheduler-cls is set by kvscope"),
        ("-dp=2", "--data-parallel-size"),
        ("--enable-prompt-embeds", "--enable-prompt-embeds"),
        ("--config=more.yaml", "unseen"),
        ("--prefix-caching-hash-algo=xxhash", "can collide"),
        ('--speculative-config={"method":"suffix"}', "other tenants' responses"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
    ],
)
def test_a_flag_that_would_undo_isolation_is_refused_however_spelled(flag, cause):
    with pytest.raises(Unfit, match=cause):
        settings.parse([flag])


def test_flags_must_be_the_identitys():
    inputs = {identity.BLOCK_SIZE: "32", identity.MAX_LORA_RANK: "16"}
    settings.check_identity(settings.parse(["--block-size=32", "--max-lora-rank=16"]), inputs)
    with pytest.raises(Unfit, match="block_size=64"):
        settings.check_identity(settings.parse(["--block-size=64"]), inputs)
    with pytest.raises(Unfit, match="dtype=unset"):
        settings.check_identity(settings.parse(["--block-size=32", "--dtype=float16"]), inputs)


@in_one_loop
async def test_the_running_engine_must_be_the_identitys(app):
    settings.check_engine(app.state.vllm_config, {identity.MAX_MODEL_LEN: "512"})
    with pytest.raises(Unfit, match="runs with 512"):
        settings.check_engine(app.state.vllm_config, {identity.MAX_MODEL_LEN: "4096"})
