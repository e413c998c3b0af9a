"""Real HAProxy while pods come and go, certificates are renewed, and it is itself stopped."""

import asyncio
import signal
import ssl

import httpx2
import pytest
from aiohttp import web

from kvscope.sandbox.certificates import write_certificate
from tests.support.router import echo
from tests.support.waiting import eventually

KEY = {"Authorization": "Bearer key"}


def homes(http, router, count=60):
    answers = (http.post(router.url, json={"session_id": str(n)}, headers=KEY) for n in range(count))
    return [answer.raise_for_status().json()["pod"] for answer in answers]


def test_routers_agree_and_a_new_pod_takes_only_its_share(network, http):
    old = {network.pod() for _ in range(4)}
    first = network.router()
    before = homes(http, first, 300)
    new = network.pod()
    network.listed.reverse()
    second = network.router()
    eventually(lambda: new in homes(http, first))
    after = homes(http, first, 300)
    assert set(before) == old and homes(http, second, 300) == after
    assert {now for then, now in zip(before, after, strict=True) if now != then} == {new}
    assert 30 < after.count(new) < 90


def test_no_request_is_lost_or_sent_to_a_barred_pod_while_dns_is_stale(network, http):
    barred, dead, left = (network.pod() for _ in range(3))
    network.direct = [new := network.pod(listed=False)]
    router = network.router()
    assert set(homes(http, router)) == {barred, dead, left}

    router.bar(barred)
    eventually(lambda: barred not in homes(http, router))
    network.stop_pod(dead)
    assert set(homes(http, router)) == {left}
    assert {http.get(router.url).json()["pod"] for _ in range(6)} == {left}
    network.stop_pod(left)
    assert set(homes(http, router)) == {new}

    network.stop_pod(new)
    answer = http.post(router.url, json={}, headers=KEY)
    assert (answer.status_code, answer.json()["error"]["code"]) == (503, "no_pod")
    assert answer.headers["Retry-After"] == "1" and router.is_ready()
    router.bar()
    eventually(lambda: set(homes(http, router, 3)) == {barred})


def test_it_is_ready_only_once_it_has_reached_a_pod_of_kvscope(network):
    async def stranger(_):
        return web.Response()

    network.pod(health=stranger)
    router = network.router(wait=False)
    eventually(lambda: "is DOWN" in router.process.log.read_text())
    assert not router.is_ready()
    network.pod()
    eventually(router.is_ready)


def test_refusals_pass_once_and_a_caller_that_leaves_ends_its_request(network, http):
    seen = []

    async def handle(request):
        seen.append(request.path)
        if request.path != "/slow":
            return web.Response(status=int(request.path[1:]))
        try:
            await asyncio.Event().wait()
        finally:
            seen.append("left")

    network.pod(handle), network.pod(handle)
    router = network.router()
    for status in (401, 429, 500, 503):
        assert (
            http.post(f"{router.url}/{status}", content=b"x" * 3_000_000, headers=KEY).status_code == status
        )
    assert seen == ["/401", "/429", "/500", "/503"]
    if 'version="2.6.' in http.get(f"{router.admin}/metrics").text:
        return  # Debian 12's HAProxy notices only when it next writes to the caller.
    with pytest.raises(httpx2.ReadTimeout):
        http.post(f"{router.url}/slow", json={}, headers=KEY, timeout=1)
    eventually(lambda: seen[-1] == "left")


class Streams:
    """A pod's handler that sends each line of a stream only when it is told to."""

    def __init__(self, network):
        self._network, self._lines = network, asyncio.Queue()

    async def handle(self, request):
        if request.path != "/stream":
            return await echo(request)
        response = web.StreamResponse()
        await response.prepare(request)
        while line := await self._lines.get():
            await response.write(line.encode() + b"\n")
        return response

    def send(self, line):
        self._network.run(self._lines.put(line))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGUSR1])
def test_a_stream_is_not_held_back_and_outlasts_the_order_to_stop(network, stop):
    streams = Streams(network)
    network.pod(streams.handle)
    router = network.router()
    with httpx2.stream("POST", f"{router.url}/stream", json={}, headers=KEY, trust_env=False) as answer:
        lines = answer.iter_lines()
        streams.send("before")
        assert next(lines) == "before"
        router.process.popen.send_signal(stop)
        eventually(lambda: not router.is_ready())
        streams.send("after"), streams.send("")
        assert list(lines) == ["after"]
    assert router.process.popen.wait(30) == 0


def certificate(folder, server=None):
    folder.mkdir(exist_ok=True)
    write_certificate(certificate=folder / "tls.crt", key=folder / "tls.key")
    server = server or ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    client = ssl.create_default_context(cafile=folder / "tls.crt")
    client.check_hostname = False
    return server, httpx2.Client(verify=client, trust_env=False, timeout=60)


def test_tls_on_both_sides_and_a_renewal_that_cuts_no_stream(network, tmp_path):
    secret, streams = tmp_path / "secret", Streams(network)
    secret.symlink_to(tmp_path / "old")
    server, old = certificate(tmp_path / "old")
    genuine = network.pod(streams.handle, tls=server)
    network.pod(tls=certificate(tmp_path / "impostor")[0])
    router = network.router(certificates=secret)
    eventually(lambda: "is DOWN" in router.process.log.read_text())
    eventually(lambda: set(homes(old, router, 20)) == {genuine})

    with old.stream("POST", f"{router.url}/stream", json={}, headers=KEY) as answer:
        _, new = certificate(tmp_path / "new", server)
        (tmp_path / "next").symlink_to(tmp_path / "new")
        (tmp_path / "next").replace(secret)

        def renewed():
            try:
                return set(homes(new, router, 20)) == {genuine}
            except httpx2.HTTPError:
                return False

        eventually(renewed)
        streams.send("still here"), streams.send("")
        assert answer.read() == b"still here\n"
