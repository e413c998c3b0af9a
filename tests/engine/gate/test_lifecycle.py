"""A pod from its first moment to its last: with spawned processes as in production, TLS and tracing."""

import itertools
import shutil
import ssl
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from kvscope.sandbox.certificates import write_certificate
from kvscope.sandbox.processes import answers
from kvscope_runtime.contract.artifacts import FetchFailure
from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.contract.pod import REFUSAL, artifact_dir, failure_file
from tests.support import bundles
from tests.support.engine import LORA, EnginePod, cached, text
from tests.support.models import tiny_adapter, write_files
from tests.support.waiting import eventually

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture
def collector():
    """An OTLP endpoint that keeps the bytes it is sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received += self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = b""
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def probes(pod):
    return [pod.admin.get(path).status_code for path in ("/livez", "/startupz", "/readyz")]


def test_a_pod_waits_for_its_files_serves_and_drains(tmp_path, collector, request):
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    renewals = itertools.count()
    for link in certificate, key:
        link.symlink_to(f"..data/{link.name}")
    flags = {
        "ssl-certfile": certificate,
        "ssl-keyfile": key,
        "enable-ssl-refresh": True,
        "shutdown-timeout": 120,
        "otlp-traces-endpoint": f"http://127.0.0.1:{collector.server_port}/v1/traces",
    }
    env = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "100"}
    pod = EnginePod(tmp_path, flags=LORA | flags, env=env, fork=False)
    request.addfinalizer(pod.stop)

    def new_certificate():
        """Replaces the files as the kubelet does, by moving a link above them."""
        (folder := tmp_path / f"..{next(renewals)}").mkdir()
        write_certificate(certificate=folder / certificate.name, key=folder / key.name, address=pod.address)
        old = (tmp_path / "..data").resolve()
        (tmp_path / "..new").symlink_to(folder)
        (tmp_path / "..new").rename(tmp_path / "..data")
        if old.name != "..data":
            shutil.rmtree(old)
        return ssl.create_default_context(cafile=certificate)

    trust = new_certificate()
    pod.http = httpx2.Client(base_url=pod.url, verify=trust, timeout=300, trust_env=False)
    good, broken = pod.add_content(tiny_adapter()), pod.add_content(tiny_adapter(rank=32))
    system = text(200)
    pod.write_bundle(
        **bundles.private("a"),
        adapters=[bundles.adapter("good", good), bundles.adapter("broken", broken)],
        public_prefixes=[PublicPrefix(name="p", system=system)],
    )

    # The download fails, then leaves other weights than the pinned ones.
    model = artifact_dir(pod.store, pod.model_digest)
    weights = (model / "model.safetensors").read_bytes()
    model.rename(tmp_path / "away")
    failure = failure_file(pod.state, pod.model_digest)
    failure.write_text(FetchFailure(reason="AccessDenied", message="check the token").model_dump_json())
    pod.start()
    pod.process.wait_until(lambda: answers(f"{pod.admin.base_url}/livez"))
    eventually(lambda: "AccessDenied: check the token" in (pod.report().problem or ""))
    assert probes(pod) == [200, 503, 503]
    write_files(tmp_path / "away", {"model.safetensors": weights[:-1] + b"?"}).rename(model)
    failure.unlink()
    eventually(lambda: "differ from the pinned ones: model.safetensors" in (pod.report().problem or ""))
    write_files(model, {"model.safetensors": weights})

    # By the time it is Ready, it has loaded and warmed all that it can.
    pod.wait_ready()
    report = pod.report()
    assert (report.problem, report.adapters[good].state, report.adapters[broken].state) == (
        None,
        "ready",
        "failed",
    )
    assert (report.missing_hooks, report.disabled) == ((), {})
    traced = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
    response = pod.chat("a", "hello", system=system, model="good", headers=traced, max_tokens=3)
    assert cached(response) >= 192

    eventually(lambda: response.headers["x-request-id"].encode() in collector.received)
    for expected in bytes.fromhex(TRACE), b"kvscope.reason", b"kvscope.public_tokens", b"tenant/a":
        assert expected in collector.received
    assert system[:32].encode() not in collector.received

    for _ in range(2):
        renewed = time.time() + 1  # A poll tells files apart by whole seconds.
        eventually(lambda renewed=renewed: time.time() > renewed)
        eventually(partial(answers, f"{pod.url}/health", verify=new_certificate()))
    pod.http = httpx2.Client(
        base_url=pod.url, verify=ssl.create_default_context(cafile=certificate), timeout=300, trust_env=False
    )

    with pod.stream("a", "hello", max_tokens=1500) as stream:
        pod.process.popen.terminate()
        eventually(lambda: probes(pod) == [200, 200, 503], interval=0.01)
        late = pod.complete("a", "still on its way")
        assert (late.status_code, late.headers["connection"]) == (200, "close")
        assert '"finish_reason":"length"' in stream.read().decode()[-1000:]
    assert pod.process.popen.wait(120) == 0


@pytest.mark.parametrize(
    ("package", "cause"),
    [
        (b"__version__ = '0.31.0'", "vLLM 0.31.0 is not supported: it is older than 0.32"),
        (b"__version__ = '0.99.1'", "vLLM 0.99.1 does not fit kvscope's hooks: the hook `server`"),
        (b"raise ImportError('no libcuda')", "vLLM cannot be imported (no libcuda)"),
    ],
)
def test_a_vllm_that_does_not_fit_is_refused_with_the_reason(tmp_path, request, package, cause):
    pod = EnginePod(tmp_path)
    request.addfinalizer(pod.stop)
    pod.env["PYTHONPATH"] = (
        f"{write_files(tmp_path / 'site', {'vllm/__init__.py': package})}:{pod.env['PYTHONPATH']}"
    )
    pod.start()
    assert pod.process.popen.wait(120) == 1
    last_line = pod.log.read_text().splitlines()[-1]
    assert last_line.startswith(f"kvscope refuses to start: {cause}")
    assert "Set engine.image" in last_line


def last_words(pod):
    pod.start()
    try:
        assert pod.process.popen.wait(300) == 1
    finally:
        pod.stop()
    return next(line for line in pod.log.read_text()[-2048:].splitlines() if line.startswith(REFUSAL))


def test_a_context_too_long_for_the_pool_is_named_with_the_length_that_fits(tmp_path):
    line = last_words(EnginePod(tmp_path, flags={"kv-cache-memory-bytes": 1 << 20}))
    assert "A context of 4096 tokens is too long for the KV cache. Set engine.maxModelLen to " in line
    assert "EngineCore failed in " in line
