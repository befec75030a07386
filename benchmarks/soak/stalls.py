"""Two scripted upstreams that each stall on one request in twenty, with and without hedging."""

import asyncio
import json
import random
import re
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.servers import serve
from benchmarks.soak.client import chat
from briskgate.bench.figures import percentile

REQUESTS = 2000
USERS = 16
STALLED_SHARE = 0.05
STALL_SECONDS = 2
USUAL_SECONDS = (0.04, 0.08)
REPLY = {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}


class StallingUpstreams:
    def __init__(self) -> None:
        self.calls = 0
        self._random = random.Random(0)

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A hedge that loses may be closed before it has sent its request.
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            await self._answer(reader, writer)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        if length := re.search(rb"(?i)content-length: (\d+)", head):
            self.calls += 1
            await reader.readexactly(int(length[1]))
            stall = STALL_SECONDS if self._random.random() < STALLED_SHARE else 0
            await asyncio.sleep(stall + self._random.uniform(*USUAL_SECONDS))
            if not writer.is_closing():
                writer.write(f"data: {json.dumps(REPLY)}\n\ndata: [DONE]\n\n".encode())


async def run() -> bool:
    return all([await _measure(hedge_after_ms) for hedge_after_ms in (None, 150, "auto")])


async def _measure(hedge_after_ms: int | str | None) -> bool:
    upstreams = StallingUpstreams()
    servers = [await asyncio.start_server(upstreams.answer, "127.0.0.1", 0) for _ in range(2)]
    urls = [f"http://127.0.0.1:{each.sockets[0].getsockname()[1]}" for each in servers]
    model = {"model": "scripted", "upstreams": urls, "hedge_after_ms": hedge_after_ms}
    # The gateway checks its upstreams as it starts, so this loop must stay free to answer.
    first_tokens = await asyncio.to_thread(_through_gateway, model)
    await asyncio.sleep(STALL_SECONDS + 1)  # until the last loser has ended
    for server in servers:
        server.close()
    p50, p99 = (percentile(first_tokens, percent) * 1e3 for percent in (50, 99))
    print(
        f"hedge_after_ms {hedge_after_ms}: {len(first_tokens)} of {REQUESTS} whole. First token "
        f"p50 {p50:.0f} ms, p99 {p99:.0f} ms. {upstreams.calls / REQUESTS - 1:.1%} more calls"
    )
    return len(first_tokens) == REQUESTS


def _through_gateway(model: object) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "stalls.yaml")
        config.write_text(json.dumps({"models": [model]}))
        with serve("--config", str(config)) as server:
            return asyncio.run(_load(server.port))


async def _load(port: int) -> list[float]:
    """The time to the first token of each reply that came whole."""
    numbers = iter(range(REQUESTS))
    first_tokens = []

    async def user() -> None:
        for number in numbers:
            if (result := await chat(port, str(number))).is_whole:
                first_tokens.append(result.first_token)

    await asyncio.gather(*(user() for _ in range(USERS)))
    return first_tokens
