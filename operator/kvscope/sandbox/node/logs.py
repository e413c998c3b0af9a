"""The kubelet's log route, through which the API server answers `kubectl logs`."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Collection

from aiohttp import web

from kvscope.sandbox.control_plane import ControlPlane
from kvscope.sandbox.node.container import Container
from kvscope.sandbox.node.pod import LocalPod


@contextlib.asynccontextmanager
async def serve_logs(plane: ControlPlane, pods: Collection[LocalPod]) -> AsyncIterator[int]:
    """Gives the port. Only the API server has the certificate that it asks of clients."""

    async def answer(request: web.Request) -> web.StreamResponse:
        where = request.match_info
        for pod in reversed(list(pods)):
            metadata = pod.manifest["metadata"]
            if (metadata["namespace"], metadata["name"]) == (where["namespace"], where["pod"]):
                return await _stream(request, pod.containers[where["container"]])
        raise web.HTTPNotFound(text=f'pod "{where["pod"]}" does not exist')

    app = web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", answer)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(plane.certificate, plane.key)
    context.load_verify_locations(plane.certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


async def _stream(request: web.Request, container: Container) -> web.StreamResponse:
    previous = request.query.get("previous") == "true"
    path = container.log(previous=previous)
    if not path.exists():
        raise web.HTTPBadRequest(text=f'container "{container.name}" has no such log yet')
    response = web.StreamResponse()
    await response.prepare(request)
    with path.open("rb") as file:
        lines = file.readlines()
        first = max(0, len(lines) - int(request.query.get("tailLines", len(lines))))
        limit = int(request.query.get("limitBytes", 0)) or None
        await response.write(b"".join(lines[first:])[:limit])
        while request.query.get("follow") == "true" and container.running and container.log() == path:
            await asyncio.sleep(0.1)
            await response.write(file.read())
    return response
