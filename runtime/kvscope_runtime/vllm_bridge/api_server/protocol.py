"""uvicorn's HTTP protocol with a bound on a request's head, which it would otherwise buffer without end."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvscope_runtime.gate.access import headers

# Well above the gate's limit, so that a client that is merely over it gets the gate's proper answer.
MAX_HEAD = 16 * headers.MAX_BYTES


class BoundedHeadProtocol(HttpToolsProtocol):  # type: ignore[misc]
    _outside_body = 0

    def data_received(self, data: bytes) -> None:
        """Counts the bytes since the last of a body, which covers the trailers of a chunked one as well."""
        self._outside_body += len(data)
        super().data_received(data)
        if self._outside_body > MAX_HEAD and not self.transport.is_closing():
            self.send_400_response("The request's headers are too large.")

    def on_body(self, body: bytes) -> None:
        self._outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._outside_body = 0
        super().on_message_complete()
