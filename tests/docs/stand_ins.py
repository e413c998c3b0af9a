"""The two things of the docs that the sandbox lacks: `docker`, and `kubectl port-forward`."""

import asyncio
import os
import shlex
import subprocess
import sys
from pathlib import Path

from kvscope.sandbox.control_plane import kubernetes_programs
from kvscope.sandbox.node.images import ENGINE_IMAGE, load_image
from kvscope.sandbox.sandbox import Sandbox
from kvscope_runtime.contract.pod import ENV_LISTEN_ADDRESS

PYTHON = shlex.quote(sys.executable)


def programs(sandbox):
    """A folder for the PATH."""
    folder = sandbox.folder / "stand-ins"
    for name in ("docker", "kubectl"):
        _script(folder / name, f'exec {PYTHON} {shlex.join([__file__, str(sandbox.folder), name])} "$@"')
    return folder


def _script(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def _docker(sandbox, words):
    """Builds nothing: the image is this Python, with what a kubelet would give the operator."""
    image = sandbox.folder / "image"
    match words:
        case ["build", "-f", file, "-t", tag, context] if Path(context, file).is_file():
            given = f"KUBECONFIG={shlex.quote(str(sandbox.kubeconfig))} KVSCOPE_ENGINE_IMAGE={ENGINE_IMAGE}"
            given += f" KVSCOPE_HTTP_ADDRESS=${ENV_LISTEN_ADDRESS}:8080"
            _script(image / "kvscope", f'{given} exec {PYTHON} -m kvscope "$@"')
            _script(image / "python", f'exec {PYTHON} "$@"')
            (image / "tag").write_text(tag)
        case ["push", tag] if tag == (image / "tag").read_text():
            load_image(sandbox.state, tag, python=image / "python")
        case _:
            sys.exit(f"unexpected: docker {words}")


def _kubectl(words):
    real = str(kubernetes_programs() / "kubectl")
    match words:
        case ["port-forward", *service, ports]:
            get = [real, "get", *service, "-ojsonpath={.spec.clusterIP}"]
            asyncio.run(_forward(subprocess.check_output(get, text=True), *map(int, ports.split(":"))))
        case _:
            os.execv(real, [real, *words])


async def _forward(address, local, remote):
    async def copy(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        their_reader, their_writer = await asyncio.open_connection(address, remote)
        await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))

    await (await asyncio.start_server(relay, "127.0.0.1", local)).serve_forever()


if __name__ == "__main__":
    folder, program, *arguments = sys.argv[1:]
    _docker(Sandbox(Path(folder)), arguments) if program == "docker" else _kubectl(arguments)
