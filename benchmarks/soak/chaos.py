"""Eight users on two workers, through twenty kills of a worker and three of Redis."""

import asyncio
import itertools
import os
import random
import signal
from collections import Counter

from benchmarks.deadlines import PROMPTS
from benchmarks.programs import redis_server
from benchmarks.servers import Replica, serve
from benchmarks.soak.client import Result, chat

USERS, KILLS, REDIS_KILLS = 8, 20, (4, 10, 16)


async def run() -> bool:
    flags = ("--workers", "2", "--kv-cache-mb", "32", "--max-prompt-tokens", "256")
    with redis_server() as redis, serve("--redis-url", redis.url, *flags) as server:

        async def ask(n: int) -> Result:
            return await chat(server.port, PROMPTS[n], seed=n, temperature=n % 2, max_tokens=48)

        expected = [each.text for each in await asyncio.gather(*map(ask, range(len(PROMPTS))))]
        counts, acknowledged, is_over = Counter[str](), dict[str, list[str]](), False

        async def user(name: str) -> None:
            turns = acknowledged[name] = []
            for turn in itertools.takewhile(lambda _: not is_over, itertools.count()):
                result = await ask(n := random.randrange(len(PROMPTS)))
                is_same = result.text == expected[n]
                counts["failed" if not result.is_whole else "same" if is_same else "altered"] += 1
                said = f"Message {turn}."
                result = await chat(server.port, said, conversation=name, max_tokens=12)
                counts["turns" if result.is_whole else "turns refused"] += 1
                turns += [said, result.text] if result.is_whole else []

        users = asyncio.gather(*(user(f"user-{n}") for n in range(USERS)))
        await asyncio.sleep(15)  # fills the KV caches
        before = server.megabytes()
        for kill in range(KILLS):
            os.kill(random.choice(await _ready_workers(server)), signal.SIGKILL)
            if kill in REDIS_KILLS:
                await asyncio.to_thread(redis.restart)
            await asyncio.sleep(random.uniform(0.5, 3))
        await _ready_workers(server)
        await asyncio.sleep(15)
        after, is_over = server.megabytes(), True
        await users
        lost = sum(server.missing_items(name, texts) for name, texts in acknowledged.items())
    print(
        f"{dict(counts)}; {lost} acknowledged items lost; {before:.0f} MB before, {after:.0f} after"
    )
    return not (counts["failed"] or counts["altered"] or lost) and after < 1.15 * before


async def _ready_workers(server: Replica) -> list[int]:
    while True:
        await asyncio.sleep(0.2)
        workers = server.http.get(f"http://127.0.0.1:{server.port}/status").json()["workers"]
        if all(worker["state"] == "ready" for worker in workers):
            return [worker["pid"] for worker in workers]
