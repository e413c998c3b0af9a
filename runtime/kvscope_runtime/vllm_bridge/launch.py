"""The engine container's command: `python3 -m kvscope_runtime.vllm_bridge.launch [vLLM flags]`.

The admin port opens first, so that the operator can ask why a pod is not Ready. Then vLLM is imported and its
flags are checked while the fetcher downloads, the files are verified, and vLLM's own server runs with the
gate around it; in a group's worker pod, only vLLM's workers do. A pod that must not serve exits, and its
last line says why.
"""

import atexit
import logging
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

from prometheus_client import REGISTRY

from kvscope_runtime.contract import pod as layout
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.group.gauges import GroupGauges
from kvscope_runtime.gate.group.holdings import ADAPTERS_FOLDER
from kvscope_runtime.gate.http.admin import AdminServer
from kvscope_runtime.gate.lifecycle import failures
from kvscope_runtime.gate.lifecycle.startup import wait_for_bundle, wait_for_content
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.gate.sync.watcher import BundleWatcher
from kvscope_runtime.gate.telemetry import redaction
from kvscope_runtime.gate.telemetry.metrics import Metrics
from kvscope_runtime.vllm_bridge.api_server import nodes, settings
from kvscope_runtime.vllm_bridge.compat import releases, tier_settings


def main() -> int:
    last_words: list[str] = []
    # Registered before vLLM's own handlers, so it runs after them. Kubernetes shows the end of the log.
    atexit.register(_say_last, last_words)
    # A container's first process ignores every signal that it has no handler for.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _configure_logging()
    try:
        _launch(sys.argv[1:])
    except Unfit as error:
        last_words.append(f"{layout.REFUSAL}{' '.join(str(error).split())}\n")
        return 1
    except KeyboardInterrupt:
        pass
    return 0


def _launch(flags: list[str]) -> None:
    name, identity = _variable(layout.ENV_POD_NAME), _variable(layout.ENV_IDENTITY)
    pod = PodState(name=name, identity=identity, has_disk=tier_settings.disk() is not None)
    store = StoreView(Path(_variable(layout.ENV_STORE_DIR)), Path(_variable(layout.ENV_STATE_DIR)))
    host = os.environ.get(layout.ENV_LISTEN_ADDRESS) or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    metrics = Metrics(pod)
    if layout.ENV_LEADER not in os.environ:
        REGISTRY.register(metrics)  # vLLM's own join them there.
    AdminServer(host, layout.ADMIN_PORT, pod=pod, registry=REGISTRY).start()
    BundleWatcher(Path(_variable(layout.ENV_BUNDLE_DIR), layout.BUNDLE_KEY), pod).start()
    failures.begin()
    try:
        _serve(flags, pod=pod, metrics=metrics, store=store, host=host)
    except Unfit:
        raise
    except Exception as error:
        if pod.life.started:
            raise
        logging.getLogger("kvscope_runtime").exception("vLLM failed to start")
        raise Unfit(f"vLLM failed to start: {failures.root_cause(error)}") from error


def _serve(flags: list[str], *, pod: PodState, metrics: Metrics, store: StoreView, host: str) -> None:
    settings.prepare_environment(os.environ)
    releases.require_supported()
    args = settings.parse(flags)
    bundle = wait_for_bundle(pod)
    settings.check_identity(args, bundle.version.identity)
    leader = os.environ.get(layout.ENV_LEADER, pod.name)
    if args.nnodes > 1:
        REGISTRY.register(GroupGauges(pod, leader=leader))
    wait_for_content(pod, store, bundle.version)

    scratch = Path(tempfile.mkdtemp(prefix="kvscope-"))
    settings.complete(args, bundle, store=store, scratch=scratch, host=host)
    if leader != pod.name:
        nodes.work(args, pod=pod, store=store, leader=leader, address=_variable(layout.ENV_LEADER_ADDRESS))

    from kvscope_runtime.vllm_bridge.api_server import server

    if args.nnodes > 1:
        nodes.lead(args, pod=pod, host=host)
        scratch = ADAPTERS_FOLDER
    server.run(args, pod=pod, metrics=metrics, store=store, scratch=scratch)


def _say_last(words: list[str]) -> None:
    logging.disable()
    for handler in logging.getLogger("kvscope_runtime").handlers:
        handler.acquire()  # The watcher's thread still runs, and may be about to write a line.
    os.write(2, "".join(words).encode())


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise Unfit(f"{name} is not set. This command runs in pods that the kvscope operator makes.")
    return value


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [kvscope] %(message)s"))
    logger = logging.getLogger("kvscope_runtime")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    redaction.install()


if __name__ == "__main__":
    sys.exit(main())
elif __name__ == "__mp_main__":  # Python runs this module first in each process that vLLM spawns.
    failures.watch()
