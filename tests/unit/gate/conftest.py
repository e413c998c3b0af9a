"""The gate around a pretend vLLM, which runs one prompt for each request and remembers what it was given."""

import json
from pathlib import Path
from unittest import mock

import httpx2
import pytest

from kvscope_runtime.contract.engine import Outcome
from kvscope_runtime.gate.access.call import CURRENT
from kvscope_runtime.gate.access.policy import Policy
from kvscope_runtime.gate.http.binding import Binder
from kvscope_runtime.gate.http.middleware import Gate
from kvscope_runtime.gate.prompts.breaks import Breaks
from kvscope_runtime.gate.prompts.rewrites import Rewrites
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.adapters import Adapters
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.gate.telemetry.metrics import Metrics
from tests.support import bundles


class Bench:
    def __init__(self):
        self.pod = PodState(name="chat-0", identity="sha256:0")
        self.pod.life.started = True
        self.metrics = Metrics(self.pod)
        self.engine = mock.Mock(max_model_len=4096)
        self.breaks = Breaks(self.pod)
        self.seen = []
        self.records = []
        self.app = self.one_prompt
        adapters = Adapters(self.pod, self.engine, store=StoreView(Path(), Path()), scratch=Path())
        self.gate = Gate(
            lambda *asgi: self.app(*asgi),
            pod=self.pod,
            engine=self.engine,
            binder=Binder(
                adapters, Rewrites({}), self.breaks, undecided={"/v1/completions": frozenset({"brand_new"})}
            ),
            write=lambda line: self.records.append(json.loads(line)),
            metrics=self.metrics,
        )
        self.http = httpx2.AsyncClient(transport=httpx2.ASGITransport(self.gate), base_url="http://pod")
        self.apply(**bundles.private("a", "b"))

    def apply(self, **policy):
        self.pod.policy.enforce(Policy(bundles.bundle(serial=self.pod.policy.serial + 1, **policy)))
        self.gate.recheck()

    async def one_prompt(self, connection, receive, send):
        call, body = CURRENT.get(), (await receive())["body"]
        self.seen.append({"headers": dict(connection["headers"]), "body": body, "stamp": call.stamp})
        call.note(Outcome(prompt_tokens=100, matched_tokens=64, public_tokens=0, reason="diverged"))
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"{}"})

    async def post(self, tenant="a", path="/v1/completions", *, headers=(), content=None, **body):
        credential = [("x-api-key", bundles.key_of(tenant))] if tenant else []
        content = json.dumps(body) if content is None else content
        return await self.http.post(path, content=content, headers=[*credential, *dict(headers).items()])


@pytest.fixture
def bench():
    return Bench()
