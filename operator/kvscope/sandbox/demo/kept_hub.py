"""Keeps the demo's hub open after the demo has ended, as a pod that runs this module."""

import signal
import sys
from pathlib import Path

from kvscope.sandbox.hub import Hub
from kvscope.sandbox.node.images import RUNTIME_IMAGE
from kvscope.sandbox.sandbox import Sandbox


def hand_over(hub: Hub, sandbox: Sandbox) -> None:
    """The pod takes the closed hub's port, and serves the files that each `main` ended with."""
    folder = sandbox.state / "hub" / "kept"
    for name, repository in hub.repositories.items():
        for path, blob in repository.commits.get(repository.resolve("main") or "", {}).items():
            file = folder / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(blob.content, Path):
                file.symlink_to(blob.content)
            else:
                file.write_bytes(blob.content)
    command = ["python", "-m", __name__, str(folder), str(hub.port)]
    spec = {"containers": [{"name": "hub", "image": RUNTIME_IMAGE, "command": command}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "hub"}, "spec": spec}
    sandbox.kubectl.within("kube-public").apply(pod)


def serve(folder: Path, port: int) -> None:
    hub = Hub(port=port)
    for repository in folder.glob("*/*"):
        hub.commit(str(repository.relative_to(folder)), {file.name: file for file in repository.iterdir()})
    with hub:
        signal.pause()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]))
