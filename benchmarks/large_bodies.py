"""Each route's largest legal body in many shapes, at a tenth of the size and in full: its time,
the gateway's memory, and the longest that other requests were held up. The models are the tests'
scripted runner and fake upstream.

`python -m benchmarks.large_bodies [PART OF A NAME [SERVE FLAGS]]`
"""

import contextlib
import gc
import importlib
import json
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.body_shapes import SHAPES, Shape
from benchmarks.servers import Replica, serve

SCRIPTED = "tests.support.scripted"
ROUNDS = 3
PROBE = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


class Cost(NamedTuple):
    status: int
    milliseconds: float
    megabytes: float  # the rise in the gateway's resident memory
    stall_ms: float


def main() -> None:
    wanted = "".join(sys.argv[1:2])
    gc.disable()  # a collection here would look like a stall there
    print("| Body | Status | MB | ms, a tenth | ms, in full | Memory, MB | Longest stall, ms |")
    print("|---|---|---|---|---|---|---|")
    with _gateway(sys.argv[2:]) as server:
        for name, shape in SHAPES.items():
            if wanted in name:
                rounds = [
                    [measure(server, shape, part) for part in (0.1, 1)] for _ in range(ROUNDS)
                ]
                tenth, full = (summarize(each) for each in zip(*rounds, strict=True))
                print(
                    f"| {name} | {full.status} | {len(_encode(shape, 1)) / 2**20:.1f} "
                    f"| {tenth.milliseconds:.0f} | {full.milliseconds:.0f} "
                    f"| {full.megabytes:.0f} | {full.stall_ms:.0f} |",
                    flush=True,
                )


def summarize(costs: tuple[Cost, ...]) -> Cost:
    """Memory that has been freed is used again, so only the largest rise says anything."""
    return Cost(
        status=max(cost.status for cost in costs),
        milliseconds=statistics.median(cost.milliseconds for cost in costs),
        megabytes=max(cost.megabytes for cost in costs),
        stall_ms=statistics.median(cost.stall_ms for cost in costs),
    )


def measure(server: Replica, shape: Shape, part: float) -> Cost:
    """While it is under way, /health is asked over and over. That needs only the event loop."""
    conversation = server.http.post("conversations").json()["id"]
    body = _encode(shape, part).replace(b"CONVERSATION", conversation.encode())
    gateway = psutil.Process(server.pid)
    before = gateway.memory_info().rss
    peak = before
    stall = 0.0

    def send() -> tuple[int, float]:
        started = time.perf_counter()
        status = server.http.post(shape.path.format(conversation), content=body).status_code
        if shape.is_stored:
            server.http.get(f"conversations/{conversation}/items?limit=100")
            again = {"model": "remote", "conversation": conversation, "input": "hi"}
            server.http.post("responses", json=again | {"truncation": "auto"})
        server.http.delete(f"conversations/{conversation}")
        return status, time.perf_counter() - started

    with (
        socket.create_connection(("127.0.0.1", server.port)) as probe,
        ThreadPoolExecutor() as pool,
    ):
        sending = pool.submit(send)
        while not sending.done():
            stall = max(stall, time_probe(probe))
            peak = max(peak, gateway.memory_info().rss)
            time.sleep(0.005)
    status, seconds = sending.result()
    return Cost(status, seconds * 1e3, (peak - before) / 2**20, stall * 1e3)


def time_probe(probe: socket.socket) -> float:
    asked = time.perf_counter()
    probe.sendall(PROBE)
    while not probe.recv(4096).endswith(b"}"):
        pass
    return time.perf_counter() - asked


def _encode(shape: Shape, part: float) -> bytes:
    return json.dumps(shape.body(max(1, int(shape.most * part))), separators=(",", ":")).encode()


@contextlib.contextmanager
def _gateway(flags: list[str]) -> Iterator[Replica]:
    upstream = importlib.import_module("tests.support.fake_upstream").FakeUpstream(is_deaf=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(upstream):
        importlib.import_module(SCRIPTED).write_model(Path(folder), context=8192, runner="cpu")
        models = [
            {"name": "local", "model": folder},
            {"model": "remote", "upstreams": [upstream.url]},
        ]
        config = Path(folder, "config.yaml")
        config.write_text(json.dumps({"models": models}))
        with serve("--config", str(config), *flags, program=[SCRIPTED]) as server:
            del server.http.headers["Cache-Control"]  # so that the cache's key is computed too
            yield server


if __name__ == "__main__":
    main()
