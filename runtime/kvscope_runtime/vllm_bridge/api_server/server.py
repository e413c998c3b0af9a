"""Runs vLLM's own API server, stepping in between its building the app and its serving it."""

import asyncio
import os
import signal
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
import uvloop
import vllm
from vllm import envs
from vllm.entrypoints.launchers.api_server import entry

from kvscope_runtime.contract.features import MEDIA_INPUTS
from kvscope_runtime.gate.access.ranks import Ranks
from kvscope_runtime.gate.http.binding import Binder
from kvscope_runtime.gate.http.middleware import Gate
from kvscope_runtime.gate.lifecycle import failures, life, selftest
from kvscope_runtime.gate.prompts.breaks import Breaks
from kvscope_runtime.gate.prompts.rewrites import Rewrites
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.adapters import Adapters
from kvscope_runtime.gate.sync.steward import Steward
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.gate.telemetry import redaction
from kvscope_runtime.gate.telemetry.metrics import Metrics
from kvscope_runtime.vllm_bridge.api_server import (
    intake,
    link,
    models,
    outputs,
    prompts,
    renderer,
    schemas,
    settings,
    spans,
    stamps,
    validation,
)
from kvscope_runtime.vllm_bridge.api_server.frontend import VllmEngine
from kvscope_runtime.vllm_bridge.api_server.proof import VllmProof, takes_media
from kvscope_runtime.vllm_bridge.api_server.protocol import BoundedHeadProtocol
from kvscope_runtime.vllm_bridge.compat import hooks, releases, stores
from kvscope_runtime.vllm_bridge.compat.patches import DoesNotFit, Patches

_write_record = partial(os.write, 1)  # vLLM puts a prefix on each line of sys.stdout.


def run(args: Namespace, *, pod: PodState, metrics: Metrics, store: StoreView, scratch: Path) -> None:
    patches = step_in(pod=pod, metrics=metrics, store=store, scratch=scratch)
    try:
        stores.keep_on_loopback(hooks.RANK_STORE, patches)
        uvloop.run(entry.run_server(args))
    except DoesNotFit as error:
        raise releases.misfit(vllm.__version__, error) from error
    if pod.life.draining_since is None:
        raise SystemExit(f"vLLM's server has stopped. {failures.root_cause()}")


def step_in(*, pod: PodState, metrics: Metrics, store: StoreView, scratch: Path) -> Patches:
    patches = Patches()
    listening: list[Any] = []

    async def serve_when_fit(app: Any, **options: Any) -> Any:
        gate, steward = await _prepare(app, patches, pod=pod, metrics=metrics, store=store, scratch=scratch)
        loop, drain_timeout = asyncio.get_running_loop(), app.state.vllm_config.shutdown_timeout
        work = (steward.run(), live(gate, drain_timeout), metrics.held.run(_write_record))
        tasks = [loop.create_task(each) for each in work]
        try:
            with pod.policy.telling(lambda: [*map(loop.call_soon_threadsafe, (gate.recheck, steward.wake))]):
                return await serve_http(app, http=BoundedHeadProtocol, **options)
        finally:
            for task in tasks:
                task.cancel()

    async def live(gate: Gate, drain_timeout: float) -> None:
        while not any(server.started for server in listening):
            await asyncio.sleep(life.POLL)
        await life.live_and_drain(pod, gate, drain_timeout=drain_timeout)
        signal.raise_signal(signal.SIGINT)  # vLLM's handler is still in place for this one.

    def listen_if_gated(server: Any, *args: Any, **kwargs: Any) -> Any:
        if server.config.http is not BoundedHeadProtocol:
            raise DoesNotFit("vLLM went to open its port without the gate, past the hook `server`")
        listening.append(server)
        return listen(server, *args, **kwargs)

    serve_http = patches.wrap(hooks.SERVER, entry, "serve_http", serve_when_fit)
    # It can only fire after the self-test. If it does not, the pod never becomes Ready.
    listen = Patches().wrap(hooks.LISTENER, uvicorn.Server, "startup", listen_if_gated)
    return patches


async def _prepare(
    app: Any, patches: Patches, *, pod: PodState, metrics: Metrics, store: StoreView, scratch: Path
) -> tuple[Gate, Steward]:
    """All that comes between vLLM's building its app and the pod's being fit to serve."""
    patches.roots["app"], client, bundle = app, app.state.engine_client, pod.enforced.bundle
    settings.check_engine(client.vllm_config, bundle.version.identity)
    try:
        engine = VllmEngine(app.state)
        _hook_serving_code(app.state, engine, pod, patches)
        undecided = schemas.undecided(app)
        schemas.drop_refused_routes(app)
        validation.bound_validation(app, patches)
    except AttributeError as error:
        raise DoesNotFit(error) from error
    life.follow_engine(pod, lambda: not client.errored)
    adapters = Adapters(pod, engine, store=store, scratch=scratch)
    seats = client.vllm_config.scheduler_config.max_num_seqs
    ranks = Ranks(engine.ranks, seats=seats) if engine.ranks > 1 else None
    patches.fits(hooks.GATE)
    behind_gate = app.middleware_stack or app.build_middleware_stack()
    gate = Gate(
        behind_gate,
        pod=pod,
        engine=engine,
        binder=Binder(
            adapters,
            Rewrites(bundle.version.identity),
            Breaks(pod),
            undecided=schemas.undecided_fields(app),
            ranks=ranks,
        ),
        metrics=metrics,
        write=_write_record,
    )
    # Outside every other layer, so that even a 500 is explained, and no middleware sees a credential.
    patches.wrap(hooks.GATE, app, "middleware_stack", gate)
    await link.on_workers(client, "kvscope_attach")
    proof = VllmProof(app, patches, behind_gate=behind_gate, model=bundle.served_names[0])
    await selftest.run(pod, engine, proof, version=vllm.__version__, undecided=undecided)
    if MEDIA_INPUTS in pod.abilities.disabled:
        renderer.refuse_media(client.renderer, patches)

    failures.stop_quoting()
    steward = Steward(pod, engine, adapters=adapters)
    await steward.prepare()
    redaction.mute_native_warnings()
    envs.enable_envs_cache()  # As the engine core does: several are read for each request.
    return gate, steward


def _hook_serving_code(state: Any, engine: VllmEngine, pod: PodState, patches: Patches) -> None:
    client = state.engine_client
    link.listen(client, patches)
    stamps.stamp_requests(client, engine.loras, patches)
    outputs.count_outputs(client.output_processor, patches)
    prompts.fingerprint_prompts(client.output_processor, patches)
    models.bind_models(state.openai_serving_models, engine.loras, pod, patches)
    intake.pace_prompts(client, patches)
    renderer.share_threads(client.renderer, patches)
    if takes_media(client):
        renderer.scope_media(client.renderer, patches)
        renderer.bound_decoding(patches)
    if engine.generates:
        patches.fits(hooks.RENDERER)
    if client.output_processor.tracing_enabled:
        spans.annotate_spans(client.output_processor, pod, patches)
