"""The gate itself, outermost around vLLM's app.

The order of the checks matters. Nothing is read of a body before its sender is admitted, and a caller without
a credential learns nothing, not even which routes exist.
"""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from kvscope_runtime.gate.access import routes
from kvscope_runtime.gate.access.asgi import App, Connection, Headers, Message, Receive, Send
from kvscope_runtime.gate.access.call import CURRENT, Call
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.access.headers import RequestHeaders, is_request_id
from kvscope_runtime.gate.access.policy import Grant
from kvscope_runtime.gate.access.shares import PLACES, Holding, Shares
from kvscope_runtime.gate.http import body, lanes
from kvscope_runtime.gate.http.binding import Binder
from kvscope_runtime.gate.http.reply import Reply
from kvscope_runtime.gate.state import STALE, PodState
from kvscope_runtime.gate.sync.engine import Engine
from kvscope_runtime.gate.telemetry import explain
from kvscope_runtime.gate.telemetry.metrics import Metrics

DRAIN_GRACE = 10.0
"""How long a pod that was told to stop still admits requests, while Services learn that it is leaving."""
SHUTTING_DOWN = (503, "shutting_down", "This pod is shutting down. Send the request again.")

logger = logging.getLogger(__name__)


class Gate:
    def __init__(
        self,
        app: App,
        *,
        pod: PodState,
        engine: Engine,
        binder: Binder,
        metrics: Metrics,
        write: Callable[[bytes], object],
    ) -> None:
        self._app = app
        self._pod = pod
        self._engine = engine
        self._binder = binder
        self._metrics = metrics
        self._write = write
        self._shares = Shares()

    async def __call__(self, connection: Connection, receive: Receive, send: Send) -> None:
        if connection["type"] == "lifespan":
            await self._app(connection, receive, send)
            return
        if connection["type"] == "websocket":
            connection, send = {**connection, "method": "websocket"}, _handshake_denial(send)
        if connection["path"].endswith("/"):  # vLLM would redirect, and many clients do not follow a POST.
            connection = {**connection, "path": connection["path"][:-1], "raw_path": None}
        call = Call(path=connection["path"].removeprefix(connection.get("root_path") or ""))
        reply = Reply(call, self._pod, send)
        if call.path == routes.HEALTH and connection["method"] == "GET":
            await reply.answer(200 if self._pod.is_ready() else 503, {})
            return
        self._pod.traffic.calls.add(call)
        token = CURRENT.set(call)
        try:
            await self._serve(call, connection, receive, reply)
        except Refusal as refusal:
            await reply.refuse(refusal)
        finally:
            CURRENT.reset(token)
            if call.holding:
                call.holding.close()
            self._binder.release(call)
            self._pod.traffic.calls.discard(call)
            call.ticket = None
            if call.refusal:
                # Its frames hold the body and the call, which would stay, uncounted, until a full collection.
                call.refusal.__traceback__ = call.refusal.__context__ = None
            call.status = call.status or 500
            self._metrics.observe(call)
            self._write(explain.record_line(call, self._pod))

    def recheck(self) -> None:
        """Ends the open calls that the policy now in force would not admit. Expiry alone ends none."""
        self._binder.forget_retired()
        for call in list(self._pod.traffic.calls):
            if call.stamp and call.headers and call.caller and not call.refusal:
                try:
                    self._pod.enforced.readmit(call.caller, call.headers, at=call.started)
                except Refusal as refusal:
                    self.cut(call, refusal)

    def cut(self, call: Call, refusal: Refusal) -> None:
        call.refusal = refusal
        self._engine.cut(call, refusal)

    async def _serve(self, call: Call, connection: Connection, receive: Receive, reply: Reply) -> None:
        headers = call.headers = RequestHeaders(connection["headers"])
        if is_request_id(given := headers.joined(b"x-request-id")):
            call.client_id = given
        if connection["method"] == "OPTIONS" and headers.is_preflight() and call.path in routes.ALLOWED:
            # Browsers send no credential with it. vLLM's CORS middleware answers, and no route runs.
            await self._forward(call, connection, headers.forwarded(), b"", receive, reply)
            return
        admission = self._admit(call, headers)
        if (since := self._pod.life.draining_since) is not None and time.monotonic() > since + DRAIN_GRACE:
            raise Refusal(*SHUTTING_DOWN)
        route = routes.find(connection["method"], call.path)
        call.evidence, call.routed = headers.evidence(), headers.routed()
        if call.path == routes.MODELS:
            await reply.answer(200, _model_list(admission, max_model_len=self._engine.max_model_len))
            return
        raw = b""
        if route.method == "POST":
            raw = await self._take_body(call, headers, receive, Holding(self._shares, admission.scope_name))
        await self._forward(call, connection, headers.forwarded(), raw, receive, reply)

    async def _take_body(
        self, call: Call, headers: RequestHeaders, receive: Receive, holding: Holding
    ) -> bytes:
        call.holding = holding
        raw = await body.read(receive, holding, announced=headers.content_length())
        await holding.begin(body.weight(raw))
        session = headers.joined(b"x-session-id")
        parse = partial(self._binder.parse, call.path, raw, self._engine.max_model_len, session=session)
        parsed = await lanes.aside(parse) if holding.is_heavy else parse()
        # Once more, or a slow upload would be a way to outlast a revocation.
        admission = self._admit(call, headers)
        control = headers.cache_control()
        if control.from_tier and control.from_tier not in self._pod.report().tier_blocks:
            # Or the device would serve the prompt, and a check of the tier would pass.
            message = f"This pod has no {control.from_tier} tier. Remove kvscope-tier from Cache-Control."
            raise Refusal(400, "header_invalid", message)
        raw = self._binder.bind(call, admission, parsed, control=control)
        holding.take("prompts and choices", call.width)
        holding.is_heavy |= call.width > PLACES
        return raw

    def _admit(self, call: Call, headers: RequestHeaders) -> Grant:
        policy = call.policy = self._pod.enforced
        call.caller = policy.authenticate(headers, now=call.started)
        if self._pod.policy.is_stale():
            raise Refusal(503, "policy_stale", STALE)
        return policy.admit(call.caller)

    async def _forward(
        self,
        call: Call,
        connection: Connection,
        headers: Headers,
        raw: bytes,
        receive: Receive,
        reply: Reply,
    ) -> None:
        unread: list[Message] = [{"type": "http.request", "body": raw}]

        async def replay() -> Message:
            message = unread.pop() if unread else await receive()
            if message["type"] == "http.disconnect" and not reply.ended:
                call.status = body.CLIENT_LEFT
            return message

        own = [(b"content-length", b"%d" % len(raw)), (b"x-request-id", call.engine_id.encode())]
        inner = {**connection, "headers": headers + own, "query_string": b""}
        try:
            await self._app(inner, replay, reply.send)
        except Exception:
            if call.refusal is None:
                # Here and not in the server above, where the error's message would not be redacted.
                logger.exception("The request failed inside vLLM")
            if not reply.ended:
                raise call.refusal or Refusal(500, "engine_error", "The engine failed.") from None


def _model_list(admission: Grant, *, max_model_len: int) -> dict[str, Any]:
    """vLLM's own list would show every adapter, under its digest, and the paths of the files."""
    names = admission.policy.bundle.served_names
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvscope",
        "max_model_len": max_model_len,
    }
    base = [{"id": name, **card, "root": names[0], "parent": None} for name in names]
    adapters = admission.policy.adapter_names(admission.caller.tenant)
    tuned = [{"id": name, **card, "root": name, "parent": names[0]} for name in adapters]
    return {"object": "list", "data": base + tuned}


def _handshake_denial(send: Send) -> Send:
    """No route takes a websocket, and its refusal is an HTTP response under other message names."""
    return lambda message: send({**message, "type": f"websocket.{message['type']}"})
