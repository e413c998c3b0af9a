"""The operator's own port: metrics and probes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from kvscope.controllers.watches import WatchHealth


@asynccontextmanager
async def serving(address: str, health: WatchHealth) -> AsyncIterator[None]:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def probe(_: web.Request) -> web.Response:
        """A standby passes too, or it could never replace the leader in a rolling update."""
        if dead := health.dead():
            return web.Response(status=503, text=f"these watches have missed changes: {', '.join(dead)}\n")
        return web.Response(text="ok\n")

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/livez", probe), web.get("/readyz", probe)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    host, _, port = address.rpartition(":")
    try:
        await web.TCPSite(runner, host.strip("[]") or None, int(port)).start()
        yield
    finally:
        await runner.cleanup()
