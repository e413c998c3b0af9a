"""Runs vLLM's own API server, stepping in between its building the app and its serving it."""

import asyncio
import logging
import os
import signal
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import uvloop
from vllm import envs
from vllm.entrypoints.launchers.api_server import entry

from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.http.binding import Binder
from kvscope_runtime.gate.http.middleware import Gate
from kvscope_runtime.gate.lifecycle import life
from kvscope_runtime.gate.lifecycle.selftest import prove_salting
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.adapters import Adapters
from kvscope_runtime.gate.sync.steward import Steward
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.gate.telemetry.metrics import Metrics
from kvscope_runtime.vllm_bridge.api_server import hooks, schemas, settings
from kvscope_runtime.vllm_bridge.api_server.frontend import VllmEngine
from kvscope_runtime.vllm_bridge.api_server.protocol import BoundedHeadProtocol
from kvscope_runtime.vllm_bridge.compat import releases

logger = logging.getLogger(__name__)


def run(args: Namespace, *, pod: PodState, metrics: Metrics, store: StoreView, scratch: Path) -> None:
    entry.serve_http = partial(serve, entry.serve_http, pod, metrics, store, scratch)
    try:
        uvloop.run(entry.run_server(args))
    except Unfit:
        raise
    except Exception as error:
        if pod.life.started:
            raise
        logger.exception("vLLM failed to start")
        raise Unfit(f"vLLM failed to start: {str(error)[:1000]}") from error
    if pod.life.draining_since is None:
        raise SystemExit("vLLM's server has stopped. The log above says why.")


async def serve(
    serve_http: Any,
    pod: PodState,
    metrics: Metrics,
    store: StoreView,
    scratch: Path,
    app: Any,
    **options: Any,
) -> Any:
    """Takes the place of vLLM's `serve_http`, which it calls once the pod is fit to serve."""
    client = app.state.engine_client
    settings.check_engine(client.vllm_config, pod.enforced.bundle.version.identity)
    try:
        engine = VllmEngine(app.state)
        hooks.install(app.state, engine, pod)
        schemas.drop_refused_routes(app)
    except AttributeError as error:
        raise releases.misfit(pod.abilities.engine_version, error) from error
    life.follow_engine(pod, lambda: not client.errored)
    if not engine.caches_prefixes:
        pod.abilities.disabled = {"prefixCache": "vLLM does not cache prefixes for this model."}
    await prove_salting(engine)

    adapters = Adapters(pod, engine, store=store, scratch=scratch)
    steward = Steward(pod, engine, adapters=adapters)
    await steward.prepare()
    envs.enable_envs_cache()  # As the engine core does: several are read for each request.
    # Outside every other layer, so that even a 500 is explained, and no middleware sees a credential.
    gate = app.middleware_stack = Gate(
        app.middleware_stack or app.build_middleware_stack(),
        pod=pod,
        engine=engine,
        binder=Binder(adapters, undecided=schemas.undecided_fields(app)),
        metrics=metrics,
        # vLLM puts a prefix on each line of sys.stdout.
        write=partial(os.write, 1),
    )
    loop = asyncio.get_running_loop()
    tasks = [loop.create_task(steward.run()), loop.create_task(_live(app, pod, gate))]
    try:
        with pod.policy.telling(lambda: [*map(loop.call_soon_threadsafe, (gate.recheck, steward.wake))]):
            return await serve_http(app, http=BoundedHeadProtocol, **options)
    finally:
        for task in tasks:
            task.cancel()


async def _live(app: Any, pod: PodState, gate: Gate) -> None:
    while not getattr(getattr(app.state, "server", None), "started", False):
        await asyncio.sleep(life.POLL)
    await life.live_and_drain(pod, gate, drain_timeout=app.state.vllm_config.shutdown_timeout)
    signal.raise_signal(signal.SIGINT)  # vLLM's handler is still in place for this one.
