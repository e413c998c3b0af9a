"""Binds an admitted call to its model, adapter revision and salt. None of them changes while it runs."""

import json
import sys
import time
from collections.abc import Mapping
from typing import Any

from kvscope_runtime.gate.access import fields, routes, salts
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.access.headers import is_request_id
from kvscope_runtime.gate.access.policy import Grant
from kvscope_runtime.gate.http import body
from kvscope_runtime.gate.sync.adapters import Adapters


class Binder:
    def __init__(self, adapters: Adapters, *, undecided: Mapping[str, frozenset[str]]) -> None:
        """`undecided` has, by path, the fields that this vLLM declares and nobody has decided on."""
        self._adapters = adapters
        self._undecided = undecided

    def bind(self, call: Call, admission: Grant, raw: bytes, *, no_store: bool) -> bytes:
        """Returns the body that vLLM may see: `raw` itself, unless a field had to be dropped or replaced."""
        sent = body.parse(raw)
        allowed = routes.ALLOWED[call.path].fields
        request = fields.screen(sent, allowed=allowed, unknown=self._undecided.get(call.path, frozenset()))
        adapter, revision = self._bind_model(call, admission, body.text(request, "model"))
        call.per_prompt = _per_prompt(request)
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
            no_store=no_store,
        )
        if session := body.text(request, "session_id"):
            request = {**request, "session_id": salts.derive(call.stamp.salt, "session", session)}
        if "request_id" in request:
            if call.client_id is None and is_request_id(given := body.text(request, "request_id")):
                call.client_id = given
            request = {**request, "request_id": call.engine_id}
        return raw if request is sent else json.dumps(request).encode()

    def _bind_model(self, call: Call, admission: Grant, model: str) -> tuple[str, str]:
        """The Adapter's uid and its revision's digest; both empty for the base model."""
        adapter = admission.policy.adapter(model, tenant=admission.caller.tenant)
        call.model = model or admission.policy.bundle.served_names[0]
        if adapter is None:
            return "", ""
        revision = self._adapters.revision(adapter)
        call.adapter, call.adapter_revision = adapter.name, revision.revision
        return adapter.uid, revision.digest


def _per_prompt(request: dict[str, Any]) -> int:
    if request.get("use_beam_search"):
        return sys.maxsize
    samples = request.get("n")
    return samples if isinstance(samples, int) and 1 < samples < sys.maxsize else 1
