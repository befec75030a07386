"""Sends a reply to its client, streamed or whole, and cancels it if the client leaves."""

import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar
from urllib.parse import quote

from fastapi import Response
from starlette.types import Receive, Scope, Send

from briskgate.api.disconnect import unless_abandoned
from briskgate.api.errors import error_response, report
from briskgate.api.json_response import json_response
from briskgate.api.rate_headers import rate_headers
from briskgate.api.wire import WireFormat
from briskgate.errors import RequestError
from briskgate.gateway.events import Delta
from briskgate.gateway.gateway import Call, Gateway
from briskgate.gateway.offload import on_thread
from briskgate.gateway.reply import Reply
from briskgate.gateway.request import Request

log = logging.getLogger(__name__)

Result = TypeVar("Result")
INLINE_LOGPROBS = 200  # more are formatted on a thread, so that other streams keep flowing
MAX_LISTED = 32  # names in a header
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
    ) -> None:
        super().__init__()
        self._gateway = gateway
        self._call = call
        self._make_wire = make_wire
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await unless_abandoned(self._deliver(scope, receive, send), receive)

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._call.request
        stream = _EventStream(send, self._make_wire, request) if self._stream else None
        keep_alive = stream.keep_alive if stream else None
        try:
            async with self._gateway.generate(self._call, keep_alive) as reply:
                await (stream.send_all_but_the_end(reply) if stream else _wait_for_the_end(reply))
            if stream:
                return await stream.end()
            completion = await reply.generation.completion()
            body = await _format(self._make_wire(reply).whole, completion.choices)
            response = json_response(body, headers=_headers(reply, request))
        except Exception as error:
            if stream and stream.has_begun:
                return await stream.fail(error)
            if not isinstance(error, RequestError):
                raise
            response = error_response(error, scope)
        return await response(scope, receive, send)


async def _wait_for_the_end(reply: Reply) -> None:
    async for _ in reply.stream():
        pass


class _EventStream:
    def __init__(
        self, send: Send, make_wire: Callable[[Reply], WireFormat], request: Request
    ) -> None:
        self.has_begun = False
        self._send = send
        self._make_wire = make_wire
        self._request = request
        self._headers: dict[str, str] = {}
        self._unsent = b""

    async def keep_alive(self, reply: Reply) -> None:
        """Before a reply's first token. Another upstream or model may yet answer in its place."""
        await self._begin(reply)
        await self._send_more(self._wire.keep_alive())

    async def send_all_but_the_end(self, reply: Reply) -> None:
        await self._begin(reply)
        wire = self._wire
        self._unsent += wire.events(wire.opening_chunks())
        async for deltas in reply.stream():
            if not deltas:
                self._unsent += wire.keep_alive()
            elif self._request.sampling.logprobs is None:
                self._unsent += wire.events(wire.chunks(deltas))
            else:
                self._unsent += wire.events(await _format(wire.chunks, deltas))
            if self._unsent and not reply.outcome:  # else the end follows in the same packet
                await self._send_more(self._unsent)
                self._unsent = b""

    async def end(self) -> None:
        wire = self._wire
        body = self._unsent + wire.events(wire.closing_chunks()) + wire.terminator
        await self._send({"type": "http.response.body", "body": body})

    async def fail(self, error: Exception) -> None:
        """With an event, since clients take a stream that merely ends for a success. A whole reply
        that could not be stored keeps its end to itself, for the same reason."""
        if not isinstance(error, RequestError):
            log.error("A stream failed", exc_info=error)
        unsent = b"" if self._wire.reply.outcome == "completed" else self._unsent
        events = self._wire.events(self._wire.failure_chunks(*report(error)))
        await self._send({"type": "http.response.body", "body": unsent + events})

    async def _begin(self, reply: Reply) -> None:
        """Headers that have changed since they were sent follow as comments."""
        wire = self._make_wire(reply)
        if self.has_begun:
            wire.take_over(self._wire)
        self._wire: WireFormat = wire
        own = _headers(reply, self._request)
        if not self.has_begun:
            self.has_begun = True
            self._headers = own
            headers = STREAM_HEADERS + [(k.encode(), v.encode()) for k, v in own.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        elif reply.has_token:
            changed = (f": {k}: {v}\n" for k, v in own.items() if v != self._headers.get(k))
            self._unsent = f"{''.join(changed)}\n".encode().removeprefix(b"\n")

    def _send_more(self, body: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": body, "more_body": True})


def _headers(reply: Reply, request: Request) -> dict[str, str]:
    """An upstream is named by its place in its model's list, as only admins may see addresses."""
    _, cache, _, similarity = reply.source
    sent = reply.generation.sent
    own = {
        "x-cache": "HIT" if cache in ("shared", "semantic") else cache.upper(),
        "x-dropped-turns": str(reply.dropped_turns),
    }
    if similarity is not None:
        own["x-cache-similarity"] = f"{similarity:.4f}"
    if reply.has_token or not reply.generation.may_be_refused:
        own["x-served-by"] = _place(reply.model, sent.upstream if sent else None)
    if passed_over := reply.passed_over:
        reasons = (f"{_place(each.model, each.upstream)}={each.reason}" for each in passed_over)
        own["x-passed-over"] = ", ".join(reasons)
    if fields := sent.dropped_fields if sent else request.origin and request.origin.params("hint"):
        own["x-dropped-fields"] = _listed(fields)
    if tools := sent.ignored_tools if sent else request.origin and request.origin.params("tool"):
        own["x-ignored-tools"] = _listed(tools)
    return own | rate_headers(reply.allowances)


@functools.cache
def _place(model: str, upstream: int | None) -> str:
    return quote(model, safe="/:") + ("" if upstream is None else f"[{upstream}]")


def _listed(names: Sequence[str]) -> str:
    """Some are a client's own words."""
    return ", ".join(quote(name[:64]) for name in names[:MAX_LISTED])


async def _format(formatter: Callable[[list[Delta]], Result], deltas: list[Delta]) -> Result:
    if sum(len(delta.logprobs) for delta in deltas) > INLINE_LOGPROBS:
        return await on_thread(formatter, deltas)
    return formatter(deltas)
