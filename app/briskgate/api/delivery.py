"""Sends a reply to its client, streamed or whole, and cancels it if the client leaves."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from briskgate.api.errors import error_response, report
from briskgate.api.json_response import json_response
from briskgate.api.rate_headers import rate_headers
from briskgate.api.wire import WireFormat
from briskgate.errors import RequestError
from briskgate.gateway.events import Delta
from briskgate.telemetry.trace import current_trace

log = logging.getLogger(__name__)

Result = TypeVar("Result")
INLINE_LOGPROBS = 200  # more are formatted on a thread, so that other streams keep flowing
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]


class Delivery(Response):
    """Starlette's StreamingResponse notices a lost client only when it next writes, which a
    queued or non-streamed request does not do for a long time."""

    def __init__(self, wire: WireFormat, *, stream: bool) -> None:
        super().__init__()
        self._wire, self._reply, self._stream = wire, wire.reply, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = None if self._reply.outcome else asyncio.create_task(self._watch(receive))
        try:
            try:
                await self._reply.accepted()
                response = None if self._stream else await self._collect()
            except RequestError as error:
                response = error_response(error)
            if response:
                await response(scope, receive, send)
            elif self._stream:
                await self._send_events(send)
        finally:
            self._reply.cancel()
            if watcher:
                watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        await _disconnect(receive)
        self._reply.cancel()

    async def _collect(self) -> Response | None:
        async for _ in self._reply.stream():
            pass
        if self._reply.outcome == "cancelled":
            return None
        body = await _format(self._wire.whole, self._reply.completion().choices)
        return json_response(body, headers=self._headers_of_reply())

    async def _send_events(self, send: Send) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        wire, own = self._wire, self._headers_of_reply()
        headers = STREAM_HEADERS + [(name.encode(), value.encode()) for name, value in own.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        unsent = wire.events(wire.opening_chunks())
        try:
            async for deltas in self._reply.stream():
                unsent += wire.events(await _format(wire.chunks, deltas))
                if (
                    unsent and not self._reply.outcome
                ):  # else the end follows at once, in the same packet
                    await write(unsent)
                    unsent = b""
            if self._reply.outcome == "completed":
                unsent += wire.events(wire.closing_chunks()) + wire.terminator
        except Exception as error:  # clients take a stream that merely ends for a success
            if not isinstance(error, RequestError):
                log.exception("A stream failed")
            unsent += wire.events(wire.failure_chunks(report(error)[1]))
        await write(unsent, more=False)

    def _headers_of_reply(self) -> dict[str, str]:
        cache = "hit" if self._reply.cache == "shared" else self._reply.cache
        own = {"x-cache": cache.upper(), "x-dropped-turns": str(self._reply.dropped_turns)}
        return own | rate_headers(self._reply.allowances)


async def unless_abandoned(work: Coroutine[Any, Any, Result], receive: Receive) -> Result | None:
    """Cancels the work, and returns None, if the client leaves first."""
    task, watcher = asyncio.create_task(work), asyncio.create_task(_disconnect(receive))
    watcher.add_done_callback(lambda _: task.cancel())
    await asyncio.wait([task])
    watcher.cancel()
    current_trace().is_cancelled = task.cancelled()
    return None if task.cancelled() else task.result()


async def _disconnect(receive: Receive) -> None:
    """Returns when the client has left. For after its body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def _format(formatter: Callable[[list[Delta]], Result], deltas: list[Delta]) -> Result:
    if sum(len(delta.logprobs) for delta in deltas) > INLINE_LOGPROBS:
        return await asyncio.to_thread(formatter, deltas)
    return formatter(deltas)
