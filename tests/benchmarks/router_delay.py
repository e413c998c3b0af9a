"""The delay that the router adds: a request through real HAProxy, less the same one straight to the pod.

    python -m tests.benchmarks.router_delay [--requests N]

The two take turns, each on a connection that stays open. The body is an agent's conversation, with source
code in its tool results, and names no session, so the router reads all of it. The pod only reads and answers.
"""

import argparse
import http.client
import json
import ssl
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from kvscope.sandbox.certificates import write_certificate
from kvscope_runtime.contract.pod import SERVING_PORT
from tests.support.router import Network

SIZES = (4_000, 400_000)
CODE = Path(json.__file__).with_name("decoder.py").read_text()


def body_of(size):
    messages = [{"role": "user", "content": CODE[:1000]}]
    while len(body := json.dumps({"messages": messages, "model": "m", "system": CODE[:1000]})) < size - 500:
        call = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"path": "decoder.py"}}
        start = len(messages) * 700 % 10_000
        result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": CODE[start : start + 1500]}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return body.encode()


async def answer(request):
    await request.read()
    return web.json_response({})


def milliseconds(connection, body):
    started = time.perf_counter()
    connection.request("POST", "/v1/messages", body, {"x-api-key": "key"})
    response = connection.getresponse()
    assert (response.status, response.read()) == (200, b"{}")
    return (time.perf_counter() - started) * 1000


def measure(folder, *, tls, requests):
    server = client = None
    if tls:
        write_certificate(certificate=folder / "tls.crt", key=folder / "tls.key")
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.load_cert_chain(folder / "tls.crt", folder / "tls.key")
        client = ssl.create_default_context(cafile=folder / "tls.crt")
        client.check_hostname = False
    with Network(folder) as network:
        pod = network.pod(answer, tls=server)
        router = urlsplit(network.router(certificates=folder if tls else None).url).hostname
        connect, options = (
            (http.client.HTTPSConnection, {"context": client}) if tls else (http.client.HTTPConnection, {})
        )
        ways = [connect(host, SERVING_PORT, **options) for host in (pod, router)]
        for body in map(body_of, SIZES):
            pairs = [[milliseconds(way, body) for way in ways] for _ in range(requests)]
            direct, routed = map(statistics.median, zip(*pairs, strict=True))
            figures = f"{direct:.2f} ms | {routed:.2f} ms | {routed - direct:.2f} ms"
            print(f"| {len(body) / 1000:.0f} KB{', TLS' * tls} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    count = parser.parse_args().requests
    print("| Body | Straight to the pod | Through the router | Added |\n|---|---:|---:|---:|")
    for tls in (False, True):
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), tls=tls, requests=count)
