"""Sends a reply to its client, streamed or whole, and cancels it if the client leaves."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from briskgate.api.disconnect import unless_abandoned
from briskgate.api.errors import error_response, report
from briskgate.api.json_response import json_response
from briskgate.api.rate_headers import rate_headers
from briskgate.api.wire import WireFormat
from briskgate.errors import RequestError
from briskgate.gateway.call import Call
from briskgate.gateway.events import Delta
from briskgate.gateway.gateway import Gateway
from briskgate.gateway.offload import on_thread
from briskgate.gateway.reply import Reply

log = logging.getLogger(__name__)

Result = TypeVar("Result")
INLINE_LOGPROBS = 200  # more are formatted on a thread, so that other streams keep flowing
KEEP_ALIVE = b": keep-alive\n\n"
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]


class Delivery(Response):
    """A request's whole life passes within this response, from its limits to its last byte."""

    def __init__(
        self,
        gateway: Gateway,
        call: Call,
        make_wire: Callable[[Reply], WireFormat],
        *,
        stream: bool,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`headers` are for a reply, and not for an error."""
        super().__init__()
        self._route_headers = dict(headers or {})
        self._gateway = gateway
        self._call = call
        self._make_wire = make_wire
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await unless_abandoned(self._deliver(scope, receive, send), receive)

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = _EventStream(send, self._make_wire, self._route_headers) if self._stream else None
        keep_alive = stream.keep_alive if stream else None
        try:
            async with self._gateway.generate(self._call, keep_alive) as reply:
                if stream:
                    return await stream.send(reply)
                response = await _collect(self._make_wire(reply), self._route_headers)
        except RequestError as error:
            if stream and stream.has_begun:
                return await stream.fail(error)
            response = error_response(error, scope)
        return await response(scope, receive, send)


async def _collect(wire: WireFormat, headers: dict[str, str]) -> Response:
    reply = wire.reply
    async for _ in reply.stream():
        pass
    completion = await reply.completion()
    body = await _format(wire.whole, completion.choices)
    return json_response(body, headers=_headers(reply) | headers)


class _EventStream:
    def __init__(
        self, send: Send, make_wire: Callable[[Reply], WireFormat], headers: dict[str, str]
    ) -> None:
        self.has_begun = False
        self._send = send
        self._make_wire = make_wire
        self._route_headers = headers

    async def keep_alive(self, reply: Reply) -> None:
        """Before a reply's first token. A fallback's reply may yet take its place."""
        await self._begin(reply)
        await self._send_more(KEEP_ALIVE)

    async def send(self, reply: Reply) -> None:
        await self._begin(reply)
        wire = self._wire
        unsent = wire.events(wire.opening_chunks())
        try:
            async for deltas in reply.stream():
                unsent += wire.events(await _format(wire.chunks, deltas)) if deltas else KEEP_ALIVE
                if unsent and not reply.outcome:  # else the end follows at once, in the same packet
                    await self._send_more(unsent)
                    unsent = b""
            unsent += wire.events(wire.closing_chunks()) + wire.terminator
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("A stream failed")
            return await self.fail(error, unsent)
        return await self._send({"type": "http.response.body", "body": unsent})

    async def fail(self, error: Exception, unsent: bytes = b"") -> None:
        """With an event, since clients take a stream that merely ends for a success."""
        events = self._wire.events(self._wire.failure_chunks(*report(error)))
        await self._send({"type": "http.response.body", "body": unsent + events})

    async def _begin(self, reply: Reply) -> None:
        self._wire = self._make_wire(reply)
        if not self.has_begun:
            self.has_begun = True
            own = _headers(reply) | self._route_headers
            headers = STREAM_HEADERS + [(k.encode(), v.encode()) for k, v in own.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    def _send_more(self, body: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": body, "more_body": True})


def _headers(reply: Reply) -> dict[str, str]:
    cache = "hit" if reply.cache in ("shared", "semantic") else reply.cache
    own = {"x-cache": cache.upper(), "x-dropped-turns": str(reply.dropped_turns)}
    if reply.similarity is not None:
        own["x-cache-similarity"] = f"{reply.similarity:.4f}"
    if reply.dropped_fields:
        own["x-dropped-fields"] = ", ".join(reply.dropped_fields)
    return own | rate_headers(reply.allowances)


async def _format(formatter: Callable[[list[Delta]], Result], deltas: list[Delta]) -> Result:
    if sum(len(delta.logprobs) for delta in deltas) > INLINE_LOGPROBS:
        return await on_thread(formatter, deltas)
    return formatter(deltas)
