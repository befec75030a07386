"""Sends a reply to its client, streamed or whole, and cancels it if the client leaves."""

import logging
from collections.abc import Callable, Mapping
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
        try:
            async with self._gateway.generate(self._call) as reply:
                wire = self._make_wire(reply)
                headers = _headers(reply) | self._route_headers
                if self._stream:
                    return await _send_events(wire, headers, send)
                response = await _collect(wire, headers)
        except RequestError as error:
            response = error_response(error)
        return await response(scope, receive, send)


async def _collect(wire: WireFormat, headers: dict[str, str]) -> Response:
    reply = wire.reply
    async for _ in reply.stream():
        pass
    completion = await reply.completion()
    body = await _format(wire.whole, completion.choices)
    return json_response(body, headers=headers)


async def _send_events(wire: WireFormat, headers: dict[str, str], send: Send) -> None:
    reply = wire.reply
    own_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send(
        {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS + own_headers}
    )
    unsent = wire.events(wire.opening_chunks())
    try:
        async for deltas in reply.stream():
            unsent += wire.events(await _format(wire.chunks, deltas))
            if unsent and not reply.outcome:  # else the end follows at once, in the same packet
                await send({"type": "http.response.body", "body": unsent, "more_body": True})
                unsent = b""
        unsent += wire.events(wire.closing_chunks()) + wire.terminator
    except Exception as error:  # clients take a stream that merely ends for a success
        if not isinstance(error, RequestError):
            log.exception("A stream failed")
        unsent += wire.events(wire.failure_chunks(report(error)[1]))
    await send({"type": "http.response.body", "body": unsent})


def _headers(reply: Reply) -> dict[str, str]:
    cache = "hit" if reply.cache == "shared" else reply.cache
    own = {"x-cache": cache.upper(), "x-dropped-turns": str(reply.dropped_turns)}
    return own | rate_headers(reply.allowances)


async def _format(formatter: Callable[[list[Delta]], Result], deltas: list[Delta]) -> Result:
    if sum(len(delta.logprobs) for delta in deltas) > INLINE_LOGPROBS:
        return await on_thread(formatter, deltas)
    return formatter(deltas)
