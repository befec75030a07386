"""Two replicas behind nginx, on one Redis, restarted in turn under load."""

import asyncio
import contextlib
import itertools
from collections import Counter

from benchmarks.programs import free_port, nginx, redis_server
from benchmarks.servers import Replica, serve
from benchmarks.soak.client import chat

USERS, RESTARTS, LIMIT = 6, 4, 6


async def run() -> bool:
    ports, stacks = [free_port(), free_port()], [contextlib.ExitStack(), contextlib.ExitStack()]
    with redis_server() as redis, nginx(ports) as front, stacks[0], stacks[1]:
        flags = ["--redis-url", redis.url, "--threads", "1", "--max-prompt-tokens", "256"]
        flags += ["--api-key", "open", "--api-key", "capped:capped"]
        flags += ["--requests-per-minute", f"capped:{LIMIT}"]

        def start(slot: int) -> Replica:
            return stacks[slot].enter_context(serve(*flags, "--port", str(ports[slot])))

        replicas = [start(0), start(1)]
        capped = [await chat(front, "Hi", "capped", max_tokens=1) for _ in range(3 * LIMIT)]
        let_in = sum(each.is_whole for each in capped)
        counts, acknowledged, is_over = Counter[str](), dict[str, list[str]](), False

        async def user(name: str) -> None:
            turns = acknowledged[name] = []
            for turn in itertools.takewhile(lambda _: not is_over, itertools.count()):
                said = f"Tell me fact {turn} about the sea."
                result = await chat(front, said, "open", conversation=name, max_tokens=32)
                counts["whole" if result.is_whole else f"dropped ({result.status})"] += 1
                turns += [said, result.text] if result.is_whole else []

        users = asyncio.gather(*(user(f"user-{n}") for n in range(USERS)))
        for slot in itertools.islice(itertools.cycle((0, 1)), RESTARTS):
            await asyncio.sleep(5)
            await asyncio.to_thread(stacks[slot].close)
            replicas[slot] = await asyncio.to_thread(start, slot)
        is_over = True
        await users
        replicas[0].http.headers["Authorization"] = "Bearer open"
        lost = sum(replicas[0].missing_items(name, texts) for name, texts in acknowledged.items())
    print(f"{dict(counts)}; {lost} items lost; a limit of {LIMIT} let in {let_in} of {len(capped)}")
    return counts.keys() == {"whole"} and not lost and let_in == LIMIT
