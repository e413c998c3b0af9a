"""NO_PROXY with address ranges, for each client. The proxy is a server of the test's, which refuses all."""

import json
import os

import pytest

from kvscope.controllers.kube import ApiError, Kube
from kvscope_runtime.contract.artifacts import Access
from kvscope_runtime.contract.files import File
from kvscope_runtime.fetch.bucket import BucketReader
from kvscope_runtime.fetch.errors import SourceError
from kvscope_runtime.fetch.locations import BucketPrefix
from kvscope_runtime.fetch.proxies import in_no_proxy_range
from kvscope_runtime.fetch.web import Web
from tests.support.stores import S3_KEYS, web_server

OTHERS = ".svc, 10.0.0.0/8,fd00::/8,,10.0.0.0/99,*.corp"


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with web_server(lambda _: (502, {}, b"")) as server:
        monkeypatch.setenv("HTTP_PROXY", server.url)
        yield server


@pytest.mark.parametrize(
    ("url", "matches"),
    [
        ("https://10.96.0.1:443", True),
        ("https://[fd00::1]:443", True),
        ("https://11.0.0.1", False),
        ("https://10.example", False),
        ("https://[fe00::1]", False),
    ],
)
def test_a_range_matches_the_addresses_in_it(proxy, monkeypatch, url, matches):
    monkeypatch.setenv("NO_PROXY", OTHERS)
    assert in_no_proxy_range(url) is matches


def from_the_web(url):
    web = Web(url, subject="it", ca=None, timeout=30)
    try:
        return web.get(url, limit=100).content
    finally:
        web.close()


def from_a_bucket(url):
    reader = BucketReader(BucketPrefix("bucket", ""), endpoint=url, access=Access(secret=S3_KEYS), timeout=30)
    try:
        return b"".join(reader.read(File(path="config.json", size=2, sha256="0" * 64), 0))
    finally:
        reader.close()


@pytest.mark.parametrize("read", [from_the_web, from_a_bucket])
def test_a_source_is_reached_directly_only_inside_a_range(proxy, monkeypatch, read):
    with web_server(lambda _: (200, {}, b"{}")) as server:
        monkeypatch.setenv("NO_PROXY", f"{OTHERS},127.0.0.0/8")
        assert (read(server.url), proxy.requests) == (b"{}", [])
        monkeypatch.setenv("NO_PROXY", OTHERS)
        with pytest.raises(SourceError, match="502"):
            read(server.url)


async def test_so_is_the_api_server(proxy, monkeypatch, tmp_path):
    async def version():
        kube = await Kube.connect()
        try:
            return await kube.json("GET", "/version")
        finally:
            await kube.close()

    with web_server(lambda _: (200, {}, {"major": "1"}), address="127.0.0.2") as server:
        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": server.url}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("NO_PROXY", f"{OTHERS},127.0.0.0/8")
        assert (await version(), proxy.requests) == ({"major": "1"}, [])
        monkeypatch.setenv("NO_PROXY", OTHERS)
        with pytest.raises(ApiError) as refusal:
            await version()
        assert refusal.value.status == 502
