"""The process behind a sandbox: it runs the control plane, the node and the operator until SIGTERM.

python -m kvscope.sandbox.supervisor STATE_FOLDER [--bare]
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
from kvscope.sandbox.node.images import ENGINE_IMAGE, RUNTIME_IMAGE, kvscope_images, python_variables
from kvscope.sandbox.node.node import LocalNode
from kvscope.sandbox.processes import Process, answers, free_port

OPERATOR_NAMESPACE = "kvscope-system"


def start_operator(state: Path, address: str, *, image: str = RUNTIME_IMAGE) -> Process:
    """The operator that this kvscope image holds. As in the chart, its pods get the same image."""
    python = Path(kvscope_images(state)[image])
    variables = {
        **python_variables(python),
        "HOME": str(state),
        "KUBECONFIG": str(state / "kubeconfig"),
        "KVSCOPE_OPERATOR_NAMESPACE": OPERATOR_NAMESPACE,
        "KVSCOPE_RUNTIME_IMAGE": image,
        "KVSCOPE_ENGINE_IMAGE": ENGINE_IMAGE,
        "KVSCOPE_HTTP_ADDRESS": address,
        "KVSCOPE_LEADER_ELECTION": "false",
        "KVSCOPE_LOG_FORMAT": "text",
    }
    command = [str(python), "-m", "kvscope", "operator"]
    return Process(command, log=state / "logs" / "operator.log", env=variables, cwd=state)


async def _keep_operator_running(plane: ControlPlane, ready: Path) -> None:
    address = f"127.0.0.1:{free_port()}"
    while True:
        with start_operator(plane.folder, address) as operator:
            if not ready.exists():
                await asyncio.to_thread(operator.wait_until, lambda: answers(f"http://{address}/readyz"))
                ready.write_text(json.dumps({"operator": f"http://{address}"}))
            while operator.popen.poll() is None:
                await asyncio.sleep(1)
        logging.warning("the operator exited with %s; starting it again", operator.popen.returncode)


async def _serve(plane: ControlPlane, *, bare: bool) -> None:
    ready = plane.folder / "ready.json"
    node = LocalNode(plane)
    async with asyncio.TaskGroup() as group:
        group.create_task(node.run())
        await node.registered.wait()
        if bare:
            ready.write_text("{}")
        else:
            await _keep_operator_running(plane, ready)


def main(folder: Path, *, bare: bool) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # Ends like Ctrl-C, on which asyncio cancels its tasks and so kills the containers.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with contextlib.suppress(KeyboardInterrupt), ControlPlane(folder) as plane:
        plane.kubectl("create", "namespace", OPERATOR_NAMESPACE)
        if not bare:
            plane.kubectl.install_crds(crds())
        asyncio.run(_serve(plane, bare=bare))


if __name__ == "__main__":
    main(Path(sys.argv[1]), bare="--bare" in sys.argv[2:])
