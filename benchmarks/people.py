"""The time to list and to erase one person's conversations, as a tenant's history grows.

python -m benchmarks.people [--redis-url URL]
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Iterator

import aiohttp

from benchmarks.servers import Replica, serve
from briskgate.bench.presentation import table

SIZES = (1000, 100_000)
EACH = 10  # conversations to a person
TIMED = 30  # people
WRITERS = 32


async def fill(server: Replica, numbers: Iterator[int]) -> None:
    async def write(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            person = f"person-{number // EACH}"
            items = [{"role": "user", "content": f"Where is order {number}?"}]
            body = {"user": person, "metadata": {"account": person}, "items": items}
            async with session.post(f"{server.http.base_url}conversations", json=body) as reply:
                await reply.read()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(write(session) for _ in range(WRITERS)))


def milliseconds(server: Replica, method: str, path: str) -> float:
    started = time.perf_counter()
    reply = server.http.request(method, path).raise_for_status().json()
    taken = time.perf_counter() - started
    found = len(reply["data"]) if method == "GET" else reply["conversations"]
    if found != EACH:
        raise RuntimeError(f"{path} found {found} conversations")
    return taken * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redis-url", help="Of an empty Redis. By default SQLite.")
    url = parser.parse_args().redis_url
    calls = {
        "A page, ms": ("GET", f"conversations?limit={EACH}"),
        "By user, ms": ("GET", "conversations?user={}"),
        "By metadata, ms": ("GET", "conversations?metadata[account]={}"),
        "Erase, ms": ("DELETE", "users/{}"),
    }
    rows = [["Conversations", *calls]]
    with serve(*(["--redis-url", url] if url else [])) as server:
        for start, size in zip((0, *SIZES), SIZES, strict=False):
            asyncio.run(fill(server, iter(range(start, size))))
            people = [f"person-{start // EACH + number}" for number in range(TIMED)]
            medians = [
                statistics.median(milliseconds(server, method, path.format(p)) for p in people)
                for method, path in calls.values()
            ]
            rows.append([f"{size:,}", *(f"{median:.1f}" for median in medians)])
    print(table(rows))


if __name__ == "__main__":
    main()
