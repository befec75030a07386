"""A client light enough to hold a thousand streams beside the server that it measures."""

import asyncio
import time
from typing import Any, NamedTuple

import httptools
import msgspec


class Result(NamedTuple):
    status: int  # 0 if the connection failed
    text: str
    is_whole: bool
    first_token: float  # in seconds; for a refusal, until that
    seconds: float


class _Reader:
    def __init__(self) -> None:
        self.unfinished, self.text, self.is_whole, self.is_over = b"", "", False, False

    def on_body(self, body: bytes) -> None:
        *events, self.unfinished = (self.unfinished + body).split(b"\n\n")
        for event in events:
            if event == b"data: [DONE]":
                self.is_whole = True
            elif event.startswith(b"data: "):
                for choice in msgspec.json.decode(event[6:]).get("choices", ()):
                    self.text += choice["delta"].get("content") or ""

    def on_message_complete(self) -> None:
        self.is_over = True


async def chat(port: int, message: str, key: str = "none", **fields: Any) -> Result:
    """Streamed, and past the response cache."""
    body = msgspec.json.encode(
        {"messages": [{"role": "user", "content": message}], "stream": True, **fields}
    )
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        f"Cache-Control: no-cache, no-store\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    parser = httptools.HttpResponseParser(found := _Reader())
    start, first = time.perf_counter(), 0.0
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(head.encode() + body)
            while not found.is_over and (data := await reader.read(2**16)):
                parser.feed_data(data)
                first = first or (time.perf_counter() - start if found.text else 0)
        finally:
            writer.close()
    except OSError:
        pass
    seconds = time.perf_counter() - start
    return Result(parser.get_status_code(), found.text, found.is_whole, first or seconds, seconds)
