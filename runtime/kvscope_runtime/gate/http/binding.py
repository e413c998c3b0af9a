"""Binds an admitted call to its model, adapter revision, salt and rank. None of them changes later."""

import json
import sys
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from kvscope_runtime.gate.access import fields, routes, salts, sizes
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.access.conversations import conversation_of
from kvscope_runtime.gate.access.headers import CacheControl, is_request_id
from kvscope_runtime.gate.access.policy import Grant
from kvscope_runtime.gate.access.ranks import Ranks
from kvscope_runtime.gate.http import body
from kvscope_runtime.gate.prompts.breaks import Breaks
from kvscope_runtime.gate.prompts.outline import Sketch, sketch
from kvscope_runtime.gate.prompts.rewrites import Rewrites
from kvscope_runtime.gate.sync.adapters import Adapters


class Parsed(NamedTuple):
    request: dict[str, Any]
    raw: bytes | None
    """The body as it was sent or rewritten, unless a field had to be dropped."""
    prompts: int
    choices: int
    conversation: str
    """Empty where the engine has one rank."""
    sketch: Sketch | None


class Binder:
    def __init__(
        self,
        adapters: Adapters,
        rewrites: Rewrites,
        breaks: Breaks,
        *,
        undecided: Mapping[str, frozenset[str]],
        ranks: Ranks | None = None,
    ) -> None:
        """`undecided` has, by path, the fields that this vLLM declares and nobody has decided on."""
        self._adapters = adapters
        self._rewrites = rewrites
        self._breaks = breaks
        self._undecided = undecided
        self._ranks = ranks

    def parse(self, path: str, raw: bytes, context: int, *, session: str = "") -> Parsed:
        """All that needs no policy, and so may run on any thread."""
        sent, route = body.parse(raw), routes.ALLOWED[path]
        unknown = route.refused.union(self._undecided.get(path, ()))
        request = fields.screen(sent, allowed=route.fields, unknown=unknown)
        prompts, choices = sizes.check(request, batched=route.batched, size=len(raw), context=context)
        conversation = conversation_of(path, sent, header=session) if self._ranks else ""
        if (rewritten := self._rewrites.request(path, request)) is not request:
            request = sent = rewritten
            raw = json.dumps(request).encode()
        drawn = sketch(path, request)
        return Parsed(request, raw if request is sent else None, prompts, choices, conversation, drawn)

    def bind(self, call: Call, admission: Grant, parsed: Parsed, *, control: CacheControl) -> bytes:
        """Returns the body that vLLM may see: the one sent, unless a field had to be dropped or replaced."""
        request = parsed.request
        adapter, revision = self._bind_model(call, admission, body.text(request, "model"))
        call.width = parsed.prompts * parsed.choices
        call.per_prompt = sys.maxsize if request.get("use_beam_search") else parsed.choices
        call.scope = admission.scope
        call.stamp = salts.stamp(
            admission.scope_name,
            admission.scope,
            admission.caller,
            tenant_uid=admission.tenant_uid,
            now=time.time(),
            client_salt=body.text(request, "cache_salt"),
            adapter=adapter,
            adapter_revision=revision,
            no_store=control.no_store,
            from_tier=control.from_tier,
        )
        if self._ranks:
            self._ranks.place(
                call, admission, parsed.conversation, client_salt=body.text(request, "cache_salt")
            )
        if parsed.sketch and not call.stamp.bypass:
            call.on_first_outcome = partial(self._breaks.observe, parsed.sketch)
        if session := body.text(request, "session_id"):
            request = {**request, "session_id": salts.derive(call.stamp.salt, "session", session)}
        if "request_id" in request:
            if call.client_id is None and is_request_id(given := body.text(request, "request_id")):
                call.client_id = given
            request = {**request, "request_id": call.engine_id}
        return parsed.raw if parsed.raw and request is parsed.request else json.dumps(request).encode()

    def release(self, call: Call) -> None:
        if self._ranks:
            self._ranks.leave(call)

    def forget_retired(self) -> None:
        self._breaks.forget_retired()

    def _bind_model(self, call: Call, admission: Grant, model: str) -> tuple[str, str]:
        """The Adapter's uid and its revision's digest; both empty for the base model."""
        adapter = admission.policy.adapter(model, tenant=admission.caller.tenant)
        call.model = model or admission.policy.bundle.served_names[0]
        if adapter is None:
            return "", ""
        revision = self._adapters.revision(adapter)
        call.adapter, call.adapter_revision = adapter.name, revision.revision
        return adapter.uid, revision.digest
