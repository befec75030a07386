"""Briskgate as a process of its own, and a client that times it."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import httpx
import msgspec
import psutil

from briskgate import sse
from briskgate.bench.server import private_server


class Timing(NamedTuple):
    first_token: float
    whole: float
    prompt_tokens: int
    cached_tokens: int


class Replica:
    def __init__(self, pid: int, http: httpx.Client) -> None:
        self.pid = pid
        self.http = http
        self.port = http.base_url.port or 80

    def chat(self, text: str, **fields: Any) -> Timing:
        """Streamed, and past the response cache."""
        body = {"messages": [{"role": "user", "content": text}], **fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start, arrivals = time.perf_counter(), []
        with self.http.stream("POST", "chat/completions", json=body) as response:
            events = sse.EventReader()
            for data in response.raise_for_status().iter_bytes():
                seconds = time.perf_counter() - start
                chunks = [event for event in events.feed(data) if event != sse.DONE]
                arrivals += [(seconds, msgspec.json.decode(chunk)) for chunk in chunks]
        whole, usage = arrivals[-1][0], arrivals[-1][1]["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Timing(arrivals[1][0], whole, usage["prompt_tokens"], cached)  # [0] is the role

    def missing_items(self, conversation: str, texts: list[str]) -> int:
        """How many of these it does not hold, in this order."""
        stored, query = list[str](), {"order": "asc", "limit": "100"}
        while True:
            page = self.http.get(f"conversations/{conversation}/items", params=query).json()
            stored += [item["content"][0]["text"] for item in page.get("data", ())]
            if not page.get("has_more"):
                remaining = iter(stored)
                return sum(text not in remaining for text in texts)
            query["after"] = page["last_id"]

    def cpu_seconds(self) -> float:
        """Of the gateway alone."""
        return sum(psutil.Process(self.pid).cpu_times()[:2])

    def megabytes(self) -> float:
        """Of the gateway and its workers, not counting the mapped weights and libraries."""
        gateway = psutil.Process(self.pid)
        memories = [each.memory_info() for each in (gateway, *gateway.children())]
        return float(sum(each.rss - getattr(each, "shared", 0) for each in memories)) / 2**20


@contextlib.contextmanager
def serve(*flags: str, program: Sequence[str] = ("briskgate",)) -> Iterator[Replica]:
    """`program` is a module and its first arguments."""
    headers = {"Cache-Control": "no-cache, no-store"}
    with (
        private_server(*flags, program=program) as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=600) as http,
    ):
        yield Replica(server.pid, http)
