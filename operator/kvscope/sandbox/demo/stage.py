"""What the scenes act with: the cluster, the hub, the tenants' keys and the terminal.

Every figure on the screen is measured, and every claim is checked: one that does not hold ends the demo.
"""

import secrets
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from kvscope.sandbox import observing
from kvscope.sandbox.demo.content import HANDBOOK, QUESTION
from kvscope.sandbox.errors import SandboxError
from kvscope.sandbox.hub import Hub
from kvscope.sandbox.sandbox import Sandbox
from kvscope.sandbox.terminal import Terminal

CACHE = "chat"
SERVED_MODEL = "smol"
_PATIENCE = 900


@dataclass(frozen=True)
class Reading:
    prompt_tokens: int
    cached_tokens: int
    reason: str
    request_id: str
    seconds: float
    logprobs: dict[str, float]
    """Of the likeliest first tokens."""

    def distance(self, other: "Reading") -> float:
        pairs = zip(sorted(self.logprobs.values()), sorted(other.logprobs.values()), strict=False)
        return max(abs(ours - theirs) for ours, theirs in pairs)


class Stage:
    def __init__(self, terminal: Terminal, sandbox: Sandbox, hub: Hub, *, model: dict[str, Path]) -> None:
        self.terminal = terminal
        self.sandbox = sandbox
        self.kubectl = sandbox.kubectl
        self.hub = hub
        self.model = model
        self.keys: dict[str, str] = defaultdict(lambda: secrets.token_urlsafe(24))
        self.url = ""
        self._client = httpx2.Client(
            timeout=_PATIENCE, trust_env=False, limits=httpx2.Limits(max_keepalive_connections=0)
        )

    def say(self, text: str) -> None:
        self.terminal.say(f"  {text}".rstrip())

    def expect(self, holds: object, claim: str) -> None:
        if not holds:
            raise SandboxError(f"this did not hold: {claim}. The logs are in {self.sandbox.logs}")

    def confirm(self, holds: object, claim: str) -> None:
        self.expect(holds, claim)
        self.terminal.say(f"  ✓ {claim}", style="green")

    def show(self, *arguments: str) -> None:
        self.terminal.say(f"  $ kubectl {shlex.join(arguments)}", style="cyan")
        for line in self.kubectl(*arguments).splitlines():
            self.say(line)

    def kvscope(self, *arguments: str) -> str:
        """Shows what the command prints, and returns it as one line."""
        self.terminal.say(f"  $ kvscope {shlex.join(arguments)}", style="cyan")
        command = [sys.executable, "-m", "kvscope", *arguments, f"--kubeconfig={self.kubectl.kubeconfig}"]
        done = subprocess.run(command, capture_output=True, text=True)
        self.expect(done.returncode == 0, f"kvscope {arguments[0]} succeeds ({done.stderr.strip()})")
        for line in done.stdout.splitlines():
            self.say(line)
        return " ".join(done.stdout.split())

    def wait(self, what: str, done: Callable[[], object], *, about: str = f"cachenamespace/{CACHE}") -> None:
        """Meanwhile it shows the Ready message of the resource that it is `about`."""
        deadline = time.monotonic() + _PATIENCE
        with self.terminal.step(what) as report:
            while not done():
                message = observing.condition(self.kubectl.get(about)).get("message", "")
                report(message)
                self.expect(time.monotonic() < deadline, f"{what} ends in time ({message})")
                time.sleep(1)

    def wait_for_commit(self, reference: str, commit: str) -> None:
        observing.reconcile(self.kubectl, reference)
        self.wait(
            f"Waiting for {reference} at {commit[:12]}",
            lambda: observing.serves(self.kubectl.get(reference), commit),
            about=reference,
        )

    def post(
        self, tenant: str | None, path: str, body: Any, headers: dict[str, str] | None = None
    ) -> httpx2.Response:
        credential = {"Authorization": f"Bearer {self.keys[tenant]}"} if tenant else {}
        return self._client.post(self.url + path, json=body, headers=credential | (headers or {}))

    def ask(
        self,
        tenant: str,
        *,
        tokens: list[int] | None = None,
        headers: dict[str, str] | None = None,
        **fields: Any,
    ) -> Reading:
        """Asks for one token, to time the first. The prompt is the handbook, or `tokens`."""
        body = {"model": SERVED_MODEL, "max_tokens": 1, "temperature": 0, **fields}
        if tokens:
            reply = self.post(tenant, "/v1/completions", {**body, "prompt": tokens}, headers)
        else:
            messages = [{"role": "system", "content": HANDBOOK}, {"role": "user", "content": QUESTION}]
            body |= {"messages": messages, "logprobs": True, "top_logprobs": 5}
            reply = self.post(tenant, "/v1/chat/completions", body, headers)
        self.expect(reply.is_success, f"{tenant} is answered (got {reply.status_code}: {reply.text[:300]})")
        usage, logprobs = reply.json()["usage"], reply.json()["choices"][0]["logprobs"]
        likeliest = logprobs["content"][0]["top_logprobs"] if logprobs else []
        return Reading(
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=(usage["prompt_tokens_details"] or {}).get("cached_tokens", 0),
            reason=reply.headers["Cache-Status"].partition("detail=")[2],
            request_id=reply.headers["X-Request-Id"],
            seconds=reply.elapsed.total_seconds(),
            logprobs={entry["token"]: entry["logprob"] for entry in likeliest},
        )

    def measure(self, label: str, tenant: str, *, hit: bool | None, **request: Any) -> Reading:
        """Asks and prints one row. `hit` is what must happen, if anything must."""
        answer = self.ask(tenant, **request)
        self.terminal.say(
            f"  {label:<50}{answer.cached_tokens:>6,} of {answer.prompt_tokens:>5,} cached"
            f"{answer.seconds * 1000:>7,.0f} ms  {answer.reason}",
            style="green" if answer.cached_tokens else None,
        )
        self.expect(hit in (None, answer.cached_tokens > 0), f"{label} {'hits' if hit else 'misses'}")
        return answer
