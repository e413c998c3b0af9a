"""The process behind a sandbox: it runs the control plane, the node and the operator until SIGTERM.

python -m kvscope.sandbox.supervisor STATE_FOLDER
"""

import asyncio
import contextlib
import json
import logging
import signal
import sys
from pathlib import Path

from kvscope.api.crds import crds
from kvscope.sandbox.control_plane import ControlPlane
from kvscope.sandbox.node.images import ENGINE_IMAGE, RUNTIME_IMAGE, runtime_variables
from kvscope.sandbox.node.node import LocalNode
from kvscope.sandbox.processes import Process, answers, free_port

OPERATOR_NAMESPACE = "kvscope-system"


def _start_operator(plane: ControlPlane, address: str) -> Process:
    variables = {
        **runtime_variables(),
        "HOME": str(plane.folder),
        "KUBECONFIG": str(plane.kubeconfig),
        "KVSCOPE_OPERATOR_NAMESPACE": OPERATOR_NAMESPACE,
        "KVSCOPE_RUNTIME_IMAGE": RUNTIME_IMAGE,
        "KVSCOPE_ENGINE_IMAGE": ENGINE_IMAGE,
        "KVSCOPE_HTTP_ADDRESS": address,
        "KVSCOPE_LEADER_ELECTION": "false",
        "KVSCOPE_LOG_FORMAT": "text",
    }
    command = [sys.executable, "-m", "kvscope", "operator"]
    return Process(command, log=plane.folder / "logs" / "operator.log", env=variables, cwd=plane.folder)


async def _keep_operator_running(plane: ControlPlane, node: LocalNode) -> None:
    await node.registered.wait()
    address = f"127.0.0.1:{free_port()}"
    ready = plane.folder / "ready.json"
    while True:
        with _start_operator(plane, address) as operator:
            if not ready.exists():
                await asyncio.to_thread(operator.wait_until, lambda: answers(f"http://{address}/readyz"))
                ready.write_text(json.dumps({"operator": f"http://{address}"}))
            while operator.popen.poll() is None:
                await asyncio.sleep(1)
        logging.warning("the operator exited with %s; starting it again", operator.popen.returncode)


async def _serve(plane: ControlPlane) -> None:
    node = LocalNode(plane)
    async with asyncio.TaskGroup() as group:
        group.create_task(node.run())
        group.create_task(_keep_operator_running(plane, node))


def main(folder: Path) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # Ends like Ctrl-C, on which asyncio cancels its tasks and so kills the containers.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with contextlib.suppress(KeyboardInterrupt), ControlPlane(folder) as plane:
        plane.kubectl("create", "namespace", OPERATOR_NAMESPACE)
        plane.kubectl.install_crds(crds())
        asyncio.run(_serve(plane))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
