"""The two ways in which the runtime says no: to a request, and to starting at all."""

import json
from typing import Any

from kvscope_runtime.gate.access.asgi import Headers

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class Unfit(Exception):
    """The pod must not serve. The message names the cause and the remedy."""


class Refusal(Exception):
    """An answer that the gate gives in vLLM's place. `code` is a fixed word, fit for a metric's label."""

    def __init__(self, status: int, code: str, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param

    def document(self, path: str) -> dict[str, Any]:
        """The error in the format of the API that `path` belongs to."""
        error = {"type": _ERROR_TYPES.get(self.status, "invalid_request_error"), "message": self.message}
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": error}
        return {"error": {**error, "param": self.param, "code": self.code}}

    def event(self, path: str, *, after: int) -> bytes:
        """The same as the end of a stream, which has had `after` events."""
        document = self.document(path)
        if path == "/v1/responses":
            # The API documents the flat fields, and OpenAI's clients raise only if there is an `error`.
            document |= {**document["error"], "type": "error", "sequence_number": after}
        data = b"data: %s\n\n" % json.dumps(document).encode()
        return b"event: error\n" + data if "type" in document else data + b"data: [DONE]\n\n"

    def headers(self) -> Headers:
        if self.status == 401:
            return [(b"www-authenticate", b"Bearer")]
        if self.status == 408:
            return [(b"connection", b"close")]
        if self.status in (429, 503):
            return [(b"retry-after", b"1")]
        return []
