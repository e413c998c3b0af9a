"""A request's headers: what the gate reads from them, and the few that vLLM gets to see."""

import re
from typing import NamedTuple

from kvscope_runtime.gate.access.asgi import Headers
from kvscope_runtime.gate.access.errors import Refusal

MAX_BYTES = 64 << 10
MAX_COUNT = 200
MAX_EVIDENCE = 1024

# vLLM reads a priority, a session, a data-parallel rank and a request for load figures from others.
_FORWARDED = (
    *(b"host", b"accept", b"content-type", b"traceparent", b"tracestate"),
    *(b"origin", b"access-control-request-method", b"access-control-request-headers"),
)
_REQUEST_ID = re.compile(r"[A-Za-z0-9._:=+/@-]{1,128}")
_FROM_TIER = "kvscope-tier"


class CacheControl(NamedTuple):
    no_store: bool = False
    from_tier: str = ""


_NO_DIRECTIVES = CacheControl()


def is_request_id(text: str) -> bool:
    return _REQUEST_ID.fullmatch(text) is not None


class RequestHeaders:
    __slots__ = ("_values",)

    def __init__(self, headers: Headers) -> None:
        self._values: dict[bytes, list[bytes]] = {}
        size = 0
        for name, value in headers:
            size += len(name) + len(value)
            self._values.setdefault(name, []).append(value)
        if size > MAX_BYTES or len(headers) > MAX_COUNT:
            message = f"Send at most {MAX_COUNT} headers, of {MAX_BYTES >> 10} KiB in all."
            raise Refusal(431, "headers_too_large", message)

    def all(self, name: bytes) -> list[bytes]:
        return self._values.get(name, [])

    def joined(self, name: bytes) -> str:
        """Repeated lines are one comma-separated value (RFC 9110)."""
        return b", ".join(self.all(name)).decode(errors="replace")

    def credentials(self) -> set[bytes]:
        """The keys or tokens that were sent: at most one under each name."""
        schemes = (value.partition(b" ") for value in self.all(b"authorization"))
        bearer = {rest.strip() for scheme, _, rest in schemes if scheme.lower() == b"bearer"} - {b""}
        named = set(self.all(b"x-api-key")) - {b""}
        if not (bearer or named):
            message = "Send an API key or token, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise Refusal(401, "credential_missing", message)
        if len(bearer) > 1 or len(named) > 1:
            raise Refusal(401, "credential_ambiguous", "The request has different credentials. Send one.")
        return bearer | named

    def content_length(self) -> int:
        length = self.joined(b"content-length")
        return int(length) if length.isdecimal() and len(length) <= 20 else 0

    def cache_control(self) -> CacheControl:
        if b"cache-control" not in self._values:
            return _NO_DIRECTIVES
        directives = {each.strip() for each in self.joined(b"cache-control").lower().split(",")}
        tiers = {each.partition("=")[2] for each in directives if each.startswith(_FROM_TIER)}
        if len(tiers) > 1 or not tiers <= {"memory", "disk"}:
            raise Refusal(400, "header_invalid", f"In Cache-Control, set {_FROM_TIER} to memory or to disk.")
        return CacheControl("no-store" in directives, "".join(tiers))

    def evidence(self) -> str | None:
        evidence = self.joined(b"x-evidence-revisions")
        if len(evidence) > MAX_EVIDENCE:
            message = f"X-Evidence-Revisions is over {MAX_EVIDENCE} characters. Send a digest of the list."
            raise Refusal(431, "headers_too_large", message)
        return evidence or None

    def routed(self) -> str | None:
        """How the router placed it. A caller that goes past the router can mislabel only its own requests."""
        word = self.joined(b"x-kvscope-route")
        return word if word in ("session", "opening", "spilled") else None

    def is_preflight(self) -> bool:
        return b"origin" in self._values and b"access-control-request-method" in self._values

    def forwarded(self) -> Headers:
        return [(name, self._values[name][0]) for name in _FORWARDED if name in self._values]
