"""Where the router example sends requests, with three pods that only say who they are."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from kvscope.api import names
from kvscope_runtime.contract.pod import SERVING_PORT
from tests.support.cluster import pod
from tests.support.router import router
from tests.support.waiting import eventually


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.bodies.append(body)
        self.send_response(429 if b"over budget" in body else 200)
        self.send_header("X-Pod", self.server.name)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Fleet:
    def __init__(self, kubectl, stack, addresses):
        self.kubectl = kubectl
        self.bodies = []
        for index, address in enumerate(map(str, addresses)):
            server = stack.enter_context(ThreadingHTTPServer((address, SERVING_PORT), Echo))
            server.name, server.bodies = f"chat-{index}", self.bodies
            self.url = f"http://{address}:{SERVING_PORT}"
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            labels = {names.CACHE_NAMESPACE: "chat", names.SERVING: "true"}
            kubectl.apply(pod(server.name, {"name": "engine", "image": "none"}, labels=labels))
            status = {
                "phase": "Running",
                "podIP": address,
                "conditions": [{"type": "Ready", "status": "True"}],
            }
            kubectl(
                "patch", "pod", server.name, "--subresource=status", f"-p={json.dumps({'status': status})}"
            )

    def send(self, prompt="Hello", *, key="a", session=None):
        headers = {"Authorization": f"Bearer {key}"} | ({"X-Session-ID": session} if session else {})
        body = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def pod_for(self, *arguments, **options):
        return self.send(*arguments, **options).raise_for_status().headers["X-Pod"]

    def spread(self):
        return {self.pod_for(session=f"session-{index}") for index in range(60)}


@pytest.fixture(scope="module")
def fleet(release, tmp_path_factory):
    kubectl = release.plane.kubectl.within("routed")
    kubectl("create", "namespace", "routed")
    kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=120s")
    with contextlib.ExitStack() as stack:
        fleet = Fleet(kubectl, stack, itertools.islice(release.plane.pod_network.hosts(), 3))
        url = stack.enter_context(router(kubectl, tmp_path_factory.mktemp("router"), service_url=fleet.url))
        fleet.http = stack.enter_context(httpx2.Client(base_url=url, timeout=60, trust_env=False))
        eventually(lambda: len(fleet.spread()) == 3)
        yield fleet


def test_a_session_keeps_its_pod_whatever_it_or_anyone_else_has_sent(fleet):
    homes = {session: fleet.pod_for("first turn", session=session) for session in map(str, range(20))}
    assert len(set(homes.values())) > 1
    secret = "what another tenant asked " * 40
    for _ in range(20):
        fleet.pod_for(secret, key="b", session="theirs")
    assert {session: fleet.pod_for(secret, session=session) for session in homes} == homes


def test_callers_without_a_session_are_spread_by_credential_and_stay(fleet):
    homes = {key: fleet.pod_for("first turn", key=key) for key in map(str, range(60))}
    assert len(set(homes.values())) == 3
    assert {key: fleet.pod_for("second turn", key=key) for key in homes} == homes


def test_a_budgets_refusal_is_not_retried(fleet):
    assert fleet.send("over budget").status_code == 429
    assert sum(b"over budget" in body for body in fleet.bodies) == 1


def test_a_pod_that_the_operator_fences_gets_no_requests(fleet):
    fleet.kubectl("label", "--overwrite", "pod/chat-0", f"{names.SERVING}=false")
    eventually(lambda: fleet.spread() == {"chat-1", "chat-2"})
    fleet.kubectl("label", "--overwrite", "pod/chat-0", f"{names.SERVING}=true")
    eventually(lambda: len(fleet.spread()) == 3)
