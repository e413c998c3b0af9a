"""The router's container as a local process, with real HAProxy and DNS, and pods that run no model."""

import asyncio
import contextlib
import hashlib
import itertools
import secrets
import threading

from aiohttp import web

from kvscope.api.cache_namespace import CacheNamespace
from kvscope.plan.rollout.router import objects
from kvscope.sandbox.node.dns import serve_names
from kvscope.sandbox.node.images import haproxy_variables
from kvscope.sandbox.processes import Process, answers
from kvscope.sandbox.resources import resource
from kvscope_runtime.contract.pod import ADMIN_PORT, READY_PATH, SERVING_PORT
from kvscope_runtime.gate.http.body import MAX_BYTES


async def echo(request):
    """Says which pod it is, and what it was sent."""
    digest = hashlib.sha256(await request.read()).hexdigest()
    return web.json_response({"pod": request.app[ADDRESS], "headers": dict(request.headers), "body": digest})


ADDRESS = web.AppKey("address", str)


async def _health(_):
    return web.Response(headers={"Cache-Status": "kvscope; fwd=bypass"})


class Router:
    def __init__(self, process, address, folder, scheme):
        self.process = process
        self.folder = folder
        self.url = f"{scheme}://{address}:{SERVING_PORT}"
        self.admin = f"http://{address}:{ADMIN_PORT}"

    def is_ready(self):
        return answers(self.admin + READY_PATH)

    def bar(self, *addresses):
        (self.folder / "next").write_text(" ".join(addresses))
        (self.folder / "next").replace(self.folder / "barred")


class Network(contextlib.ExitStack):
    """`listed` is what DNS says of the headless Service, and `direct` of the one past the router."""

    def __init__(self, folder):
        super().__init__()
        self.listed, self.direct = [], []
        self._folder = folder
        block = f"127.{240 + secrets.randbelow(15)}.{secrets.randbelow(256)}"
        self.addresses = (f"{block}.{number}" for number in itertools.count(1))
        self._runners = {}
        self.loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        thread.start()
        self.callback(lambda: (self.loop.call_soon_threadsafe(self.loop.stop), thread.join()))
        names = serve_names(lambda name, _: list(self.listed if name.endswith("headless") else self.direct))
        self._nameserver = self.run(names.__aenter__())
        self.callback(lambda: self.run(names.__aexit__(None, None, None)))
        self.callback(lambda: [*map(self.stop_pod, list(self._runners))])

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def pod(self, handler=echo, *, listed=True, tls=None, health=_health):
        app = web.Application(client_max_size=MAX_BYTES)
        address = app[ADDRESS] = next(self.addresses)
        app.router.add_get("/health", health)
        app.router.add_route("*", "/{path:.*}", handler)
        runner = self._runners[address] = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        self.run(runner.setup())
        self.run(web.TCPSite(runner, address, SERVING_PORT, ssl_context=tls).start())
        self.listed += [address] * listed
        return address

    def stop_pod(self, address):
        self.run(self._runners.pop(address).cleanup())

    def router(self, *, certificates=None, wait=True, **spec):
        """`certificates` is a folder that stands for the Secret of `service.tls`."""
        address = next(self.addresses)
        folder = self._folder / address
        folder.mkdir()
        for name, text in objects.FILES.items():
            (folder / name).write_text(text)
        manifest = resource("CacheNamespace", "chat", modelRef={"name": "m"}, **spec)
        manifest["metadata"]["namespace"] = "llm"
        env = objects.variables(CacheNamespace.model_validate(manifest)) | haproxy_variables()
        env |= dict.fromkeys(("HOME", "KVSCOPE_ROUTER_DIR"), str(folder))
        env |= dict.fromkeys(("KVSCOPE_POD_ADDRESS", "KVSCOPE_LISTEN_ADDRESS"), address)
        env |= {"KVSCOPE_NAMESERVER": self._nameserver}
        env |= {"KVSCOPE_TLS_DIR": str(certificates)} if certificates else {}
        process = self.enter_context(Process(["sh", folder / "start.sh"], log=folder / "router.log", env=env))
        router = Router(process, address, folder, "https" if certificates else "http")
        if wait:
            process.wait_until(router.is_ready, timeout=60)
        return router
