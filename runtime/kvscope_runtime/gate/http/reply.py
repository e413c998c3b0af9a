"""The way back to the client: adds the gate's headers, and holds a stream until it can explain it."""

import json
from typing import Any

from kvscope_runtime.contract.features import EXPLANATIONS
from kvscope_runtime.gate.access.asgi import Headers, Message, Send
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.telemetry import explain

_OWN_HEADERS = (b"x-request-id", b"cache-status")
_COMMENT = b":"
_PENDING = "kvscope; detail=pending"
_BUFFERED = 64 << 10


class Reply:
    """vLLM starts a stream before the scheduler has seen the prompt.

    So its messages are held until the first outcome, which comes with the first token. Until then the whole
    response can still become a refusal, with its proper status. A keep-alive gives that up, since it is sent
    only where a proxy would otherwise hang up.
    """

    __slots__ = ("_call", "_events", "_held", "_pod", "_send", "ended", "started")

    def __init__(self, call: Call, pod: PodState, send: Send) -> None:
        self._call = call
        self._pod = pod
        self._send = send
        self._held: list[Message] = []
        self._events = 0
        self.started = False
        self.ended = False

    async def send(self, message: Message) -> None:
        if self.ended:
            return
        is_body = message["type"] == "http.response.body"
        is_last = is_body and not message.get("more_body")
        if self._call.refusal is not None:
            await self.refuse(self._call.refusal)
        elif self.started:
            self.ended = is_last
            await self._pass(message)
        else:
            self._held.append(message)
            if is_last or (is_body and (self._call.outcomes or EXPLANATIONS in self._pod.abilities.disabled)):
                self.ended = is_last
                await self._release(*self._held)
            elif is_body and message.get("body", b"").startswith(_COMMENT):
                await self._release(*self._held, cache_status=_PENDING)

    async def refuse(self, refusal: Refusal) -> None:
        self._call.refusal = refusal
        if self.started:  # Only a stream is ever sent in part.
            self.ended = True
            event = refusal.event(self._call.path, after=self._events)
            await self._send({"type": "http.response.body", "body": event})
        else:
            await self.answer(refusal.status, refusal.document(self._call.path), refusal.headers())

    async def answer(self, status: int, document: dict[str, Any], headers: Headers | None = None) -> None:
        body = json.dumps(document).encode()
        framing = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        self.ended = True
        await self._release(
            {"type": "http.response.start", "status": status, "headers": framing + (headers or [])},
            {"type": "http.response.body", "body": body},
        )

    async def _release(self, start: Message, *rest: Message, cache_status: str = "") -> None:
        call = self._call
        cache_status = cache_status or explain.cache_status(explain.summary(call))
        headers = [header for header in start.get("headers", ()) if header[0] not in _OWN_HEADERS]
        headers.append((b"x-request-id", call.request_id.encode()))
        headers.append((b"cache-status", cache_status.encode()))
        if (broke := call.broke) and broke.change != "new":
            headers.append((b"x-prefix-break", f"{broke.part}; change={broke.change}".encode()))
        if self._pod.life.draining_since is not None:
            # A kept-alive connection would go on reaching this pod after it has left the Service.
            headers.append((b"connection", b"close"))
        self.started, self._held = True, []
        call.status = call.status or start["status"]
        if call.holding:
            call.holding.prepared()
        await self._send({**start, "headers": headers})
        for message in rest:
            await self._pass(message)

    async def _pass(self, message: Message) -> None:
        self._events += 1
        size, holding = len(message.get("body", b"")), self._call.holding
        if size < _BUFFERED or holding is None:
            await self._send(message)
            return
        # The server buffers any one message, and waits only before the next. Until then the scope holds it.
        holding.add("bytes", size)
        await self._send({**message, "more_body": True})
        await self._send({**message, "body": b""})
        holding.add("bytes", -size)
