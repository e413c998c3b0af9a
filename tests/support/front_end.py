"""vLLM's real front end, of either version, with kvscope's hooks in it. Only the model is pretended.

The app, its renderer and `AsyncLLM` are built as the launcher builds them. The engine core's client is
replaced by one that steps vLLM's real scheduler in this process.
"""

import asyncio
import contextlib
from pathlib import Path
from unittest import mock

import httpx2
import uvicorn
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server import entry
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.request import Request

from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.gate.access.policy import Policy
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.adapter_reach import REHEARSALS, Fate, Rehearsal, Way
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.gate.telemetry.metrics import Metrics
from kvscope_runtime.vllm_bridge.api_server import server, settings, tensors
from kvscope_runtime.vllm_bridge.compat import wire
from tests.support import bundles
from tests.support.content import store_content, version_of
from tests.support.models import tiny_adapter, tiny_model
from tests.support.rig import Rig

SYSTEM = "You answer for Example Corp. " * 4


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

    async def call_utility_all_async(self, method, *arguments):
        if method == wire.CONTROL_METHOD:
            return [self.control(*arguments)]
        return [await getattr(self, f"{method}_async")(*arguments)]

    async def reset_prefix_cache_async(self, *arguments):
        return self.scheduler.reset_prefix_cache(*arguments)

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def collective_rpc_async(self, method, timeout, args):
        """The pretended model takes every tensor."""
        if method != "kvscope_rehearse":
            return []
        names = tensors.shapes(Path(args[0], "adapter_model.safetensors"))
        return [REHEARSALS.dump_json(Rehearsal(dict.fromkeys(names, Fate(Way.APPLIED))))]

    add_lora_async = remove_lora_async = mock.AsyncMock()
    shutdown = mock.Mock()


@contextlib.asynccontextmanager
async def front_end(folder):
    """The app once the pod is fit to serve, with the pod as its `pod`."""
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
    args.worker_extension_cls = ""  # There are no workers.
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
        mock.patch.object(entry, "serve_http", hand_over),
        mock.patch.object(uvicorn.Server, "startup", uvicorn.Server.startup),
    ):
        patches = server.step_in(pod=pod, metrics=Metrics(pod), store=store, scratch=folder)
        serving = asyncio.create_task(entry.build_and_serve(engine, "", None, args))
        try:
            done, _ = await asyncio.wait([built, serving], return_when=asyncio.FIRST_COMPLETED)
            app = done.pop().result()
            app.pod = pod
            yield app
        finally:
            serving.cancel()
            patches.undo()
            envs.disable_envs_cache()
            engine.shutdown()


async def post(app, tenant, path, body):
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://pod") as client:
        headers = {"x-api-key": bundles.key_of(tenant)}
        return await client.post(path, json={"model": bundles.MODEL} | body, headers=headers)


def detail(response):
    assert response.status_code == 200, response.text
    return response.headers["cache-status"].rpartition("=")[2]
