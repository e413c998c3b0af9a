import asyncio
import contextlib

import pytest

from kvscope.controllers.pod_client import get, pod_client, pod_url

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@contextlib.asynccontextmanager
async def pod(answer):
    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.readuntil(b"\r\n\r\n")
            await answer(reader, writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, pod_client() as client:
        yield client, pod_url(*server.sockets[0].getsockname(), "/status")


def test_an_ipv6_address_is_bracketed():
    assert pod_url("fd00::1", 8001, "/status?wait=1") == "http://[fd00::1]:8001/status?wait=1"


async def test_a_connection_that_the_pod_closes_as_it_is_reused_is_no_failure():
    async def answer_once(reader, writer):
        writer.write(OK)
        await reader.read(1)

    async with pod(answer_once) as (client, url):
        assert [(await get(client, url, timeout=30)).text for _ in range(3)] == ["ok"] * 3


async def test_a_dripping_answer_times_out():
    async def drip(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n")
        for _ in range(100):
            writer.write(b"x")
            await writer.drain()
            await asyncio.sleep(0.05)

    async with pod(drip) as (client, url):
        with pytest.raises(TimeoutError):
            await get(client, url, timeout=0.2)


async def test_neither_a_proxy_nor_a_redirect_gets_the_call(monkeypatch):
    async def accept(reader, writer):
        writer.write(OK)

    async def redirect(reader, writer):
        writer.write(f"HTTP/1.1 307 \r\nLocation: {other}\r\nContent-Length: 0\r\n\r\n".encode())

    async with pod(accept) as (_, other):
        monkeypatch.setenv("http_proxy", other.removesuffix("/status"))
        monkeypatch.setenv("no_proxy", "")
        async with pod(redirect) as (client, url):
            assert (await get(client, url, timeout=30)).status_code == 307
