"""Connections that would hold a buffer for ever, against uvicorn itself."""

import asyncio
import socket

import pytest
import uvicorn

from kvscope_runtime.vllm_bridge.api_server import protocol

REQUEST = b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n"
SIZE = 32 << 20


async def large_answer(connection, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": bytes(SIZE)})


@pytest.mark.asyncio
@pytest.mark.parametrize("sent", [REQUEST[:-2], REQUEST], ids=["a head without end", "an unread answer"])
async def test_a_client_that_stalls_is_dropped(monkeypatch, sent):
    config = uvicorn.Config(large_answer, http=protocol.BoundedHeadProtocol, lifespan="off", log_config=None)
    config.load()
    loop, state = asyncio.get_running_loop(), uvicorn.server.ServerState()

    async def connect(data):
        ours, theirs = socket.socketpair()
        await loop.connect_accepted_socket(lambda: config.http(config, state, {}), theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        writer.write(data)
        return reader, writer

    reader, _writer = await connect(REQUEST)
    assert len(await reader.read()) > SIZE

    monkeypatch.setattr(protocol, "PATIENCE", 0.05)
    reader, _writer = await connect(sent)
    async with asyncio.timeout(60):
        while state.connections:
            await asyncio.sleep(0.01)
    assert len(await reader.read()) < SIZE
