"""A thousand streams at once from a scripted upstream, directly and through a gateway."""

import asyncio
import json
import multiprocessing
import re
import resource
import socket
import tempfile
from pathlib import Path

import uvloop

from benchmarks.servers import serve
from benchmarks.soak.client import Result, chat
from briskgate.bench.figures import percentile

STREAMS, RAMP_SECONDS, TOKENS, TOKEN_SECONDS = 1000, 10, 30, 0.5


async def run() -> bool:
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        tempfile.TemporaryDirectory() as folder,
    ):
        upstream = multiprocessing.get_context("spawn").Process(
            target=_upstream, args=[listener], daemon=True
        )
        upstream.start()
        port = listener.getsockname()[1]
        with serve("--config", _write_config(folder, port)) as server:
            direct = await _load(port)
            idle, load = server.megabytes(), asyncio.create_task(_load(server.port))
            await asyncio.sleep(RAMP_SECONDS + 2)
            busy, status = (
                server.megabytes(),
                server.http.get(f"http://127.0.0.1:{server.port}/status"),
            )
            relayed = await load
        upstream.terminate()

    def added(field: str, percent: int) -> str:
        times = [
            percentile([getattr(each, field) for each in run], percent) for run in (relayed, direct)
        ]
        return f"{(times[0] - times[1]) * 1e3:.1f}"

    whole = sum(each.is_whole and each.text == f"{n} " * TOKENS for n, each in enumerate(relayed))
    print(
        f"{whole} of {STREAMS} whole, {status.json()['upstreams'][0]['streams']} at once. "
        f"Added ms, p50 and p95: first token {added('first_token', 50)} and "
        f"{added('first_token', 95)}, last {added('seconds', 50)} and {added('seconds', 95)}. "
        f"{(busy - idle) * 1024 / STREAMS:.0f} KB a stream"
    )
    return whole == STREAMS


def _write_config(folder: str, port: int) -> str:
    path = Path(folder, "relay.yaml")
    path.write_text(f"models: [{{model: scripted, upstreams: ['http://127.0.0.1:{port}']}}]")
    return str(path)


async def _load(port: int) -> list[Result]:
    async def ask(n: int) -> Result:
        await asyncio.sleep(n * RAMP_SECONDS / STREAMS)
        return await chat(port, f"{n} ")

    return await asyncio.gather(*map(ask, range(STREAMS)))


def _upstream(listener: socket.socket) -> None:
    """Says the message back, once for each token."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        if length := re.search(rb"(?i)content-length: (\d+)", head):
            message = json.loads(await reader.readexactly(int(length[1])))["messages"][0]
            for left in reversed(range(TOKENS)):
                choice = {"delta": message, "finish_reason": None if left else "stop"}
                writer.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
                await asyncio.sleep(TOKEN_SECONDS if left else 0)
            writer.write(b"data: [DONE]\n\n")
        writer.close()

    async def serve_forever() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=STREAMS)).serve_forever()

    uvloop.run(serve_forever())
