"""Two scripted upstreams, of which one lists its models but never answers a chat."""

import asyncio
import json
import re
import tempfile
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from benchmarks.servers import serve
from benchmarks.soak.client import chat

REQUESTS = 300
LOADS = ((10, 2), (30, 5), (300, 10))  # users, and the seconds after which each gives up
REPLY_SECONDS = 0.05
REPLY = {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}


async def run() -> bool:
    timeouts = [await _measure(users, patience) for users, patience in LOADS]
    return max(timeouts) <= REQUESTS / 20


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, hangs: bool) -> None:
    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        head = await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        if length := re.search(rb"(?i)content-length: (\d+)", head):
            await reader.readexactly(int(length[1]))
            await (reader.read() if hangs else asyncio.sleep(REPLY_SECONDS))
            if not writer.is_closing():
                writer.write(f"data: {json.dumps(REPLY)}\n\ndata: [DONE]\n\n".encode())


async def _measure(users: int, patience: float) -> int:
    servers = [
        await asyncio.start_server(partial(_answer, hangs=hangs), "127.0.0.1", 0, backlog=REQUESTS)
        for hangs in (True, False)
    ]
    urls = [f"http://127.0.0.1:{each.sockets[0].getsockname()[1]}" for each in servers]
    # The gateway checks its upstreams as it starts, so this loop must stay free to answer.
    waits = await asyncio.to_thread(_through_gateway, urls, users, patience)
    for server in servers:
        server.close()
    print(
        f"{users} users who wait {patience} s: {REQUESTS - len(waits)} of {REQUESTS} got no reply. "
        f"The slowest reply took {max(waits):.1f} s"
    )
    return REQUESTS - len(waits)


def _through_gateway(urls: list[str], users: int, patience: float) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "silent.yaml")
        config.write_text(json.dumps({"models": [{"model": "scripted", "upstreams": urls}]}))
        with serve("--config", str(config)) as server:
            return asyncio.run(_load(server.port, users, patience))


async def _load(port: int, users: int, patience: float) -> list[float]:
    """The time that each whole reply took."""
    numbers = iter(range(REQUESTS))
    waits = []

    async def user() -> None:
        for number in numbers:
            with suppress(TimeoutError):
                if (result := await asyncio.wait_for(chat(port, str(number)), patience)).is_whole:
                    waits.append(result.seconds)

    await asyncio.gather(*(user() for _ in range(users)))
    return waits
