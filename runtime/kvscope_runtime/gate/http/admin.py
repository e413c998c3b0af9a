"""The admin port: probes, metrics and the operator's status call.

It runs on threads, from the launcher's first moment, and answers from `PodState` alone. So it neither waits
while vLLM loads a model on the event loop, nor for the engine's current step.
"""

import hmac
import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from kvscope_runtime.contract.pod import LIVE_PATH, METRICS_PATH, READY_PATH, STARTUP_PATH, STATUS_PATH
from kvscope_runtime.gate.state import PodState

MAX_WAIT = 60.0


class AdminServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, *, pod: PodState, registry: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.pod = pod
        self.registry = registry
        super().__init__((host, port), _Handler)

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, name="kvscope-admin", daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: AdminServer
    timeout = 10

    def do_GET(self) -> None:
        pod = self.server.pod
        path, _, query = self.path.partition("?")
        if path == STARTUP_PATH:
            self._probe(pod.life.started)
        elif path == READY_PATH:
            self._probe(pod.is_ready())
        elif path == LIVE_PATH:
            self._probe(pod.life.engine_alive() or pod.life.draining_since is not None)
        elif path == METRICS_PATH:
            self._answer(HTTPStatus.OK, generate_latest(self.server.registry), CONTENT_TYPE_LATEST)
        elif path == STATUS_PATH:
            self._status(pod, dict(parse_qsl(query)))
        else:
            self._answer(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would drown the request records."""

    def _status(self, pod: PodState, query: dict[str, str]) -> None:
        # Before the first good bundle there is no token, and nothing to tell but what is wrong with it.
        if pod.policy.current is not None:
            expected = f"Bearer {pod.policy.current.bundle.control_token}".encode()
            if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), expected):
                self._answer(HTTPStatus.UNAUTHORIZED)
                return
            try:
                if "serial" in query:
                    wait = min(MAX_WAIT, float(query.get("wait", 0)))
                    pod.policy.confirm(int(query["serial"]), wait=wait)
            except ValueError:
                self._answer(HTTPStatus.BAD_REQUEST, b"serial and wait must be numbers\n")
                return
        self._answer(HTTPStatus.OK, pod.report().model_dump_json().encode(), "application/json")

    def _probe(self, good: bool) -> None:
        self._answer(HTTPStatus.OK if good else HTTPStatus.SERVICE_UNAVAILABLE)

    def _answer(self, status: HTTPStatus, body: bytes = b"", content_type: str = "text/plain") -> None:
        try:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:
            pass  # The caller gave up waiting.
