"""uvicorn's HTTP protocol with bounds on what it would otherwise buffer for ever: heads and answers."""

import asyncio
import math

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvscope_runtime.gate.access import headers

# Well above the gate's limit, so that a client that is merely over it gets the gate's proper answer.
MAX_HEAD = 16 * headers.MAX_BYTES
PATIENCE = 60.0
"""Seconds for a head to arrive, and for a client to read `MIN_READ` of an answer that waits for it."""
MIN_READ = 64 << 10


class BoundedHeadProtocol(HttpToolsProtocol):  # type: ignore[misc]
    _outside_body = 0
    _in_head = False
    _head_timer: asyncio.TimerHandle | None = None
    _read_timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        """Counts the bytes since the last of a body, which covers the trailers of a chunked one as well."""
        self._outside_body += len(data)
        super().data_received(data)
        if self._outside_body > MAX_HEAD and not self.transport.is_closing():
            self.send_400_response("The request's headers are too large.")
        elif self._in_head and self._head_timer is None:
            self._head_timer = self.loop.call_later(PATIENCE, self.transport.abort)

    def on_message_begin(self) -> None:
        self._in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._in_head, self._head_timer = False, None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._outside_body = 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading(math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._read_timer:
            self._read_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._head_timer, self._read_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def _expect_reading(self, before: float) -> None:
        unread = self.transport.get_write_buffer_size()
        if before - unread < MIN_READ:
            self.transport.abort()
        else:
            self._read_timer = self.loop.call_later(PATIENCE, self._expect_reading, unread)
