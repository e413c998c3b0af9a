"""A LiteLLM callback that tells kvscope who is calling, from LiteLLM's own authentication alone.

A request's body can set upstream headers in several ways, even for a single fallback. So the caller is noted
beside the request, and the headers are written last, for each attempt. Only this file has the gateway's key,
so a call that goes around it gets 401.
"""

import os
from contextvars import ContextVar
from typing import Any

from litellm.integrations.custom_logger import CustomLogger

TEAM = "x-litellm-user_api_key_team_id"
USER = "x-litellm-user_api_key_user_id"

_KEY = os.environ["KVSCOPE_GATEWAY_KEY"].strip()
_API_BASES = {base.strip().rstrip("/") for base in os.environ["KVSCOPE_API_BASE"].split(",")}
_HEADERS: ContextVar[dict[str, str]] = ContextVar("kvscope_headers")


class Kvscope(CustomLogger):  # type: ignore[misc]
    async def async_pre_call_hook(self, user_api_key_dict: Any, data: dict[str, Any], **_: Any) -> None:
        sent = (data.get("proxy_server_request") or {}).get("headers") or {}
        headers = {name: sent[name] for name in ("cache-control", "x-session-id") if name in sent}
        if isinstance(cache := data.get("cache"), dict) and cache.get("no-store"):
            headers["cache-control"] = "no-store"
        # Written even when empty, to replace the caller's: kvscope then refuses a key without a team.
        headers |= {TEAM: user_api_key_dict.team_id or "", USER: user_api_key_dict.user_id or ""}
        _HEADERS.set(headers)

    async def async_pre_call_deployment_hook(self, kwargs: dict[str, Any], call_type: Any) -> dict[str, Any]:
        ours = _HEADERS.get(None)
        if ours is None or str(kwargs.get("api_base")).rstrip("/") not in _API_BASES:
            return kwargs
        theirs = {**(kwargs.get("headers") or {}), **(kwargs.get("extra_headers") or {})}
        headers = {name.lower(): value for name, value in theirs.items()} | ours
        headers["x-request-id"] = str(kwargs.get("litellm_call_id"))
        carriers = {"headers": headers, "extra_headers": dict(headers), "provider_specific_header": None}
        return kwargs | carriers | {"api_key": _KEY}


hook = Kvscope()
