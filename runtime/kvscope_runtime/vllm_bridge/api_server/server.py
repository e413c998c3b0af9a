"""Runs vLLM's own API server, stepping in between its building the app and its serving it."""

import asyncio
import logging
import os
import signal
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import uvloop
from vllm import envs
from vllm.entrypoints.launchers.api_server import entry

from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.access.errors import Refusal, Unfit
from kvscope_runtime.gate.http.binding import Binder
from kvscope_runtime.gate.http.middleware import SHUTTING_DOWN, Gate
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

POLL = 0.05
QUIET = 0.5
"""A draining pod stops once it has had no open request for this many seconds."""

logger = logging.getLogger(__name__)


def run(args: Namespace, *, pod: PodState, metrics: Metrics, store: StoreView, scratch: Path) -> None:
    entry.serve_http = partial(serve, entry.serve_http, pod, metrics, store, scratch)
    try:
        uvloop.run(entry.run_server(args))
    except Unfit:
        raise
    except Exception as error:
        if pod.started:
            raise
        logger.exception("vLLM failed to start")
        raise Unfit(f"vLLM failed to start: {str(error)[:1000]}") from error
    if pod.draining_since is None:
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
        raise releases.misfit(pod.engine_version, error) from error
    pod.engine_alive = lambda: not client.errored
    if not engine.caches_prefixes:
        pod.disabled = {"prefixCache": "vLLM does not cache prefixes for this model."}
    await prove_salting(engine)

    calls: set[Call] = set()
    metrics.open_requests = calls.__len__
    adapters = Adapters(pod, engine, store=store, scratch=scratch, calls=calls, metrics=metrics)
    steward = Steward(pod, engine, adapters=adapters, metrics=metrics)
    await steward.prepare()
    envs.enable_envs_cache()  # As the engine core does: several are read for each request.
    # Outside every other layer, so that even a 500 is explained, and no middleware sees a credential.
    gate = app.middleware_stack = Gate(
        app.middleware_stack or app.build_middleware_stack(),
        pod=pod,
        engine=engine,
        binder=Binder(adapters, undecided=schemas.undecided_fields(app)),
        metrics=metrics,
        calls=calls,
        # vLLM puts a prefix on each line of sys.stdout.
        write=partial(os.write, 1),
    )
    loop = asyncio.get_running_loop()
    pod.on_policy = lambda: [loop.call_soon_threadsafe(step) for step in (gate.recheck, steward.wake)]
    tasks = [loop.create_task(steward.run()), loop.create_task(_live_and_drain(app, pod, gate, calls))]
    try:
        return await serve_http(app, http=BoundedHeadProtocol, **options)
    finally:
        pod.on_policy = lambda: None
        for task in tasks:
            task.cancel()


async def _live_and_drain(app: Any, pod: PodState, gate: Gate, calls: set[Call]) -> None:
    """vLLM's own drain stops its renderer first, which fails requests that are still on their way here."""
    while not getattr(getattr(app.state, "server", None), "started", False):
        await asyncio.sleep(POLL)
    told_to_stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_stop.set)
    pod.started = True
    logger.info("Serving")

    await told_to_stop.wait()
    busy = pod.draining_since = time.monotonic()
    deadline = busy + app.state.vllm_config.shutdown_timeout
    logger.info("Draining %d requests", len(calls))
    while time.monotonic() < min(deadline, busy + QUIET):
        await asyncio.sleep(POLL)
        busy = time.monotonic() if calls else busy
    for call in list(calls):
        gate.cut(call, Refusal(*SHUTTING_DOWN))
    await asyncio.sleep(POLL)
    signal.raise_signal(signal.SIGINT)  # vLLM's handler is still in place for this one.
