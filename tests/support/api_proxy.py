"""A proxy on loopback in front of a test's own API server, through which faults are put in."""

import asyncio
import json
import threading

import aiohttp
from aiohttp import web

from kvscope.sandbox.processes import free_port


def is_write(request):
    return request.method != "GET" and "/leases" not in request.path


def refusal(status):
    body = {"kind": "Status", "code": status, "message": f"injected {status}"}
    return web.json_response(body, status=status, headers={"Retry-After": "0"})


class ApiProxy:
    def __init__(self, plane, folder):
        self._plane = plane
        self._port = free_port()
        config = json.loads(plane.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self._port}"}
        self.kubeconfig = folder / f"kubeconfig-{self._port}"
        self.kubeconfig.write_text(json.dumps(config))
        self.writes = []
        """The path of each write that was passed on, but for the Lease's."""
        self.intercept = None
        """`async (request)`, which may wait, or give a response in the server's place."""
        self.silent = False
        """Watches stay open and say nothing."""
        self._watches = set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._call(self._start())
        return self

    def __exit__(self, *_):
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def expire_watches(self):
        """Ends every watch as the server does once the history behind it has been compacted."""

        async def expire():
            gone = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}
            for response, upstream in list(self._watches):
                await response.write(json.dumps(gone).encode() + b"\n")
                upstream.close()

        self._call(expire())

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        self._session = aiohttp.ClientSession(
            self._plane.url,
            connector=aiohttp.TCPConnector(ssl=self._plane.ssl_context(), limit=0),
            headers={"Authorization": f"Bearer {self._plane.token}"},
            timeout=aiohttp.ClientTimeout(),
        )
        app = web.Application(client_max_size=1 << 24)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()

    async def _close(self):
        await self._runner.cleanup()
        await self._session.close()

    async def _handle(self, request):
        body = await request.read()
        if self.intercept and (response := await self.intercept(request)) is not None:
            return response
        headers = {"Content-Type": request.headers.get("Content-Type", "application/json")}
        try:
            async with self._session.request(
                request.method, request.rel_url, data=body, headers=headers
            ) as up:
                if "watch" in request.query and up.ok:
                    return await self._stream(request, up)
                data = await up.read()
        except aiohttp.ClientError:
            return refusal(503)
        if is_write(request):
            self.writes.append(request.path)
        return web.Response(status=up.status, body=data, content_type="application/json")

    async def _stream(self, request, upstream):
        response = web.StreamResponse()
        await response.prepare(request)
        self._watches.add((response, upstream))
        try:
            async for chunk in upstream.content.iter_any():
                if not self.silent:
                    await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            pass
        finally:
            self._watches.discard((response, upstream))
        return response
