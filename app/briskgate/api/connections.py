"""Bounds what a connection can take before it has sent a whole request. uvicorn does not."""

import asyncio
import resource
import time
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 * 1024  # with the request line
MAX_PIPELINED = 256
MAX_WAITING = 4096
PROGRESS_SECONDS = 30  # for the whole header, and then for each PROGRESS_BYTES of the body
PROGRESS_BYTES = 1024


class WaitingConnections:
    """The connections on which it is the client's turn to send, each with its deadline."""

    def __init__(self) -> None:
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._capacity = min(MAX_WAITING, open_files // 2)  # replies need files too
        self._deadlines: dict[asyncio.Transport, float] = {}  # the longest without progress first

    def allow(self, transport: asyncio.Transport, seconds: float) -> None:
        """When too many wait, the stalest makes room, so that a new client always gets in."""
        self.remove(transport)
        self._deadlines[transport] = time.monotonic() + seconds
        if len(self._deadlines) > self._capacity:
            self._close(next(iter(self._deadlines)))

    def remove(self, transport: asyncio.Transport) -> None:
        self._deadlines.pop(transport, None)

    def close_overdue(self) -> None:
        now = time.monotonic()
        for transport in [each for each, deadline in self._deadlines.items() if deadline < now]:
            self._close(transport)

    def _close(self, transport: asyncio.Transport) -> None:
        self.remove(transport)
        transport.close()  # after any reply that is still being sent


class BoundedProtocol(HttpToolsProtocol):
    def __init__(self, waiting: WaitingConnections, **options: Any) -> None:
        super().__init__(**options)
        self._waiting = waiting
        self._header_bytes = 0  # also counts trailers, and all else that is not body
        self._body_bytes = 0  # since the deadline last moved
        self._unanswered = 0  # requests
        self._is_receiving = False  # between a request's first byte and its last
        self._is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._waiting.allow(transport, PROGRESS_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._waiting.remove(self.transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """The parser holds a header until it ends, so it is never fed more than the limit."""
        while data and not (self._is_refused or self.transport.is_closing()):
            if len(self.pipeline) > MAX_PIPELINED:
                self.transport.close()
            elif room := MAX_HEADER_BYTES - self._header_bytes:
                self._header_bytes += min(room, len(data))
                super().data_received(data[:room])
                data = data[room:]
            else:
                self._refuse_header()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True
        if not self._unanswered:
            self._waiting.allow(self.transport, PROGRESS_SECONDS)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes = 0
        self._body_bytes = 0
        self._unanswered += 1

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0
        self._body_bytes += len(body)
        is_being_read = not (self.pipeline or self.cycle.response_complete)
        if is_being_read and self._body_bytes >= PROGRESS_BYTES:
            self._body_bytes = 0
            self._waiting.allow(self.transport, PROGRESS_SECONDS)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._header_bytes = 0
        self._is_receiving = False
        self._take_turns()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unanswered -= 1
        self._take_turns()

    def _take_turns(self) -> None:
        """A client has no deadline while it waits for the reply to a whole request."""
        has_partial_body = self._is_receiving and self.cycle.scope is self.scope
        if self._unanswered > has_partial_body or self.transport.is_closing():
            self._waiting.remove(self.transport)
        elif self._is_receiving:
            self._waiting.allow(self.transport, PROGRESS_SECONDS)
        else:
            self._waiting.allow(self.transport, self.timeout_keep_alive)

    def _refuse_header(self) -> None:
        """What follows is read and dropped until the deadline. Closing with bytes unread would
        reset the connection, and the client might never see the answer."""
        self._is_refused = True
        if self._unanswered:  # a reply is under way, and cannot be interrupted with another
            self.transport.close()
            return
        error = {
            "message": f"The request's headers are over the limit of {MAX_HEADER_BYTES:,} bytes.",
            "type": "invalid_request_error",
            "param": None,
            "code": "headers_too_large",
        }
        body = msgspec.json.encode({"error": error})
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\nconnection: close\r\n\r\n%b" % (len(body), body)
        )
        self.transport.write_eof()
